// Package customresponse replaces the responses that a matcher picks, with a local one or
// with that of another route.
package customresponse

import (
	"slices"

	filterv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/custom_response/v3"
	localv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/http/custom_response/local_response_policy/v3"
	redirectv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/http/custom_response/redirect_policy/v3"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/headeredit"
	"github.com/sendling/sendling/internal/matcher/unified"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Extension registers envoy.filters.http.custom_response.
func Extension() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&filterv3.CustomResponse{}, "custom_response_matcher"),
			support.Honour(&localv3.LocalResponsePolicy{},
				"body", "body_format", "status_code", "response_headers_to_add", "preserve_response_code_details", "response_code_details"),
			support.Honour(&redirectv3.RedirectPolicy{}, "uri", "redirect_action", "status_code", "response_headers_to_add", "request_headers_to_add").
				Refused("use request_headers_to_add", "modify_request_headers_action"),
		},
		// In Envoy a local reply passes even the filters listed after its maker, a replacement
		// passes no other filter, and a redirected request passes them all again.
		Outermost:  true,
		HTTPFilter: extension.NewFactory(newFilter),
		RouteConfig: extension.NewFactory(func(ctx extension.Context, cfg *filterv3.CustomResponse) message.FilterConfig {
			return compilePolicies(ctx, cfg)
		}),
	}
}

// replacedKey is the filter state that keeps a replacement from being replaced in turn.
const replacedKey = "envoy.filters.http.custom_response"

func markReplaced(state message.State) message.State {
	return state.With(message.StateEntry{Key: replacedKey, ReadOnly: true})
}

var advice = headeredit.Advice{Reserved: "use the policy's status_code, uri or redirect_action", Framing: "remove it"}

// policy has one of its fields set.
type policy struct {
	local    *localPolicy
	redirect *redirectPolicy
}

// policies are the filter's own, or those of one level of the routes.
type policies struct {
	// matcher may be nil.
	matcher   *unified.Matcher[policy]
	redirects bool
}

func (*policies) IsFilterConfig() {}

func compilePolicies(ctx extension.Context, cfg *filterv3.CustomResponse) *policies {
	p := new(policies)
	p.matcher = unified.Compile(ctx.Scope.Field("custom_response_matcher"), cfg.GetCustomResponseMatcher(), unified.Place[policy]{
		Inputs: unified.RequestInputs | unified.Response, Stats: ctx.RootStats, Node: ctx.Node,
		Action: func(s compile.Scope, packed *anypb.Any) policy {
			switch action, _ := packed.UnmarshalNew(); action := action.(type) {
			case *localv3.LocalResponsePolicy:
				return policy{local: compileLocal(s, action)}
			case *redirectv3.RedirectPolicy:
				p.redirects = true
				return policy{redirect: compileRedirect(s, action)}
			}
			s.Failf("use LocalResponsePolicy or RedirectPolicy", "type %q is not a custom response policy", compile.TypeName(packed))
			return policy{}
		},
	})
	return p
}

func (p *policies) match(d unified.Data) (policy, bool) {
	if p.matcher == nil {
		return policy{}, false
	}
	return p.matcher.Match(d)
}

type filter struct {
	name                string
	own                 *policies
	noRoute, invalidURI *stats.Counter
}

func newFilter(ctx extension.Context, cfg *filterv3.CustomResponse) message.Filter {
	return &filter{
		name:       ctx.FilterName,
		own:        compilePolicies(ctx, cfg),
		noRoute:    ctx.Stats.Counter("custom_response_redirect_no_route"),
		invalidURI: ctx.Stats.Counter("custom_response_invalid_uri"),
	}
}

// RoundTrip applies the first policy that matches the response.
func (f *filter) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	if _, replaced := req.Info.State.Lookup(replacedKey); replaced {
		return next.RoundTrip(req)
	}
	sent, state := req, req.Info.State
	if f.mayRedirect(req.Info.Route) {
		// The request must outlive a route's timeout, and stay free of that route's edits.
		sent = req.Fork()
	}
	resp, err := next.RoundTrip(sent)
	var chosen policy
	if err == nil {
		chosen = f.choose(req, resp)
	}
	if chosen.redirect != nil {
		if again := f.redirected(req, chosen.redirect); again != nil {
			status := resp.Status
			resp.Close()
			return chosen.redirect.fetch(again, state, status, next)
		}
	}
	if sent != req {
		// Logs describe the request as it was sent.
		req.Method, req.Scheme, req.Authority, req.Path, req.Header = sent.Method, sent.Scheme, sent.Authority, sent.Path, sent.Header.Clone()
	}
	if chosen.local != nil {
		return chosen.local.replace(req, resp), nil
	}
	return resp, err
}

func (f *filter) mayRedirect(r message.Route) bool {
	return f.own.redirects || slices.ContainsFunc(route.FilterConfigs(r, f.name), func(config message.FilterConfig) bool {
		p, ok := config.(*policies)
		return ok && p.redirects
	})
}

// choose tries the route's levels, the most specific first, and then the filter's own policies.
func (f *filter) choose(req *message.Request, resp *message.Response) policy {
	if _, replaced := req.Info.State.Lookup(replacedKey); replaced {
		return policy{}
	}
	d := unified.Data{Request: req, Response: resp}
	for _, config := range slices.Backward(route.FilterConfigs(req.Info.Route, f.name)) {
		if p, ok := config.(*policies); ok {
			if chosen, found := p.match(d); found {
				return chosen
			}
		}
	}
	chosen, _ := f.own.match(d)
	return chosen
}
