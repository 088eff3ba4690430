// Package tracing gives each request of a connection manager a span, and sends the sampled
// ones to an OpenTelemetry or Zipkin collector. A request never waits for a collector: its
// spans go to a bounded queue, and are dropped and counted if that is full.
package tracing

import (
	"math"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"
	tagv3 "github.com/envoyproxy/go-control-plane/envoy/type/tracing/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Site is what tracing needs to know of a connection manager besides its tracing block.
type Site struct {
	Stats stats.Scope
	// Outbound is true on a listener whose traffic_direction is OUTBOUND.
	Outbound bool
	ID       IDUse
}

// Config is a connection manager's compiled tracing block.
type Config struct {
	settings
	shares shares
	id     IDUse
	// tracer is nil if there is none that exports.
	tracer  *tracer
	tracers *Tracers

	outbound, upstreamSpans, propagates, verbose bool
	maxPath                                      int
	requestTags                                  requestTags

	reasons      [reasonCount]*stats.Counter
	healthChecks *stats.Counter
}

// settings are what a route may override. A template is nil if it is not set.
type settings struct {
	tags                         format.Tags
	operation, upstreamOperation *format.Template
}

// Compile returns nil if cfg is nil or cannot be used.
func (ts *Tracers) Compile(s compile.Scope, cfg *hcmv3.HttpConnectionManager_Tracing, site Site) (c *Config) {
	if cfg == nil || !ts.attempt(s, cfg, func() { c = ts.compileConfig(s, cfg, site) }) {
		return nil
	}
	ts.fallbackUsed = ts.fallbackUsed || cfg.GetProvider() == nil
	return c
}

func (ts *Tracers) compileConfig(s compile.Scope, cfg *hcmv3.HttpConnectionManager_Tracing, site Site) *Config {
	scope := site.Stats.Sub("tracing")
	c := &Config{
		settings:      compileSettings(s, cfg),
		shares:        compileShares(s, fraction(cfg.GetClientSampling()), fraction(cfg.GetRandomSampling()), fraction(cfg.GetOverallSampling())),
		id:            site.ID,
		tracer:        ts.fallback,
		tracers:       ts,
		outbound:      site.Outbound,
		upstreamSpans: cfg.GetSpawnUpstreamSpan().GetValue(),
		propagates:    !cfg.GetNoContextPropagation(),
		verbose:       cfg.GetVerbose(),
		maxPath:       int(compile.Uint32(cfg.GetMaxPathTagLength(), 256)),
		requestTags:   compileRequestTags(s),
		healthChecks:  scope.Counter("health_check"),
	}
	for why := range reasonCount {
		c.reasons[why] = scope.Counter(why.String())
	}
	if cfg.GetProvider() != nil {
		c.tracer = ts.hold(s.Field("provider"), cfg.GetProvider())
	}
	return c
}

type settingsConfig interface {
	GetCustomTags() []*tagv3.CustomTag
	GetOperation() string
	GetUpstreamOperation() string
}

func compileSettings(s compile.Scope, cfg settingsConfig) settings {
	return settings{
		tags:              format.CompileTags(s.Field("custom_tags"), cfg.GetCustomTags()),
		operation:         compileTemplate(s.Field("operation"), cfg.GetOperation()),
		upstreamOperation: compileTemplate(s.Field("upstream_operation"), cfg.GetUpstreamOperation()),
	}
}

func compileTemplate(s compile.Scope, text string) *format.Template {
	if text == "" {
		return nil
	}
	return format.CompileText(s, text, format.Options{OmitEmpty: true})
}

func fraction(percent *typev3.Percent) *typev3.FractionalPercent {
	if percent == nil {
		return nil
	}
	return &typev3.FractionalPercent{Numerator: uint32(math.Round(percent.GetValue() * 100)), Denominator: typev3.FractionalPercent_TEN_THOUSAND}
}

// Route is a route's tracing and decorator. The zero value overrides nothing.
type Route struct {
	settings
	// shares is nil if the connection manager's apply.
	shares     *shares
	decoration string
	// announces has the decoration told to the peer.
	announces bool
}

// CompileRoute returns nil if the route at s says nothing of tracing that can be used.
func CompileRoute(s compile.Scope, cfg *routev3.Tracing, decorator *routev3.Decorator) (r *Route) {
	if cfg == nil && decorator == nil || !s.Tolerate("the route's tracing and decorator are left out", func() { r = compileRoute(s, cfg, decorator) }) {
		return nil
	}
	return r
}

func compileRoute(s compile.Scope, cfg *routev3.Tracing, decorator *routev3.Decorator) *Route {
	r := &Route{decoration: decorator.GetOperation(), announces: decorator != nil && compile.Bool(decorator.GetPropagate(), true)}
	if !httpguts.ValidHeaderFieldValue(r.decoration) {
		s.Field("decorator").Field("operation").Fail("the name has a line break or another control character", "remove it")
	}
	if cfg != nil {
		s = s.Field("tracing")
		r.settings = compileSettings(s, cfg)
		r.shares = new(compileShares(s, cfg.GetClientSampling(), cfg.GetRandomSampling(), cfg.GetOverallSampling()))
	}
	return r
}

func routeOf(info *message.Info) Route {
	if route, ok := info.Route.(interface{ Tracing() *Route }); ok && route.Tracing() != nil {
		return *route.Tracing()
	}
	return Route{}
}
