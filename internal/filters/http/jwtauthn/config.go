// Package jwtauthn is Envoy's jwt_authn filter: it admits requests by the JWTs that they
// carry, and passes their claims on.
package jwtauthn

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	jwtv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/jwt_authn/v3"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/jwks"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Extension registers the filter and its per-route configuration.
func Extension() extension.Extension {
	return extension.Extension{
		Tables:      tables(),
		HTTPFilter:  extension.NewFactory(compileFilter),
		RouteConfig: extension.NewFactory(compileRouteConfig),
	}
}

func tables() []support.Table {
	return []support.Table{
		support.Honour(&jwtv3.JwtAuthentication{},
			"providers", "rules", "bypass_cors_preflight", "requirement_map", "strip_failure_response", "stat_prefix").
			Refused("no filter sets filter state; choose the requirement in rules, or on the route", "filter_state_rules"),
		support.Honour(&jwtv3.JwtProvider{},
			"issuer", "audiences", "subjects", "require_expiration", "max_lifetime", "remote_jwks", "local_jwks",
			"forward", "from_headers", "from_params", "from_cookies", "forward_payload_header",
			"pad_forward_payload_header", "payload_in_metadata", "normalize_payload_in_metadata", "header_in_metadata",
			"failed_status_in_metadata", "clock_skew_seconds", "jwt_cache_config", "claim_to_headers", "clear_route_cache"),
		support.Honour(&jwtv3.JwtProvider_NormalizePayload{}, "space_delimited_claims"),
		support.Honour(&jwtv3.JwtCacheConfig{}, "jwt_cache_size", "jwt_max_token_size"),
		support.Honour(&jwtv3.RemoteJwks{}, "http_uri", "cache_duration", "async_fetch", "retry_policy"),
		support.Honour(&jwtv3.JwksAsyncFetch{}, "fast_listener", "failed_refetch_duration"),
		support.Honour(&jwtv3.JwtHeader{}, "name", "value_prefix"),
		support.Honour(&jwtv3.JwtClaimToHeader{}, "header_name", "claim_name", "claim_path"),
		support.Honour(&jwtv3.JwtClaimToHeader_PathSegment{}, "key"),
		support.Honour(&jwtv3.RequirementRule{}, "match", "requires", "requirement_name"),
		support.Honour(&jwtv3.JwtRequirement{},
			"provider_name", "provider_and_audiences", "requires_any", "requires_all", "allow_missing",
			"allow_missing_or_failed", "extract_only_without_validation"),
		support.Honour(&jwtv3.ProviderWithAudiences{}, "provider_name", "audiences"),
		support.Honour(&jwtv3.JwtRequirementOrList{}, "requirements"),
		support.Honour(&jwtv3.JwtRequirementAndList{}, "requirements"),
		support.Honour(&jwtv3.ExtractOnlyWithoutValidation{}, "verification_status_header"),
		support.Honour(&jwtv3.PerRouteConfig{}, "disabled", "requirement_name"),
	}
}

type counters struct {
	allowed, denied, preflightBypassed, cacheHit, cacheMiss *stats.Counter
	fetches                                                 jwks.Counters
}

func newCounters(parent stats.Scope, prefix string) *counters {
	scope := parent.Sub("jwt_authn")
	if prefix = strings.TrimSuffix(prefix, "."); prefix != "" {
		scope = scope.Sub(prefix)
	}
	return &counters{
		allowed:           scope.Counter("allowed"),
		denied:            scope.Counter("denied"),
		preflightBypassed: scope.Counter("cors_preflight_bypassed"),
		cacheHit:          scope.Counter("jwt_cache_hit"),
		cacheMiss:         scope.Counter("jwt_cache_miss"),
		fetches:           jwks.Counters{Success: scope.Counter("jwks_fetch_success"), Failed: scope.Counter("jwks_fetch_failed")},
	}
}

func compileFilter(ctx extension.Context, cfg *jwtv3.JwtAuthentication) message.Filter {
	f := &filter{
		name:            ctx.FilterName,
		named:           make(map[string]requirement),
		tokenParams:     []string{defaultParam},
		bypassPreflight: cfg.GetBypassCorsPreflight(),
		terseFailures:   cfg.GetStripFailureResponse(),
		counters:        newCounters(ctx.Stats, cfg.GetStatPrefix()),
	}
	var requirements requirementCompiler
	var filledHeaders []string
	policies := policiesOf(cfg.GetProviders())
	for _, name := range slices.Sorted(maps.Keys(cfg.GetProviders())) {
		providerCfg := cfg.GetProviders()[name]
		p := compileProvider(ctx.Field("providers").Key(name), name, policies[name], providerCfg, f.counters)
		requirements.providers = append(requirements.providers, p)
		ctx.LogSinks.Conceal(ctx.Scope, tokenPlaces(p.locations))
		filledHeaders = append(filledHeaders, p.outputs.headerNames()...)
		f.tokenParams = append(f.tokenParams, providerCfg.GetFromParams()...)
		f.routesOnClaims = f.routesOnClaims || providerCfg.GetClearRouteCache()
	}
	names := slices.Sorted(maps.Keys(cfg.GetRequirementMap()))
	f.requirementNames = strings.Join(names, ",")
	for _, name := range names {
		f.named[name] = requirements.compile(ctx.Scope.Field("requirement_map").Key(name), cfg.GetRequirementMap()[name])
	}
	for i, ruleCfg := range cfg.GetRules() {
		f.rules = append(f.rules, f.compileRule(ctx.Field("rules").Index(i), ruleCfg, &requirements))
	}
	f.isClientCopy = sentByClient(append(filledHeaders, requirements.statusHeaders...)...)
	return f
}

func (f *filter) compileRule(ctx extension.Context, cfg *jwtv3.RequirementRule, requirements *requirementCompiler) rule {
	r := rule{match: route.CompileMatch(ctx.Scope.Field("match"), cfg.GetMatch())}
	if byName, ok := cfg.GetRequirementType().(*jwtv3.RequirementRule_RequirementName); ok {
		if r.requirement, ok = f.named[byName.RequirementName]; !ok {
			ctx.Field("requirement_name").Failf(fmt.Sprintf("add it there, or name one of [%s]", f.requirementNames),
				"requirement %q is not in requirement_map", byName.RequirementName)
		}
	} else {
		r.requirement = requirements.compile(ctx.Scope.Field("requires"), cfg.GetRequires())
	}
	return r
}

// routeConfig is a route's say in what is required.
type routeConfig struct {
	decides, disabled bool
	requirementName   string
}

func (*routeConfig) IsFilterConfig() {}

func compileRouteConfig(_ extension.Context, cfg *jwtv3.PerRouteConfig) message.FilterConfig {
	return &routeConfig{decides: true, disabled: cfg.GetDisabled(), requirementName: cfg.GetRequirementName()}
}
