package router

import (
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
)

const (
	redirectFollowed extension.RouterEvent = "upstream_internal_redirect_succeeded_total"
	redirectPassedOn extension.RouterEvent = "upstream_internal_redirect_failed_total"
)

// redirect returns nil unless resp, which may be nil, is to be followed rather than passed on.
func (a *attempts) redirect(resp *message.Response) *route.Redirection {
	if resp == nil || resp.Local || !a.plan.redirects.Covers(resp.Status) {
		return nil
	}
	if body, ok := a.wholeBody(); ok && resp.Header.Has("location") {
		redirection, why := a.plan.redirects.Plan(a.req, a.answered, resp, body)
		if redirection != nil {
			a.cluster.Count(redirectFollowed)
			return redirection
		}
		a.router.passthroughs[why].Inc()
	}
	a.cluster.Count(redirectPassedOn)
	return nil
}

// wholeBody waits for the rest of the request, unless the client may itself be waiting for an answer.
func (a *attempts) wholeBody() (message.Body, bool) {
	switch {
	case a.recording == nil:
		return nil, true
	case a.req.ContentLength > int64(a.forwarding.BufferLimit(a.req)),
		!a.req.Info.RequestEnded.Load() && (a.req.IsGRPC() || a.req.Header.Has("expect")):
		return nil, false
	}
	return a.recording.Whole()
}
