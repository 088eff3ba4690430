package manager

import (
	"errors"
	"time"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
)

// runChain runs the filters, and again from the first for each redirect that the router follows.
func (c *connection) runChain(chain message.Handler, req *message.Request) (*message.Response, error) {
	resp, err := chain.RoundTrip(req)
	for err != nil {
		redirection, ok := errors.AsType[*route.Redirection](err)
		if !ok {
			break
		}
		redirection.Follow(req)
		if refusal := c.target.normalise(req, c.peer.localPort); refusal != nil {
			return c.witnessed(req, refusal), nil
		}
		routes := c.routes.For(req)
		req.Info.Routes, req.Info.Route = routes, routes.Match(req)
		if !redirection.Admits(req.Info.Route) {
			req.Info.Route = nil
			return c.witnessed(req, message.LocalReply(req, 502, "", "internal_redirect_route_changed")), nil
		}
		entry, _ := req.Info.Route.(*route.Entry)
		c.startTimers(req, entry, time.Now())
		resp, err = chain.RoundTrip(req)
	}
	return resp, err
}
