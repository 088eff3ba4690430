package explain

import (
	"cmp"
	"context"
	"encoding/base64"
	"fmt"
	"maps"
	"slices"
	"strings"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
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
	"github.com/sendling/sendling/internal/manager"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/rbac"
	"github.com/sendling/sendling/internal/shortfile"
)

// exchange is one request's way through a connection manager.
type exchange struct {
	*rehearsal
	arrival
	cfg *hcmv3.HttpConnectionManager
	at  compile.Path
	req *message.Request
	// routes are by the names that they were compiled under.
	routes map[string]placedRoute
	// later is what the filters have to say, which reads best after the route.
	later []func()
	// routerFilters are the router's upstream filters.
	routerFilters filterList
}

type filterList struct {
	filters []*hcmv3.HttpFilter
	at      compile.Path
}

func (r *rehearsal) runManager(cfg *hcmv3.HttpConnectionManager, at compile.Path, conn *message.Conn, a arrival) {
	if cfg.GetRouteConfig() == nil {
		if name := cfg.GetRds().GetRouteConfigName(); name != "" {
			r.doubt("xDS: RDS sends route configuration %q", name)
		} else {
			r.doubt("the scoped routes, which choose the route configuration")
		}
		return
	}
	life, end := context.WithCancel(context.Background())
	defer end()
	x := &exchange{rehearsal: r, arrival: a, cfg: cfg, at: at, req: r.newRequest(life, a)}
	r.reached = nil
	visit(cfg, func(msg proto.Message) {
		if _, ok := msg.(*jwtv3.RemoteJwks); ok {
			r.unfetchedKeys = true
		}
	})
	chain := x.compileChain()
	// A cluster ends a tunnel's rehearsal with an error.
	resp, _ := manager.Compile(r.ctx, x.withoutFilters()).Rehearse(conn, x.req, chain)
	if resp != nil {
		defer resp.Close()
	}
	x.conclude(resp)
}

// newRequest returns what a client would send, which to a forward proxy is a CONNECT for https.
func (r *rehearsal) newRequest(life context.Context, a arrival) *message.Request {
	t := r.target
	req := message.NewRequest(life, t.method, t.authority, t.path)
	req.Info.Protocol = message.HTTP11
	req.Info.RequestEnded.Store(true)
	if a.gate != nil && t.scheme == "https" {
		req.Method, req.Authority, req.Path = "CONNECT", t.to.String(), ""
	} else {
		for _, field := range t.headers {
			if field.Name != "host" {
				req.Header.AddField(field)
			} else if a.gate == nil {
				req.Authority = field.Value
			}
		}
		req.Upgrade = req.Header.Get("upgrade")
	}
	if a.gate != nil {
		req.Header.Del("proxy-authorization")
		if req.Method != "CONNECT" {
			req.Scheme = t.scheme
		}
		if caller := r.question.Caller; caller != "" {
			req.Header.Set("proxy-authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(caller+":"+StandIn)))
		}
	}
	return req
}

func (r *rehearsal) checkCaller(port *egressv1.Gate_ProxyPort) error {
	caller, names := r.question.Caller, slices.Sorted(maps.Keys(port.GetCallers()))
	switch {
	case caller == "":
	case len(names) == 0:
		return fmt.Errorf("no caller is named %q, since the file has none; leave --caller out", caller)
	case !slices.Contains(names, caller):
		return fmt.Errorf("no caller is named %q; choose one of %q", caller, names)
	default:
		r.note("caller", "", "%s", caller)
	}
	return nil
}

type placedRoute struct {
	*routev3.Route
	host      *routev3.VirtualHost
	hostIndex int
	index     int
}

// withoutFilters also names each route after its place, which leads from a match back to the file.
func (x *exchange) withoutFilters() *hcmv3.HttpConnectionManager {
	cfg := dry(x.rehearsal, compile.Without(x.cfg, "http_filters", "access_log"))
	for _, upgrade := range cfg.GetUpgradeConfigs() {
		upgrade.Filters = nil
	}
	x.routes = make(map[string]placedRoute)
	for i, host := range x.cfg.GetRouteConfig().GetVirtualHosts() {
		for j, route := range host.GetRoutes() {
			name := fmt.Sprint(i, "/", j)
			cfg.GetRouteConfig().GetVirtualHosts()[i].GetRoutes()[j].Name = name
			x.routes[name] = placedRoute{route, host, i, j}
		}
	}
	return cfg
}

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
	case *egressv1.Gate, *statev3.Config, *dfpv3.FilterConfig:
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
