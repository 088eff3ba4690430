package explain

import (
	"context"
	"encoding/base64"
	"fmt"
	"maps"
	"slices"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	jwtv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/jwt_authn/v3"
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"
	"google.golang.org/protobuf/proto"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/manager"
	"github.com/sendling/sendling/internal/message"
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
	cfg := dry(x.rehearsal, compile.Without(x.cfg, "http_filters", "access_log", "tracing"))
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
