package admin_test

import (
	"compress/gzip"
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"runtime"
	"runtime/pprof"
	"strings"
	"testing"

	"github.com/sendling/sendling/internal/admin"
)

func TestAProfileEndsWithItsClient(t *testing.T) {
	for page, sampleType := range map[string]string{"profile": "cpu", "mutex": "contentions"} {
		gone, leave := context.WithCancel(t.Context())
		leave()
		// The second would be refused if the first went on sampling.
		for range 2 {
			reply := httptest.NewRecorder()
			admin.NewHandler(admin.Source{}).ServeHTTP(reply, httptest.NewRequestWithContext(gone, http.MethodGet, "/debug/pprof/"+page+"?seconds=300", nil))
			unzipped, err := gzip.NewReader(reply.Body)
			if err != nil {
				t.Fatalf("%s: status %d, %v", page, reply.Code, err)
			}
			if profile, err := io.ReadAll(unzipped); err != nil || !strings.Contains(string(profile), sampleType) {
				t.Errorf("%s has no samples of type %s: %v", page, sampleType, err)
			}
		}
	}
}

func TestProfilesThatAreRefused(t *testing.T) {
	if pprof.StartCPUProfile(io.Discard) == nil {
		defer pprof.StopCPUProfile()
	}
	defer runtime.SetMutexProfileFraction(runtime.SetMutexProfileFraction(1))
	for target, want := range map[string]int{
		"profile?seconds=1": 409, "mutex?seconds=1": 409,
		"profile?seconds=0": 400, "profile?seconds=301": 400, "mutex?seconds=soon": 400, "profile?debug=1": 400, "heap": 404,
	} {
		if status, body := get(admin.Source{}, "/debug/pprof/"+target); status != want {
			t.Errorf("%s = %d %q, want %d", target, status, body, want)
		}
	}
}
