package gate

import (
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
	isConnect := req.Method == "CONNECT"
	if isConnect && v.entry.passthrough && req.Body != nil {
		req.Body = g.watch(req.Body, v)
	}

	resp, err := next.RoundTrip(req)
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

// admit leaves req with the route for its destination and caller.
func (g *gate) admit(req *message.Request, v *visit) *refusal {
	why := g.entrance.settle(req, v)
	dropProxyHeaders(req)
	if why != nil {
		return why
	}
	if v.scheme == "" {
		req.Authority = v.to.String()
	} else {
		req.Scheme, req.Authority = v.scheme, v.to.Authority(destination.DefaultPort(v.scheme))
	}
	req.Info.State = v.addTo(req.Info.State, g.sharing)
	if req.Reroute(); req.Info.Route == nil {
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

// explainNoRoute asks the routes whether another caller, or the other scheme, would have had one.
func (g *gate) explainNoRoute(req *message.Request, v *visit) *refusal {
	for _, name := range g.callerNames {
		other := *v
		other.caller.name = name
		if route := g.routeFor(req, &other); route != nil {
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
		if g.routeFor(req, &other) != nil {
			return schemeNotListed(v, other.scheme)
		}
	}
	return hostNotListed(v)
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
