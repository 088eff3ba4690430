// Package csrf is the CSRF filter: it refuses a request that changes state unless that comes
// from the site's own pages, or from an origin that is listed.
package csrf

import (
	"net/url"
	"slices"

	csrfv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/csrf/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Extension registers envoy.filters.http.csrf.
func Extension() extension.Extension {
	return extension.Extension{
		Tables:     []support.Table{support.Honour(&csrfv3.CsrfPolicy{}, "filter_enabled", "shadow_enabled", "additional_origins")},
		HTTPFilter: extension.NewFactory(newFilter),
		RouteConfig: extension.NewFactory(func(ctx extension.Context, cfg *csrfv3.CsrfPolicy) message.FilterConfig {
			return compilePolicy(ctx.Scope, cfg)
		}),
	}
}

type policy struct {
	enabled, shadowed runtimekeys.FractionValue
	origins           []matcher.String
}

func (*policy) IsFilterConfig() {}

func compilePolicy(s compile.Scope, cfg *csrfv3.CsrfPolicy) *policy {
	p := &policy{enabled: runtimekeys.Fraction(s, cfg.GetFilterEnabled()), shadowed: runtimekeys.Fraction(s, cfg.GetShadowEnabled())}
	for i, origin := range cfg.GetAdditionalOrigins() {
		p.origins = append(p.origins, matcher.CompileString(s.Field("additional_origins").Index(i), origin))
	}
	return p
}

type filter struct {
	name                    string
	policy                  *policy
	valid, invalid, missing *stats.Counter
}

func newFilter(ctx extension.Context, cfg *csrfv3.CsrfPolicy) message.Filter {
	scope := ctx.Stats.Sub("csrf")
	return &filter{
		name:    ctx.FilterName,
		policy:  compilePolicy(ctx.Scope, cfg),
		valid:   scope.Counter("request_valid"),
		invalid: scope.Counter("request_invalid"),
		missing: scope.Counter("missing_source_origin"),
	}
}

func (f *filter) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	if req.Method != "POST" && req.Method != "PUT" && req.Method != "DELETE" && req.Method != "PATCH" {
		return next.RoundTrip(req)
	}
	p := extension.PerRoute(req, f.name, f.policy)
	enabled := p.enabled.Draw()
	if (enabled || p.shadowed.Draw()) && !f.check(req, p) && enabled {
		return message.LocalReply(req, 403, "Invalid origin", "csrf_origin_mismatch"), nil
	}
	return next.RoundTrip(req)
}

// check counts its verdict.
func (f *filter) check(req *message.Request, p *policy) bool {
	switch source := sourceOf(&req.Header); {
	case source == "":
		f.missing.Inc()
	case source == req.Authority || slices.ContainsFunc(p.origins, func(matches matcher.String) bool { return matches(source) }):
		f.valid.Inc()
		return true
	default:
		f.invalid.Inc()
	}
	return false
}

// sourceOf returns the host and port of the page that made a request, or "" if that is hidden.
func sourceOf(header *message.Header) string {
	source, _ := header.Joined("origin")
	switch source {
	case "null":
		return ""
	case "":
		source, _ = header.Joined("referer")
	}
	if parsed, err := url.Parse(source); err == nil && parsed.Scheme != "" && parsed.Host != "" {
		return parsed.Host
	}
	return source
}
