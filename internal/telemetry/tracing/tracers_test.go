package tracing

import (
	"testing"

	tracev3 "github.com/envoyproxy/go-control-plane/envoy/config/trace/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

func provider(t *testing.T, kind, fields string) *tracev3.Tracing_Http {
	return compiletest.Parse(t, &tracev3.Tracing_Http{}, "typed_config { [type.googleapis.com/envoy.config.trace.v3."+kind+"] { "+fields+" } }")
}

func TestTracerLastsAsLongAsItsLastUser(t *testing.T) {
	ts := &Tracers{Stats: new(stats.Store).Root()}
	defer ts.Close()
	first, second := compiletest.NewResource(t), compiletest.NewResource(t)
	shared := ts.hold(first.Scope(), provider(t, "OpenTelemetryConfig", `service_name: "a"`))
	if ts.hold(second.Scope(), provider(t, "OpenTelemetryConfig", `service_name: "a"`)) != shared {
		t.Error("the same provider gave two tracers")
	}
	if ts.hold(second.Scope(), provider(t, "OpenTelemetryConfig", `service_name: "b"`)) == shared {
		t.Error("two providers gave one tracer")
	}
	trace := func() { shared.startRequest(message.NewRequest(t.Context(), "GET", "a", "/"), 0, true).span.End() }

	first.Release()
	ts.stopping.Wait()
	trace()
	second.Release()
	ts.stopping.Wait()
	// Without a collector, a span that leaves the queue counts as dropped.
	if flushed := shared.queue.dropped.Value(); flushed != 1 || len(ts.held) != 0 {
		t.Errorf("%d spans were flushed and %d tracers are held, want 1 and 0", flushed, len(ts.held))
	}
	trace()
	if late := shared.queue.waiting.Load(); late != 0 {
		t.Errorf("%d spans wait in a queue that has stopped", late)
	}
}

func TestRefusedProviders(t *testing.T) {
	const parentBased = "type.googleapis.com/envoy.extensions.tracers.opentelemetry.samplers.v3.ParentBasedSamplerConfig"
	for _, tt := range []struct{ kind, fields, want string }{
		{"Tracing", "", "is not a tracer"},
		{"ZipkinConfig", `collector_cluster: "a"`, "no collector is given"},
		{"ZipkinConfig", `collector_cluster: "a" collector_endpoint: "/" collector_hostname: "a/b"`, "cannot be a Host header"},
		{"OpenTelemetryConfig", `sampler { name: "a" }`, "is not a sampler"},
		{"OpenTelemetryConfig", "sampler { typed_config { [" + parentBased + "] {} } }", "no sampler is given"},
	} {
		resource := compiletest.NewResource(t)
		(&Tracers{Stats: new(stats.Store).Root()}).hold(resource.Scope(), provider(t, tt.kind, tt.fields))
		compiletest.WantProblem(t, resource, tt.want)
	}
}
