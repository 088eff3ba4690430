package router

import (
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
	"github.com/sendling/sendling/internal/telemetry/tracing"
)

// exchange is one request on its way to a cluster.
type exchange struct {
	router     *router
	req        *message.Request
	entry      *route.Entry
	forwarding *route.Forwarding
	cluster    extension.Cluster
	plan       plan
	selection  extension.Selection
	// cookies are set in the response, to keep the client on its endpoint.
	cookies []string
	meters  route.Meters
	// terminates is true if the cluster gets the request's body alone, over raw TCP.
	terminates bool
	// sent counts the attempts so far.
	sent int
}

func (x *exchange) run() (*message.Response, error) {
	if x.plan.needsForks() {
		return newAttempts(*x).run()
	}
	return x.sendOnce()
}

// sendOnce sends the request itself. It allocates only if the client is still sending its body.
func (x *exchange) sendOnce() (*message.Response, error) {
	var ended time.Time
	switch {
	case hasEnded(x.req):
		ended = time.Now()
		startRouteTimeout(x.req, x.plan.route, ended)
	case !x.req.IsTunnel():
		clock := newClock(x.req, x.plan.timeouts)
		x.req.Body = message.OnEnd(x.req.Body, clock.requestEnded)
		resp, err := x.send(x.req, 0)
		clock.stopWith(resp)
		return x.finish(resp, err, clock.started())
	}
	resp, err := x.send(x.req, 0)
	return x.finish(resp, err, ended)
}

// hasEnded reports whether only the upstream is left to wait for, so that timeouts run.
// As in Envoy, the one tunnel whose handshake they cover is a WebSocket.
func hasEnded(req *message.Request) bool {
	if req.IsTunnel() {
		return strings.EqualFold(req.Upgrade, "websocket")
	}
	return req.Body == nil || req.Info.RequestEnded.Load()
}

// send makes one attempt, with the request or a fork of it. Elapsed counts from the end of the request.
func (x *exchange) send(attempt *message.Request, elapsed time.Duration) (*message.Response, error) {
	x.sent++
	x.meters.Count(route.Attempted)
	if x.terminates {
		return x.terminate()
	}
	if expected := x.plan.expected(elapsed); expected > 0 {
		x.forwarding.AnnounceTimeout(attempt, expected, x.router.envoyHeaders)
	}
	if x.forwarding.AttemptCountInRequest {
		attempt.Header.Set("x-envoy-attempt-count", strconv.Itoa(x.sent))
	}
	var span *tracing.Attempt
	if attempt.Info.Trace != nil {
		span = tracing.StartAttempt(attempt, x.cluster.Name(), x.sent-1, x.router.childSpans)
	}
	resp, err := x.cluster.Send(attempt, extension.SendOptions{
		Selection:       x.selection,
		HighPriority:    x.forwarding.HighPriority,
		AutoHostRewrite: x.forwarding.AutoHostRewrite,
		Quiet:           !x.router.envoyHeaders,
		Filters:         x.router.upstreamFilters,
	})
	if span != nil {
		span.Answered(attempt, resp, err)
	}
	return resp, err
}

// finish turns the last attempt's outcome into the router's. Ended is when the request did, or zero.
func (x *exchange) finish(resp *message.Response, err error, ended time.Time) (*message.Response, error) {
	switch {
	case err != nil:
		if errors.Is(err, message.RouteTimeout) {
			x.cluster.Count(extension.RouteTimedOut)
			x.meters.Count(route.TimedOut)
		}
		if resp = x.replyToFailure(err); resp == nil {
			return nil, err
		}
		x.cluster.CountFailure(resp.Status)
		x.meters.CountAnswer(resp.Status, time.Time{})
	case !resp.Local:
		x.req.Info.Details = "via_upstream"
		if x.router.envoyHeaders && !ended.IsZero() {
			resp.Header.Set("x-envoy-upstream-service-time", strconv.FormatInt(time.Since(ended).Milliseconds(), 10))
		}
		x.meters.CountAnswer(resp.Status, ended)
		for _, cookie := range x.cookies {
			resp.Header.Add("set-cookie", cookie)
		}
		x.entry.EditResponse(x.req, resp)
	}
	if x.req.AcceptsTunnel(resp.Status) {
		x.req.SetDeadline(message.RouteTimeout, time.Time{})
	}
	if x.forwarding.AttemptCountInResponse {
		resp.Header.Set("x-envoy-attempt-count", strconv.Itoa(x.sent))
	}
	return resp, nil
}
