package router

import (
	"errors"
	"fmt"
	"strings"
	"unicode"

	"github.com/sendling/sendling/internal/message"
)

// errPerTryIdle is a per-try timeout, so that nobody takes it for the client's idle timeout.
var errPerTryIdle = fmt.Errorf("the upstream was idle: %w", message.PerTryTimeout)

// replyToFailure returns nil if err is the client's doing, or a timeout of the connection manager's.
func (x *exchange) replyToFailure(err error) *message.Response {
	if reset, ok := errors.AsType[*message.UpstreamError](err); ok {
		return x.replyToReset(reset)
	}
	if unreachable, ok := errors.AsType[*message.DestinationError](err); ok {
		return unreachable.Reply(x.req)
	}
	switch {
	case errors.Is(err, message.ErrNoHealthyUpstream):
		x.req.Info.Flags |= message.NoHealthyUpstream
		return message.LocalReply(x.req, 503, "no healthy upstream", "no_healthy_upstream")
	case errors.Is(err, message.RouteTimeout):
		return x.replyToTimeout("response_timeout")
	case errors.Is(err, errPerTryIdle):
		return x.replyToTimeout("upstream_per_try_idle_timeout")
	case errors.Is(err, message.PerTryTimeout):
		return x.replyToTimeout("upstream_per_try_timeout")
	}
	return nil
}

func (x *exchange) replyToTimeout(details string) *message.Response {
	x.req.Info.Flags |= message.UpstreamRequestTimeout
	if x.plan.quietTimeout {
		return message.LocalReply(x.req, 204, "", details)
	}
	return message.LocalReply(x.req, 504, "upstream request timeout", details)
}

func (x *exchange) replyToReset(reset *message.UpstreamError) *message.Response {
	body := "upstream connect error or disconnect/reset before headers. "
	if x.sent > 1 {
		body += "retried and the latest "
	}
	body += "reset reason: " + reset.Reason.String()
	details := reset.Reason.String()
	if reset.Transport != "" {
		body += ", transport failure reason: " + reset.Transport
		details += "|" + reset.Transport
	}
	status := 503
	if reset.Reason == message.ProtocolError {
		status = 502
	}
	x.req.Info.Flags |= reset.Reason.Flag()
	resp := message.LocalReply(x.req, status, body, "upstream_reset_before_response_started{"+oneWord(details)+"}")
	if reset.Reason == message.Overflow && x.router.envoyHeaders {
		resp.Header.Add("x-envoy-overloaded", "true")
	}
	return resp
}

func oneWord(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsSpace(r) {
			return '_'
		}
		return r
	}, text)
}

// invalidRewrite answers a request from which its route would make an invalid host, path or location.
func invalidRewrite(req *message.Request) *message.Response {
	return message.LocalReply(req, 400, "", "invalid_rewrite")
}

// survive is for what is sent off the chain's goroutine, where a panic would end the process.
func (r *router) survive(req *message.Request, send func() (*message.Response, error)) (resp *message.Response, err error) {
	defer r.panics.Recover(func(fault error) {
		req.Cancel(fault)
		resp, err = message.LocalReply(req, 500, "", "internal_error"), nil
	})
	return send()
}
