package proxy

import (
	"context"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/admin"
	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/listener"
	"github.com/sendling/sendling/internal/mesh/agentpb"
)

// actAsAgent takes on the work of Istio's pilot-agent, if the bootstrap says so. It follows the sources.
func (p *Proxy) actAsAgent(s compile.Scope, extensions []*corev3.TypedExtensionConfig) {
	defined := false
	for i, extension := range extensions {
		at, cfg := s.Index(i).Field("typed_config"), new(agentpb.Agent)
		if !extension.GetTypedConfig().MessageIs(cfg) || !compile.Unpack(at, extension.GetTypedConfig(), cfg) {
			continue
		}
		if defined {
			at.Fail("this extension is configured twice", "merge the two")
		}
		defined = true
		p.services.Secrets.ActAsAgent(at, cfg)
		p.shutdownNotice = cfg.GetShutdownNotice().AsDuration()
		p.addStatusPort(at, "prometheus", cfg.GetPrometheus(), p.newMetricsHandler)
	}
}

// giveNotice keeps serving while load balancers learn that the proxy is going away.
func (p *Proxy) giveNotice(ctx context.Context) {
	if p.shutdownNotice <= 0 || ctx.Err() != nil || !p.state.CompareAndSwap(uint32(admin.Live), uint32(admin.Draining)) {
		return
	}
	p.listeners.Drain(listener.DrainOptions{Graceful: true, SkipExit: true})
	// Another call of Shutdown or Close does not wait for this one, and ends life.
	defer context.AfterFunc(ctx, p.endLife)()
	_ = backoff.Sleep(p.life, p.shutdownNotice)
}
