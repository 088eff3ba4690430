package explain

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/shortfile"
	"github.com/sendling/sendling/internal/telemetry/activity"
)

// conclude says what became of the request. resp is nil if a tunnel reached its cluster.
func (x *exchange) conclude(resp *message.Response) {
	x.describeRoute()
	for _, say := range x.later {
		say()
	}
	switch {
	case resp == nil || !resp.Local:
		x.follow()
	case x.req.Info.Details == "direct_response":
		x.note("reply", "", "the proxy itself answers with %d", resp.Status)
		if resp.Status >= 400 {
			x.refuse(resp.Status, "the route says so", "")
		}
	default:
		x.describeRefusal(resp)
	}
}

func (x *exchange) route() placedRoute {
	if x.req.Info.Route == nil {
		return placedRoute{}
	}
	return x.routes[x.req.Info.Route.Name()]
}

// entry returns nil unless the route is a gate's.
func (x *exchange) entry() *egressv1.GateRoute {
	for _, packed := range x.route().GetTypedPerFilterConfig() {
		if entry, ok := unpack(packed).(*egressv1.GateRoute); ok {
			return entry
		}
	}
	return nil
}

func (x *exchange) describeRoute() {
	route := x.route()
	hosts := x.cfg.GetRouteConfig().GetVirtualHosts()
	if route.Route != nil {
		at := x.at.Field("route_config").Field("virtual_hosts").Index(route.hostIndex)
		x.noteEnvoy("virtual host", at, "%s", route.host.GetName())
		x.noteEnvoy("route", at.Field("routes").Index(route.index), "%s", title(route.GetName(), route.index))
		hosts = []*routev3.VirtualHost{{Routes: route.host.GetRoutes()[:route.index+1]}}
	}
	for _, host := range hosts {
		if slices.ContainsFunc(host.GetRoutes(), func(r *routev3.Route) bool { return r.GetMatch().GetRuntimeFraction() != nil }) {
			x.doubt("chance and the runtime, since a route has a runtime_fraction")
		}
	}
	entry := x.entry()
	if entry != nil {
		x.note("entry", shortfile.EntryPath(entry.GetUpstream()), "%s", entry.GetUpstream())
	}
	switch {
	case entry.GetIntercepts():
		x.note("tunnel", "", "intercepted, so that its requests can be judged and given credentials")
	case entry.GetPassthrough():
		x.note("tunnel", "", "passed through unread; the client verifies the host itself")
	}
}

// follow goes on from the cluster that took the request.
func (x *exchange) follow() {
	if x.reached == nil {
		return
	}
	if x.entry().GetIntercepts() {
		name := x.reached.internalListener()
		index := slices.IndexFunc(x.listeners(), func(l *listenerv3.Listener) bool { return l.GetName() == name })
		if x.gate != nil && x.target.scheme == "https" && index >= 0 {
			x.connect(arrival{listener: index, secure: true, inner: true, state: x.req.Info.State.Shared()})
		} else if x.target.scheme != "" {
			x.doubt("what takes the tunnel after cluster %q", x.reached.name)
		}
		return
	}
	describe := func(name string) {
		if c := x.describeCluster(name, x.req, !x.reached.dialled); c != nil && !x.reached.dialled {
			x.describeInjectors(c.upstreamFilters(x.routerFilters))
		}
	}
	weighted := x.route().GetRoute().GetWeightedClusters().GetClusters()
	if len(weighted) == 0 {
		describe(x.reached.name)
	}
	for _, choice := range weighted {
		// Each cluster is described in full, even where it is like the one before.
		before := x.steps
		x.steps = nil
		x.note("weight", "", "%d", choice.GetWeight().GetValue())
		describe(cmp.Or(choice.GetName(), x.req.Header.Get(strings.ToLower(choice.GetClusterHeader()))))
		x.steps = append(before, x.steps...)
	}
	if len(weighted) > 0 && slices.ContainsFunc(weighted, func(c *routev3.WeightedCluster_ClusterWeight) bool { return len(c.GetTypedPerFilterConfig()) > 0 }) {
		x.doubt("chance, since a weighted cluster has filter settings of its own")
	}
	if x.Short && !slices.ContainsFunc(x.steps, func(s step) bool { return s.label == "credential" }) {
		x.note("credential", "", "none")
	}
}

func (x *exchange) describeRefusal(resp *message.Response) {
	reason, detail := activity.ReasonFor(x.req.Info, resp)
	switch {
	case detail == "":
		x.refuse(resp.Status, reason, x.advise(reason))
	case resp.Status == 407:
		x.refuse(resp.Status, reason+": "+detail, "To ask for one of the callers, name it with --caller.")
	default:
		// The gate's first line repeats the detail.
		_, advice, _ := strings.Cut(readAll(resp.Body), "\n")
		x.refuse(resp.Status, reason+": "+detail, advice)
	}
	if code := resp.Header.Get("grpc-status"); code != "" {
		x.status, x.reason = 0, fmt.Sprintf("%s (gRPC status %s)", x.reason, code)
	}
}

func (x *exchange) advise(reason string) string {
	switch {
	case reason == "route_not_found":
		return fmt.Sprintf("Add a route that matches to a virtual host whose domains take %q.", x.req.Authority)
	case reason == "cluster_not_found":
		return "Define the cluster that the route names."
	case reason == "upgrade_failed":
		return "Enable it in upgrade_configs."
	case strings.HasPrefix(reason, "rbac_access_denied"):
		return "Change the RBAC policies of the filter, or of the route."
	case strings.Contains(reason, "Jwt_is_missing"):
		return "To ask for a request that has a token, give that with -H."
	}
	return ""
}

func readAll(body message.Body) string {
	var text []byte
	for body != nil {
		chunk, err := body.Next()
		if text = append(text, chunk...); err != nil {
			break
		}
	}
	return string(text)
}
