package footprint

import (
	"os/exec"
	"strings"
	"testing"
)

// Every linked package is initialised at each start, and no unused method is dropped:
// grpc-go links html/template, which may call any by its name.
func TestNoLargePackageIsLinkedWithoutNeed(t *testing.T) {
	list, err := exec.CommandContext(t.Context(), "go", "list", "-deps", "../..").Output()
	if err != nil || !strings.Contains(string(list), "/internal/footprint\n") {
		t.Fatalf("go list: %v, %.200q", err, list)
	}
	for path := range strings.FieldsSeq(string(list)) {
		for _, unwanted := range []string{
			"testing", "expvar", "net/http/httptest", "net/http/pprof", "time/tzdata",
			"k8s.io", "google.golang.org/grpc/xds", "github.com/prometheus/client_golang",
			"github.com/aws/aws-sdk-go-v2/config", "github.com/aws/aws-sdk-go-v2/service",
			"github.com/envoyproxy/go-control-plane/pkg/cache", "github.com/envoyproxy/go-control-plane/pkg/server",
			"github.com/envoyproxy/go-control-plane/contrib", "github.com/envoyproxy/go-control-plane/envoy/api/v2",
		} {
			if strings.HasPrefix(path+"/", unwanted+"/") {
				t.Errorf("the binary links %s; `go mod why` or `go list -deps` shows through what", path)
			}
		}
	}
}
