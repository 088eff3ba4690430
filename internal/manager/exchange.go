package manager

import (
	"strings"
	"sync/atomic"
	"time"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
	"github.com/sendling/sendling/internal/telemetry/activity"
	"github.com/sendling/sendling/internal/telemetry/format"
	"github.com/sendling/sendling/internal/telemetry/tracing"
)

// RoundTrip takes one request from the codec to its response's headers.
func (c *connection) RoundTrip(req *message.Request) (resp *message.Response, err error) {
	// What shapes a response would shape a 500 too, so a panic in that resets the stream.
	defer c.options.Panics.Recover(func(fault error) {
		req.Cancel(fault)
		resp, err = nil, fault
	})
	c.begin(req)
	asked := activity.Target{Authority: req.Authority, Path: req.Path}
	if resp, err = c.handle(req); err != nil {
		if resp = c.replyToFailure(req, err); resp == nil {
			return nil, err
		}
	}
	if resp.Local {
		c.activity.Answered(req, asked, resp)
		if entry, ok := req.Info.Route.(*route.Entry); ok {
			entry.EditResponse(req, resp)
		}
	}
	c.respond(req, resp)
	c.drainIfAsked()
	return resp, nil
}

// Reject answers a request that the codec refused.
func (c *connection) Reject(req *message.Request, why *codec.BadRequest) (resp *message.Response) {
	defer c.options.Panics.Recover(func(error) { resp = message.NewResponse(why.Status) })
	c.begin(req)
	resp = c.witnessed(req, c.replyToFailure(req, why))
	c.activity.Answered(req, activity.Target{Authority: req.Authority, Path: req.Path}, resp)
	c.respond(req, resp)
	return resp
}

// respond gives a response its last form.
func (c *connection) respond(req *message.Request, resp *message.Response) {
	if c.localReplies != nil && resp.Local {
		c.localReplies.apply(req, resp)
	}
	c.outbound.apply(req, resp)
	if c.proxyStatus != nil {
		c.proxyStatus.apply(req, resp)
	}
	if span, traced := req.Info.Trace.(*tracing.Span); traced {
		span.Respond(req, resp)
	}
	if c.progress != nil {
		c.progress.respond(req, resp)
	}
}

// Finish counts and logs an exchange.
func (c *connection) Finish(req *message.Request, resp *message.Response, err error) {
	defer c.options.Panics.Recover(nil)
	end := time.Now()
	if err != nil {
		c.recordFailure(req.Info, err)
	}
	c.stats.finishRequest(req.Info, resp, end)
	span, traced := req.Info.Trace.(*tracing.Span)
	if len(c.accessLogs) == 0 && !traced && len(req.Info.Observers) == 0 {
		return
	}
	entry := format.Input{Request: req, Response: resp, Info: req.Info, End: end}
	if err == nil && resp != nil && resp.Body != nil {
		entry.Trailer = resp.Body.Trailer()
	}
	if traced {
		span.Finish(entry)
	}
	if c.progress != nil {
		c.progress.end(req)
	}
	for _, observer := range req.Info.Observers {
		observer.Observe(req, resp, entry.Trailer, end)
	}
	c.accessLogs.Log(entry)
}

func (c *connection) begin(req *message.Request) {
	req.Info.Conn, req.Info.ClientIP, req.Info.BufferLimit = c.conn, c.peer.ip, c.conn.BufferLimit
	req.Info.State, req.Info.StatedScheme = c.conn.State, req.Scheme != ""
	c.stats.beginRequest(req.Info.Protocol)
}

func (c *connection) handle(req *message.Request) (resp *message.Response, err error) {
	// The cancellation frees an upstream whose response the filter was holding.
	defer c.options.Panics.Recover(func(fault error) {
		req.Cancel(fault)
		resp, err = nil, fault
	})
	if c.timesRequests {
		timeRequest(req)
	}
	if c.shedding != nil {
		if refusal := c.shedding.refuse(req); refusal != nil {
			return c.witnessed(req, refusal), nil
		}
	}
	if refusal := c.target.normalise(req, c.peer.localPort); refusal != nil {
		return c.witnessed(req, refusal), nil
	}
	if refusal := c.inbound.screen(req, &c.peer); refusal != nil {
		return c.witnessed(req, refusal), nil
	}
	routes := c.routes.For(req)
	if refusal := c.inbound.complete(req, &c.peer, routes.InternalOnlyHeaders()); refusal != nil {
		return c.witnessed(req, refusal), nil
	}
	req.Info.Routes, req.Info.Route = routes, routes.Match(req)
	entry, _ := req.Info.Route.(*route.Entry)
	if c.tracing != nil {
		c.tracing.Start(req)
	}
	if c.progress != nil {
		c.progress.begin(req)
	}

	chain := c.chain
	if req.IsTunnel() {
		if chain = c.tunnelChain(req, entry); chain == nil {
			return c.witnessed(req, refuseTunnel(req)), nil
		}
	}
	c.startTimers(req, entry, req.Info.Start)
	c.answerExpect(req)
	if req.Body == nil || req.IsTunnel() {
		return c.runChain(chain, req)
	}

	c.inbound.underscores.applyToTrailer(req)
	if c.requestTimeout > 0 && !req.Info.RequestEnded.Load() {
		// It runs until the request has been read, or the response begins.
		stop := func() { req.SetDeadline(message.RequestTimeout, time.Time{}) }
		defer stop()
		req.Body = message.OnEnd(req.Body, stop)
		req.SetDeadline(message.RequestTimeout, req.Info.Start.Add(c.requestTimeout))
	}
	return c.runChain(chain, req)
}

// timeRequest leaves a tunnel untimed. The body may end on another goroutine, after the Info is reused.
func timeRequest(req *message.Request) {
	taken, start := new(atomic.Int64), req.Info.Start
	req.Info.RequestDuration = taken
	switch ended := func() { taken.Store(int64(max(time.Since(start), 1))) }; {
	case req.IsTunnel():
	case req.Body == nil || req.Info.RequestEnded.Load():
		ended()
	default:
		req.Body = message.OnEnd(req.Body, ended)
	}
}

func (c *connection) witnessed(req *message.Request, refusal *message.Response) *message.Response {
	if c.witness == nil {
		return refusal
	}
	return c.witness(req, refusal)
}

// tunnelChain returns nil unless this kind of upgrade, or CONNECT, is enabled.
func (c *connection) tunnelChain(req *message.Request, entry *route.Entry) message.Handler {
	kind := "connect"
	if req.Upgrade != "" {
		kind = strings.ToLower(req.Upgrade)
	}
	cfg, configured := c.upgrades[kind]
	if !configured {
		cfg.chain = c.chain
	}
	if entry != nil {
		if allowed, decided := entry.Upgrade(kind); decided {
			cfg.enabled = allowed
		}
	}
	if !cfg.enabled {
		return nil
	}
	c.stats.upgrades.Inc()
	return cfg.chain
}

func refuseTunnel(req *message.Request) *message.Response {
	if req.Info.Route == nil {
		req.Info.Flags |= message.NoRouteFound
		return message.LocalReply(req, 404, "", "route_not_found")
	}
	return message.LocalReply(req, 403, "", "upgrade_failed")
}

func (c *connection) startTimers(req *message.Request, entry *route.Entry, since time.Time) {
	idle, maxDuration := c.options.StreamIdleTimeout, c.maxStreamDuration
	if entry != nil {
		if override, ok := entry.IdleTimeout(); ok {
			idle = override
		}
		if override, ok := entry.MaxStreamDuration(req); ok {
			maxDuration = override
		}
	}
	req.SetIdleTimeout(idle, since)
	if maxDuration > 0 {
		req.SetDeadline(message.MaxDurationTimeout, since.Add(maxDuration))
	}
}

func (c *connection) answerExpect(req *message.Request) {
	if c.proxyContinue || !strings.EqualFold(req.Header.Get("expect"), "100-continue") {
		return
	}
	req.Header.Del("expect")
	if req.Interim != nil {
		req.Interim(100, &message.Header{})
	}
}
