// Package gate is the first HTTP filter of a forward proxy. It settles where a request is
// going and who sent it, refuses what has no route, explains every refusal, and audits.
package gate

import (
	"strings"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
	"github.com/sendling/sendling/internal/egress/destination"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
)

// Extension registers sendling.egress.v1.Gate.
func Extension() extension.Extension {
	keys := keyCache{}
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&egressv1.Gate{}, "proxy", "intercepted", "local", "audit"),
			support.Honour(&egressv1.Gate_ProxyPort{}, "callers"),
			support.Honour(&egressv1.Gate_Intercepted{}),
			support.Honour(&egressv1.Gate_LocalPort{}, "destination", "plaintext", "any_host"),
			support.Honour(&egressv1.GateRoute{}, "upstream", "credentials", "passthrough", "intercepts", "closed"),
			support.Honour(&egressv1.CallerProof{}, "password", "jwt", "certificate"),
			support.Honour(&egressv1.JwtCaller{}, "issuer", "audience", "subject", "claims", "jwks_url", "jwks_secret", "ca_secret"),
		},
		HTTPFilter: extension.NewFactory(func(ctx extension.Context, cfg *egressv1.Gate) message.Filter {
			return compileGate(ctx, cfg, keys)
		}),
		RouteConfig: extension.NewFactory(compileEntry),
	}
}

func compileGate(ctx extension.Context, cfg *egressv1.Gate, keys keyCache) *gate {
	scope := ctx.Stats.Sub("egress")
	g := &gate{name: ctx.FilterName, auditor: auditor{allowed: scope.Counter("allowed"), denied: scope.Counter("denied")}}
	if where := cfg.GetAudit(); where != "" {
		g.auditor.lines = ctx.LogSinks.Lines(ctx.Scope.Field("audit"), where)
	}
	if ctx.Witness != nil {
		*ctx.Witness = g.witness
	}
	switch kind := cfg.GetEntrance().(type) {
	case *egressv1.Gate_Proxy:
		callers := compileCallers(ctx.Field("proxy").Field("callers"), kind.Proxy.GetCallers(), keys)
		g.entrance, g.callerNames, g.sharing = proxyPort{callers}, callers.names, message.SharedOnce
	case *egressv1.Gate_Intercepted_:
		g.entrance = intercepted{}
	case *egressv1.Gate_Local:
		g.entrance = compileLocalPort(ctx.Field("local"), kind.Local)
	default:
		ctx.Fail("the gate has no entrance", "set one of proxy, intercepted and local, as in proxy: {}")
	}
	return g
}

func compileLocalPort(ctx extension.Context, cfg *egressv1.Gate_LocalPort) localPort {
	port := localPort{scheme: "https", anyHost: cfg.GetAnyHost()}
	if cfg.GetPlaintext() {
		port.scheme = "http"
	}
	var err error
	if port.to, err = destination.Parse(cfg.GetDestination(), destination.DefaultPort(port.scheme)); err != nil {
		cause, fix, _ := strings.Cut(err.Error(), "; ")
		ctx.Field("destination").Fail(cause, fix)
	}
	return port
}

// entry is a compiled GateRoute.
type entry struct {
	upstream                        string
	credentials                     []string
	passthrough, intercepts, closed bool
}

func (*entry) IsFilterConfig() {}

func compileEntry(ctx extension.Context, cfg *egressv1.GateRoute) message.FilterConfig {
	if cfg.GetPassthrough() && cfg.GetIntercepts() {
		ctx.Fail("a tunnel cannot be both passed through and intercepted", "keep one of passthrough and intercepts")
	}
	return &entry{cfg.GetUpstream(), cfg.GetCredentials(), cfg.GetPassthrough(), cfg.GetIntercepts(), cfg.GetClosed()}
}
