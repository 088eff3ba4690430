package manager

import (
	"errors"
	"strings"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/panics"
)

// replyToFailure returns the local reply to a request that ended without a response, or
// nil if its stream can only be reset.
func (c *connection) replyToFailure(req *message.Request, err error) *message.Response {
	status, body := 408, ""
	if req.Info.RequestEnded.Load() {
		status = 504
	}
	bad, isBad := errors.AsType[*codec.BadRequest](err)
	switch {
	case isBad:
		status, body = bad.Status, bad.Body
	case panics.Is(err):
		status = 500
	case errors.Is(err, message.RequestTimeout):
		status, body = 408, "request timeout"
	case errors.Is(err, message.IdleTimeout):
		body = "stream timeout"
	case errors.Is(err, message.MaxDurationTimeout):
		const deadlineExceeded = 4
		c.recordFailure(req.Info, err)
		return message.LocalReplyWithGRPCStatus(req, status, deadlineExceeded, "downstream duration timeout", req.Info.Details)
	default:
		return nil
	}
	c.recordFailure(req.Info, err)
	return message.LocalReply(req, status, body, req.Info.Details)
}

// recordFailure sets the flags and details for an exchange that err cut short, and counts it.
func (c *connection) recordFailure(info *message.Info, err error) {
	if panics.Is(err) {
		c.options.Panics.Report(err)
		info.Details = "internal_error"
		return
	}
	if bad, ok := errors.AsType[*codec.BadRequest](err); ok {
		// HTTP/2 reports a request twice when it resets the stream instead of replying.
		if info.Details != bad.Details && bad.Status != 408 {
			info.Flags |= message.DownstreamProtocolError
			c.stats.protocolErrors.Inc()
		}
		info.Details = bad.Details
		return
	}
	if upstream, ok := errors.AsType[*message.UpstreamError](err); ok {
		info.Flags |= upstream.Reason.Flag()
		info.Details = "upstream_reset_after_response_started{" + strings.ReplaceAll(upstream.Reason.String(), " ", "_") + "}"
		c.stats.resetsSent.Inc()
		return
	}
	switch {
	case errors.Is(err, message.RequestTimeout):
		info.Details = "request_overall_timeout"
		c.stats.requestTimeouts.Inc()
	case errors.Is(err, message.IdleTimeout):
		info.Flags |= message.StreamIdleTimeout
		info.Details = "stream_idle_timeout"
		c.stats.idleTimeouts.Inc()
	case errors.Is(err, message.MaxDurationTimeout):
		info.Details = "max_duration_timeout"
		c.stats.maxDurationsReached.Inc()
	case errors.Is(err, message.RouteTimeout), errors.Is(err, message.PerTryTimeout):
		info.Flags |= message.UpstreamRequestTimeout
		info.Details = "response_timeout"
		c.stats.resetsSent.Inc()
	case errors.Is(err, message.ErrClientReset):
		info.Flags |= message.DownstreamRemoteReset
		if info.Details = "http2.remote_reset"; info.Protocol == message.HTTP3 {
			info.Details = "http3.remote_reset"
		}
		c.stats.resetsReceived.Inc()
	default:
		info.Flags |= message.DownstreamConnectionTermination
		info.Details = "downstream_remote_disconnect"
		c.stats.resetsReceived.Inc()
	}
}
