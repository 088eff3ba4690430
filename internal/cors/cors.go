// Package cors holds a policy for cross-origin requests, which routes carry and the CORS
// filter applies.
package cors

import (
	"cmp"
	"slices"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	matcherv3 "github.com/envoyproxy/go-control-plane/envoy/type/matcher/v3"
	"golang.org/x/net/http/httpguts"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/runtimekeys"
)

// Config is the filter's CorsPolicy, or the older one of routes and virtual hosts.
type Config interface {
	GetAllowOriginStringMatch() []*matcherv3.StringMatcher
	GetAllowMethods() string
	GetAllowHeaders() string
	GetExposeHeaders() string
	GetMaxAge() string
	GetAllowCredentials() *wrapperspb.BoolValue
	GetAllowPrivateNetworkAccess() *wrapperspb.BoolValue
	GetForwardNotMatchingPreflights() *wrapperspb.BoolValue
	GetFilterEnabled() *corev3.RuntimeFractionalPercent
	GetShadowEnabled() *corev3.RuntimeFractionalPercent
}

// Fields names the fields of a [Config], for its table.
func Fields() []string {
	return []string{
		"allow_origin_string_match", "allow_methods", "allow_headers", "expose_headers", "max_age", "allow_credentials",
		"allow_private_network_access", "forward_not_matching_preflights", "filter_enabled", "shadow_enabled",
	}
}

// Policy is one level's settings. What is empty or nil is left to the levels above.
type Policy struct {
	Methods, Headers, Exposed, MaxAge                string
	Credentials, PrivateNetwork, ForwardOtherOrigins *wrapperspb.BoolValue
	// Enabled and Shadowed are never inherited.
	Enabled, Shadowed runtimekeys.FractionValue

	origins []matcher.String
}

// IsFilterConfig implements message.FilterConfig.
func (*Policy) IsFilterConfig() {}

// Compile compiles the policy at s.
func Compile(s compile.Scope, cfg Config) *Policy {
	text := func(field, value string) string {
		if !httpguts.ValidHeaderFieldValue(value) {
			s.Field(field).Fail("the value has a line break or another control character", "write it on one line")
		}
		return value
	}
	p := &Policy{
		Methods:             text("allow_methods", cfg.GetAllowMethods()),
		Headers:             text("allow_headers", cfg.GetAllowHeaders()),
		Exposed:             text("expose_headers", cfg.GetExposeHeaders()),
		MaxAge:              text("max_age", cfg.GetMaxAge()),
		Credentials:         cfg.GetAllowCredentials(),
		PrivateNetwork:      cfg.GetAllowPrivateNetworkAccess(),
		ForwardOtherOrigins: cfg.GetForwardNotMatchingPreflights(),
		Enabled:             runtimekeys.FractionOr(s, cfg.GetFilterEnabled(), "", 100),
		Shadowed:            runtimekeys.FractionOr(s, cfg.GetShadowEnabled(), "", 0),
	}
	for i, origin := range cfg.GetAllowOriginStringMatch() {
		matches := matcher.CompileString(s.Field("allow_origin_string_match").Index(i), origin)
		if matches("*") { // As in Envoy, whatever matches an asterisk stands for every origin.
			matches = func(string) bool { return true }
		}
		p.origins = append(p.origins, matches)
	}
	return p
}

// Inherit fills in from a less specific policy what p leaves unset.
func (p *Policy) Inherit(outer *Policy) {
	if len(p.origins) == 0 {
		p.origins = outer.origins
	}
	p.Methods, p.Headers = cmp.Or(p.Methods, outer.Methods), cmp.Or(p.Headers, outer.Headers)
	p.Exposed, p.MaxAge = cmp.Or(p.Exposed, outer.Exposed), cmp.Or(p.MaxAge, outer.MaxAge)
	p.Credentials, p.PrivateNetwork = cmp.Or(p.Credentials, outer.Credentials), cmp.Or(p.PrivateNetwork, outer.PrivateNetwork)
	p.ForwardOtherOrigins = cmp.Or(p.ForwardOtherOrigins, outer.ForwardOtherOrigins)
}

// Allows reports whether pages from origin may read responses.
func (p *Policy) Allows(origin string) bool {
	return slices.ContainsFunc(p.origins, func(matches matcher.String) bool { return matches(origin) })
}
