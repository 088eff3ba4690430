package otlp

import (
	"fmt"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	detectorsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/tracers/opentelemetry/resource_detectors/v3"

	"github.com/sendling/sendling/internal/compile"
)

func TestRejectedIn(t *testing.T) {
	for reply, want := range map[string]int64{"": 0, "\x0a\x05\x12\x01x\x08\x03": 3, "\x0a\x7f": 0, "<html>": 0} {
		if got := rejectedIn([]byte(reply)); got != want {
			t.Errorf("rejectedIn(%q) = %d, want %d", reply, got, want)
		}
	}
}

func TestEnvironmentDetector(t *testing.T) {
	resource := compile.NewResource(compile.Env{LookupEnv: func(name string) (string, bool) {
		return "a=1, b=x%20y,stray,a=2", name == "OTEL_RESOURCE_ATTRIBUTES"
	}}, "")
	var got string
	for _, pair := range Detect(resource.Scope(), []*corev3.TypedExtensionConfig{{TypedConfig: compile.Pack(&detectorsv3.EnvironmentResourceDetectorConfig{})}}) {
		got += fmt.Sprintf("%s=%s;", pair.GetKey(), pair.GetValue().GetStringValue())
	}
	if want := "b=x y;a=2;"; got != want || len(resource.Notes()) != 1 {
		t.Errorf("attributes = %q with notes %v, want %q and a warning", got, resource.Notes(), want)
	}
}
