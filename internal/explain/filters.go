package explain

import (
	"cmp"
	"strings"

	injectorv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/credential_injector/v3"
	dfpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/dynamic_forward_proxy/v3"
	jwtv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/jwt_authn/v3"
	rbacv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/rbac/v3"
	routerv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/router/v3"
	statev3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/set_filter_state/v3"
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"
	"google.golang.org/protobuf/proto"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/rbac"
	"github.com/sendling/sendling/internal/shortfile"
)

func (x *exchange) filters() filterList {
	kind := cmp.Or(x.req.Upgrade, "connect")
	for i, upgrade := range x.cfg.GetUpgradeConfigs() {
		if x.req.IsTunnel() && strings.EqualFold(upgrade.GetUpgradeType(), kind) && len(upgrade.GetFilters()) > 0 {
			return filterList{upgrade.GetFilters(), x.at.Field("upgrade_configs").Index(i).Field("filters")}
		}
	}
	return filterList{x.cfg.GetHttpFilters(), x.at.Field("http_filters")}
}

type filterFunc func(*message.Request, message.Handler) (*message.Response, error)

func (f filterFunc) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	return f(req, next)
}

func (x *exchange) compileChain() message.Handler {
	list := x.filters()
	var chain []message.NamedFilter
	for i, cfg := range list.filters {
		chain = append(chain, message.NamedFilter{Name: cfg.GetName(), Disabled: cfg.GetDisabled(), Filter: x.compileFilter(cfg, list.at.Index(i))})
	}
	return message.Chain(chain)
}

// compileFilter compiles only the filters that are known to reach for nothing outside.
func (x *exchange) compileFilter(filter *hcmv3.HttpFilter, at compile.Path) message.Filter {
	ctx := x.ctx
	ctx.FilterName = filter.GetName()
	build := func(cfg proto.Message) message.Filter {
		return x.Registry.CompileHTTPFilter(ctx, compile.Pack(dry(x.rehearsal, cfg)))
	}
	switch cfg := unpack(filter.GetTypedConfig()).(type) {
	case *egressv1.Gate:
		return withAdvice(build(cfg))
	case *statev3.Config, *dfpv3.FilterConfig:
		return build(cfg)
	case *routerv3.Router:
		x.routerFilters = filterList{cfg.GetUpstreamHttpFilters(), at.Field("typed_config").Field("upstream_http_filters")}
		ctx.Clusters = dryClusters{x.rehearsal, x.routerFilters}
		return build(compile.Without(cfg, "upstream_http_filters"))
	case *rbacv3.RBAC:
		return x.watchRBAC(build(cfg), at)
	case *jwtv3.JwtAuthentication:
		return x.watchJWT(build(cfg), at)
	case *injectorv3.CredentialInjector:
		injector := build(cfg)
		return filterFunc(func(req *message.Request, next message.Handler) (*message.Response, error) {
			x.later = append(x.later, func() { x.describeInjector(cfg, at) })
			return injector.RoundTrip(req, next)
		})
	}
	return filterFunc(func(req *message.Request, next message.Handler) (*message.Response, error) {
		// An optional filter of an unknown type is left out of the running chain too.
		if filter.GetConfigDiscovery() != nil || !filter.GetIsOptional() {
			x.doubtFilter(filter.GetName(), filter.GetConfigDiscovery() != nil)
		}
		if next == nil {
			return message.NewResponse(200), nil
		}
		return next.RoundTrip(req)
	})
}

// withAdvice gets the body of a gate's refusal for HEAD too, by asking for it as GET once HEAD has been judged.
func withAdvice(gate message.Filter) message.Filter {
	return filterFunc(func(req *message.Request, next message.Handler) (*message.Response, error) {
		if req.Method != "HEAD" {
			return gate.RoundTrip(req, next)
		}
		again, admitted := req.Fork(), false
		resp, err := gate.RoundTrip(req, message.HandlerFunc(func(req *message.Request) (*message.Response, error) {
			defer func() { req.Method, admitted = "GET", true }()
			return next.RoundTrip(req)
		}))
		if admitted {
			return resp, err
		}
		again.Method, again.Info = "GET", &message.Info{Conn: req.Info.Conn, State: req.Info.Conn.State, Routes: req.Info.Routes, StatedScheme: req.Info.StatedScheme}
		if worded, err := gate.RoundTrip(again, dryClusters{}.Handler("")); err == nil {
			resp.Close()
			return worded, nil
		}
		return resp, err
	})
}

func (x *exchange) watchRBAC(filter message.Filter, at compile.Path) message.Filter {
	return filterFunc(func(req *message.Request, next message.Handler) (*message.Response, error) {
		note := func(verdict string) {
			policy := rbac.MatchedPolicy(req.Info)
			x.later = append(x.later, func() { x.describePolicy(verdict, policy, at) })
		}
		// An earlier filter's policy is not this one's.
		delete(req.Info.Metadata[rbac.HTTPNamespace].GetFields(), rbac.EnforcedPolicyKey)
		allowed := false
		resp, err := filter.RoundTrip(req, message.HandlerFunc(func(req *message.Request) (*message.Response, error) {
			allowed = true
			note("allows it")
			return next.RoundTrip(req)
		}))
		if !allowed {
			note("denies it")
		}
		return resp, err
	})
}

func (x *exchange) describePolicy(verdict, policy string, at compile.Path) {
	switch {
	case x.Short && policy != "":
		x.note("rule", shortfile.RulePath(x.entry().GetUpstream(), policy), "%s", policy)
	case x.Short:
		if verdict == "allows it" && x.req.Method != "CONNECT" {
			x.note("rule", "", "none, so every request is allowed")
		}
	case policy != "":
		x.note("RBAC", at, "%s, by policy %q", verdict, policy)
	default:
		x.note("RBAC", at, "%s, and no policy matches", verdict)
	}
}

// keysNotFetched is in the details of a refusal by a provider that has no keys.
const keysNotFetched = "Jwks_remote_fetch_is_failed"

func (x *exchange) watchJWT(filter message.Filter, at compile.Path) message.Filter {
	describer := filter.(interface{ DescribeRequirement(*message.Request) string })
	return filterFunc(func(req *message.Request, next message.Handler) (*message.Response, error) {
		required := describer.DescribeRequirement(req)
		x.later = append(x.later, func() { x.note("JWT", at, "%s", required) })
		resp, err := filter.RoundTrip(req, next)
		if resp == nil || !strings.Contains(req.Info.Details, keysNotFetched) {
			return resp, err
		}
		resp.Close()
		req.Info.Details = ""
		x.doubt("the token's signature, since its provider's keys are not fetched")
		return next.RoundTrip(req)
	})
}
