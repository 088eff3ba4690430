package customresponse

import (
	"cmp"
	"slices"
	"strings"

	redirectv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/http/custom_response/redirect_policy/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/headeredit"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
	"github.com/sendling/sendling/internal/telemetry/format"
)

type redirectPolicy struct {
	location func(*message.Request) (url string, ok bool)
	// status is zero to keep the first response's.
	status                          int
	requestHeaders, responseHeaders headeredit.Edits
}

func compileRedirect(s compile.Scope, cfg *redirectv3.RedirectPolicy) *redirectPolicy {
	p := &redirectPolicy{status: int(cfg.GetStatusCode().GetValue())}
	p.requestHeaders.Add(s.Field("request_headers_to_add"), cfg.GetRequestHeadersToAdd(), advice)
	p.responseHeaders.Add(s.Field("response_headers_to_add"), cfg.GetResponseHeadersToAdd(), advice)
	action, at := cfg.GetRedirectAction(), s.Field("redirect_action")
	switch {
	case action == nil:
		if !route.Aim(new(message.Request), cfg.GetUri()) {
			s.Field("uri").Fail("this is not an absolute http or https URL", "write it as in https://errors.example.com/503.html")
		}
		p.location = func(*message.Request) (string, bool) { return cfg.GetUri(), true }
	case action.GetPathRewriteSpecifier() != nil && action.GetPathRedirect() == "":
		at.Fail("a custom response can only replace the whole path", "use path_redirect")
	case strings.Contains(action.GetPathRedirect(), "#"):
		at.Field("path_redirect").Fail("a request has no fragment", `remove "#" and what follows it`)
	default:
		if action.GetResponseCode() != 0 {
			at.Field("response_code").Warn("as in Envoy, the status is the policy's status_code, or else the first response's")
		}
		p.location = route.CompileLocation(at, action)
	}
	return p
}

// redirection is a request for a custom response, which has not begun.
type redirection struct {
	*message.Request
	route message.Route
}

// redirected returns nil if the first response has to stand.
func (f *filter) redirected(req *message.Request, p *redirectPolicy) *redirection {
	if req.IsTunnel() || req.Err() != nil {
		return nil
	}
	again := req.Fork()
	if url, built := p.location(req); !built || !route.Aim(again, url) {
		f.invalidURI.Inc()
		return nil
	}
	if again.Method != "HEAD" {
		again.Method = "GET"
	}
	again.Body, again.ContentLength, again.AddSecrets = nil, message.UnknownLength, nil
	again.Header.DelFunc(func(f message.Field) bool {
		return f.Name == "content-length" || f.Name == "transfer-encoding" || f.Name == "expect"
	})
	again.Header.DropCredentials()
	// No header is made from a secret of the first destination.
	req.Info.State = slices.DeleteFunc(slices.Clone(req.Info.State), func(entry message.StateEntry) bool { return entry.Secret })
	p.requestHeaders.Apply(&again.Header, format.Input{Request: again, Info: req.Info})
	matched := req.Info.Routes.Match(again)
	if matched == nil {
		f.noRoute.Inc()
		return nil
	}
	return &redirection{again, matched}
}

// fetch takes the request through every filter again. Nothing that they concluded on the
// first route counts on the new one, so it starts from the filter state that the first began with.
func (p *redirectPolicy) fetch(again *redirection, state message.State, firstStatus int, next message.Handler) (*message.Response, error) {
	info := again.Info
	// An internal redirect would start over without this policy, and so lose the status. None is left to follow.
	info.Route, info.State = again.route, route.WithoutRedirects(markReplaced(state))
	info.Metadata, info.Preferred, info.Upstream = nil, nil, message.UpstreamInfo{}
	resp, err := next.RoundTrip(again.Request)
	if err != nil {
		return nil, err
	}
	if resp.Status == 304 {
		resp.ContentLength = 0 // Under another status, it would promise a body.
	}
	p.responseHeaders.Apply(&resp.Header, format.Input{Request: again.Request, Response: resp, Info: info})
	if resp.Status = cmp.Or(p.status, firstStatus); resp.Origin.Status != 0 {
		resp.Origin.Status = resp.Status
	}
	return resp, nil
}
