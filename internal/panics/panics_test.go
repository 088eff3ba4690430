package panics

import (
	"bytes"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

func TestAPanicIsReportedOnceAndWithoutItsValue(t *testing.T) {
	for want, work := range map[string]func(){
		"a value of type string": func() { panic("canary") },
		"index out of range":     func() { _ = strings.Fields("canary")[1] },
	} {
		var log bytes.Buffer
		count := 0
		r := NewReporter(slog.New(slog.NewTextHandler(&log, nil)), func() { count++ })
		// It passes through another goroutine's hands, as a handshake's does.
		fault := r.Do(func() error { panic(Catch(work)) })
		r.Report(fmt.Errorf("wrapped: %w", fault))
		if text := log.String() + fault.Error(); count != 1 || !strings.Contains(text, want) || !strings.Contains(text, "panics_test.go") || strings.Contains(text, "canary") {
			t.Errorf("%d reports, and the text %s", count, text)
		}
	}
}

func TestANilReporterHidesNothing(t *testing.T) {
	if Catch(func() { _ = (*Reporter)(nil).Do(func() error { panic("broken") }) }) == nil {
		t.Error("the panic was swallowed")
	}
}

func TestHandlerResetsTheRequest(t *testing.T) {
	counted := make(chan struct{}, 1)
	r := NewReporter(slog.New(slog.DiscardHandler), func() { counted <- struct{}{} })
	server := httptest.NewServer(r.Handler(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { panic("broken") })))
	defer server.Close()
	if _, err := server.Client().Get(server.URL); err == nil || len(counted) != 1 {
		t.Errorf("got the error %v, and %d reports", err, len(counted))
	}
}
