package tracing

import (
	"slices"
	"sync"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tracev3 "github.com/envoyproxy/go-control-plane/envoy/config/trace/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/controlplane"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/format"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Tracers holds the tracers of one proxy. Connection managers with the same provider share
// one, and so its queue outlives a listener.
type Tracers struct {
	Dialer *controlplane.Dialer
	Node   *corev3.Node
	// Stats has no prefix.
	Stats stats.Scope
	// Tokens says what a span hides besides the standard places.
	Tokens func() *format.TokenPlaces
	// Checker sees what the tables leave to this package.
	Checker *support.Checker

	// fallback is the bootstrap's, or nil.
	fallback     *tracer
	fallbackUsed bool

	mu       sync.Mutex
	held     map[string]*heldTracer
	stopping sync.WaitGroup
}

type heldTracer struct {
	*tracer
	users int
}

// Configure takes the bootstrap's tracer, for connection managers whose tracing names none.
func (ts *Tracers) Configure(s compile.Scope, cfg *tracev3.Tracing) {
	if cfg.GetHttp() != nil && !ts.attempt(s, cfg, func() { ts.fallback = ts.hold(s.Field("http"), cfg.GetHttp()) }) {
		ts.fallback = nil
	}
}

// WarnIfUnused takes the scope that Configure did, once every connection manager is known.
func (ts *Tracers) WarnIfUnused(s compile.Scope) {
	if ts.fallback != nil && !ts.fallbackUsed {
		s.Warn("nothing is exported to this tracer, since no connection manager uses it; give one a tracing block without a provider")
	}
}

// attempt checks cfg and then builds it. Their problems cost the traces, and not the traffic.
func (ts *Tracers) attempt(s compile.Scope, cfg proto.Message, build func()) bool {
	const lost = "nothing is exported, and trace headers pass through"
	return s.Tolerate(lost, func() { ts.Checker.Check(s, cfg) }) && s.Tolerate(lost, build)
}

// hold returns nil for a provider that exports nothing.
func (ts *Tracers) hold(s compile.Scope, cfg *tracev3.Tracing_Http) *tracer {
	compiled := ts.compile(s.Field("typed_config"), cfg.GetTypedConfig())
	if compiled == nil {
		return nil
	}
	key := cfg.GetTypedConfig().GetTypeUrl() + "\x00" + string(cfg.GetTypedConfig().GetValue())
	ts.mu.Lock()
	defer ts.mu.Unlock()
	if ts.held == nil {
		ts.held = make(map[string]*heldTracer)
	}
	if ts.held[key] == nil {
		ts.held[key] = &heldTracer{tracer: compiled}
	}
	h := ts.held[key]
	h.users++
	s.OnRelease(func() {
		ts.mu.Lock()
		defer ts.mu.Unlock()
		if h.users--; h.users == 0 && ts.held[key] == h {
			delete(ts.held, key)
			ts.stopping.Go(h.stop)
		}
	})
	return h.tracer
}

func (ts *Tracers) compile(s compile.Scope, packed *anypb.Any) *tracer {
	var (
		openTelemetry tracev3.OpenTelemetryConfig
		zipkin        tracev3.ZipkinConfig
	)
	switch {
	case packed.MessageIs(&openTelemetry):
		if compile.Unpack(s, packed, &openTelemetry) {
			return ts.compileOpenTelemetry(s, &openTelemetry)
		}
	case packed.MessageIs(&zipkin):
		if compile.Unpack(s, packed, &zipkin) {
			return ts.compileZipkin(s, &zipkin)
		}
	case slices.ContainsFunc(vendorTracers(), packed.MessageIs):
		s.Warn("this tracer exports nothing, and its headers pass through unchanged; use the OpenTelemetry or Zipkin tracer, which most vendors take spans from")
	default:
		s.Failf(`set "@type" to an OpenTelemetryConfig or a ZipkinConfig`, "type %q is not a tracer", compile.TypeName(packed))
	}
	return nil
}

// Close sends the last spans, for which it needs the clusters.
func (ts *Tracers) Close() {
	ts.mu.Lock()
	for _, h := range ts.held {
		ts.stopping.Go(h.stop)
	}
	clear(ts.held)
	ts.mu.Unlock()
	ts.stopping.Wait()
}
