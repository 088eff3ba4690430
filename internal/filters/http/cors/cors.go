// Package cors is the CORS filter: it answers preflight requests, and tells browsers which
// origins may read a route's responses.
package cors

import (
	"slices"

	corsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/cors/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/cors"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Extension registers envoy.filters.http.cors.
func Extension() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{support.Honour(&corsv3.Cors{}), support.Honour(&corsv3.CorsPolicy{}, cors.Fields()...)},
		HTTPFilter: extension.NewFactory(func(ctx extension.Context, _ *corsv3.Cors) message.Filter {
			scope := ctx.Stats.Sub("cors")
			return &filter{name: ctx.FilterName, valid: scope.Counter("origin_valid"), invalid: scope.Counter("origin_invalid")}
		}),
		RouteConfig: extension.NewFactory(func(ctx extension.Context, cfg *corsv3.CorsPolicy) message.FilterConfig {
			return cors.Compile(ctx.Scope, cfg)
		}),
	}
}

type filter struct {
	name           string
	valid, invalid *stats.Counter
}

func (f *filter) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	origin, _ := req.Header.Joined("origin")
	if origin == "" {
		return next.RoundTrip(req)
	}
	policy := f.policy(req.Info.Route)
	enabled := policy.Enabled.Draw()
	if !enabled && !policy.Shadowed.Draw() {
		return next.RoundTrip(req)
	}
	allowed := policy.Allows(origin) && !req.Header.IsCredential("origin")
	if allowed {
		f.valid.Inc()
	} else {
		f.invalid.Inc()
		origin = ""
	}
	if enabled && isPreflight(req) && (allowed || !compile.Bool(policy.ForwardOtherOrigins, true)) {
		return answerPreflight(req, &policy, origin), nil
	}
	resp, err := next.RoundTrip(req)
	if enabled && allowed && err == nil {
		grant(&resp.Header, &policy, origin)
		setUnlessEmpty(&resp.Header, "access-control-expose-headers", policy.Exposed)
	}
	return resp, err
}

// policy is neither enabled nor shadowed if the route has none. The older cors fields count
// only where no level has a policy for this filter.
func (f *filter) policy(matched message.Route) (merged cors.Policy) {
	entry, ok := matched.(*route.Entry)
	if !ok || entry.Forwarding() == nil {
		return merged
	}
	found := false
	for _, config := range slices.Backward(route.FilterConfigs(entry, f.name)) {
		switch level, ok := config.(*cors.Policy); {
		case !ok:
		case found:
			merged.Inherit(level)
		default:
			merged, found = *level, true
		}
	}
	if older := entry.Forwarding().CORS; !found && older != nil {
		return *older
	}
	return merged
}

func isPreflight(req *message.Request) bool {
	return req.Method == "OPTIONS" && req.Header.Get("access-control-request-method") != ""
}

// answerPreflight is given no origin if that is not allowed. As in Envoy the answer is no
// local reply, so nothing that rewrites those applies to it.
func answerPreflight(req *message.Request, policy *cors.Policy, origin string) *message.Response {
	req.Info.Details = "cors_response"
	resp := message.NewResponse(200)
	resp.ContentLength = 0
	grant(&resp.Header, policy, origin)
	setUnlessEmpty(&resp.Header, "access-control-allow-methods", listOrAsked(policy.Methods, req, "access-control-request-method"))
	setUnlessEmpty(&resp.Header, "access-control-allow-headers", listOrAsked(policy.Headers, req, "access-control-request-headers"))
	setUnlessEmpty(&resp.Header, "access-control-max-age", policy.MaxAge)
	if policy.PrivateNetwork.GetValue() && req.Header.Get("access-control-request-private-network") == "true" {
		resp.Header.Set("access-control-allow-private-network", "true")
	}
	return resp
}

// listOrAsked spells out an asterisk, which browsers take literally when credentials are sent.
func listOrAsked(list string, req *message.Request, asking string) string {
	if list == "*" {
		list, _ = req.Header.Joined(asking)
	}
	return list
}

func grant(header *message.Header, policy *cors.Policy, origin string) {
	setUnlessEmpty(header, "access-control-allow-origin", origin)
	if policy.Credentials.GetValue() {
		header.Set("access-control-allow-credentials", "true")
	}
}

func setUnlessEmpty(header *message.Header, name, value string) {
	if value != "" {
		header.Set(name, value)
	}
}
