package gate

import (
	"cmp"
	"strings"

	"github.com/sendling/sendling/internal/egress/audit"
	"github.com/sendling/sendling/internal/egress/destination"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/rbac"
)

type gate struct {
	name     string
	entrance entrance
	// callerNames are sorted.
	callerNames []string
	sharing     message.Sharing
	auditor     auditor
}

// RoundTrip lets req through if it has a route, and says why if it fails there or later.
func (g *gate) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	v := newVisit(req)
	if why := g.admit(req, &v); why != nil {
		return g.refuse(req, &v, why), nil
	}
	isConnect, body := req.Method == "CONNECT", req.Body
	forward := func() (*message.Response, error) {
		if isConnect && (v.entry.passthrough || v.entry.intercepts) && body != nil {
			req.Body = g.watch(body, v)
		}
		return next.RoundTrip(req)
	}
	resp, err := forward()
	// A reload may have replaced the route and its cluster since the match. Nothing was sent.
	if err == nil && req.Info.Flags&message.NoClusterFound != 0 {
		resp.Close()
		req.Body, req.Info.Details, req.Info.Flags = body, "", req.Info.Flags&^message.NoClusterFound
		if why := g.route(req, &v); why != nil {
			return g.refuse(req, &v, why), nil
		}
		resp, err = forward()
	}
	v.rule = rbac.MatchedPolicy(req.Info)
	if err != nil {
		g.auditor.record(&v, 0, &refusal{reason: audit.Abandoned, allowed: true})
		return nil, err
	}
	if resp.Local {
		if why := explainFailure(req, resp, &v); why != nil {
			resp.Close()
			return g.refuse(req, &v, why), nil
		}
	}
	if !isConnect || !v.entry.intercepts || !req.AcceptsTunnel(resp.Status) {
		g.auditor.record(&v, resp.Status, nil)
	}
	return resp, nil
}

// witness audits what the connection manager refuses, and explains its refusal of an upgrade.
func (g *gate) witness(req *message.Request, reply *message.Response) *message.Response {
	v, details := newVisit(req), req.Info.Details
	if req.Upgrade != "" && (details == "route_not_found" || details == "upgrade_failed") {
		reply.Close()
		return g.refuse(req, &v, cmp.Or(g.settle(req, &v), upgradeNotAllowed(req.Upgrade)))
	}
	v.inherit(req.Info.State)
	// Any other target may be a whole URL, with a password.
	if v.path, _, _ = strings.Cut(v.path, "#"); !strings.HasPrefix(v.path, "/") {
		v.path = ""
	}
	g.auditor.record(&v, reply.Status, &refusal{reason: audit.Malformed, cause: details})
	return reply
}

// settle names the busiest entrance, and gives the others a copy, since a call through
// the interface would move every visit to the heap.
func (g *gate) settle(req *message.Request, v *visit) *refusal {
	if inside, ok := g.entrance.(intercepted); ok {
		return inside.settle(req, v)
	}
	settled := *v
	why := g.entrance.settle(req, &settled)
	*v = settled
	return why
}

// admit leaves req with the route for its destination and caller.
func (g *gate) admit(req *message.Request, v *visit) *refusal {
	why := g.settle(req, v)
	dropProxyHeaders(req)
	if why != nil {
		return why
	}
	if req.Authority = v.authority(); v.scheme != "" {
		req.Scheme = v.scheme
	}
	req.Info.State = v.addTo(req.Info.State, g.sharing)
	return g.route(req, v)
}

func (g *gate) route(req *message.Request, v *visit) *refusal {
	if req.Reroute(); !g.isOpen(req.Info.Route) {
		req.Info.Route = nil
		req.Info.Flags |= message.NoRouteFound
		return g.explainNoRoute(req, v)
	}
	v.entry = g.entryOf(req.Info.Route)
	return nil
}

// dropProxyHeaders removes what is meant for us, what could steer the router, and what could
// name another host to the upstream.
func dropProxyHeaders(req *message.Request) {
	req.Info.Internal = false
	req.Header.DelFunc(func(f message.Field) bool {
		switch f.Name {
		case "proxy-authorization", "proxy-connection", "x-forwarded-proto", "x-forwarded-host":
			return true
		}
		return strings.HasPrefix(f.Name, "x-envoy-")
	})
}

func (g *gate) entryOf(route message.Route) entry {
	if e, ok := route.FilterConfig(g.name).(*entry); ok {
		return *e
	}
	return entry{}
}

func (g *gate) isOpen(route message.Route) bool { return route != nil && !g.entryOf(route).closed }

// explainNoRoute asks the routes whether another caller, or the other scheme, would have had one.
func (g *gate) explainNoRoute(req *message.Request, v *visit) *refusal {
	for _, name := range g.callerNames {
		other := *v
		other.caller.name = name
		if route := g.routeFor(req, &other); g.isOpen(route) {
			v.entry.upstream = g.entryOf(route).upstream
			return callerNotListed(v)
		}
	}
	if v.scheme != "" {
		other := *v
		if other.scheme = "http"; v.scheme == "http" {
			other.scheme = "https"
		}
		if v.to.Port == destination.DefaultPort(v.scheme) {
			other.to.Port = destination.DefaultPort(other.scheme)
		}
		if g.isOpen(g.routeFor(req, &other)) {
			return schemeNotListed(v, other.scheme)
		}
	}
	why := hostNotListed(v)
	if g.entrance == (intercepted{}) {
		why.cause = "the entry or the caller for which the tunnel to " + v.to.String() + " was opened is gone"
		why.advice, why.yaml = "Open a new connection.", ""
	}
	return why
}

// routeFor returns the route that req would have if it were v.
func (g *gate) routeFor(req *message.Request, v *visit) message.Route {
	if req.Info.Routes == nil {
		return nil
	}
	state := req.Info.State
	defer func() { req.Info.State = state }()
	req.Info.State = v.addTo(state, g.sharing)
	return req.Info.Routes.Match(req)
}

func (g *gate) refuse(req *message.Request, v *visit, why *refusal) *message.Response {
	g.auditor.record(v, why.status, why)
	return why.reply(req)
}

// watch cuts a tunnel in which TLS starts for another host. The tunnel was audited as allowed by then, so it gets a second line.
func (g *gate) watch(body message.Body, v visit) message.Body {
	return &watchedBody{Body: body, to: v.to, cut: func(why *refusal) { g.auditor.record(&v, 0, why) }}
}
