package route

import (
	"fmt"
	"slices"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	allowlistedv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/internal_redirect/allow_listed_routes/v3"
	redirectstatev3 "github.com/envoyproxy/go-control-plane/envoy/extensions/internal_redirect/filter_state/v3"
	previousroutesv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/internal_redirect/previous_routes/v3"
	safeschemev3 "github.com/envoyproxy/go-control-plane/envoy/extensions/internal_redirect/safe_cross_scheme/v3"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
)

func redirectTables() []support.Table {
	return []support.Table{
		support.Honour(&routev3.InternalRedirectPolicy{},
			"max_internal_redirects", "redirect_response_codes", "predicates", "allow_cross_scheme_redirect", "response_headers_to_copy"),
		support.Honour(&allowlistedv3.AllowListedRoutesConfig{}, "allowed_route_names"),
		support.Honour(&previousroutesv3.PreviousRoutesConfig{}),
		support.Honour(&safeschemev3.SafeCrossSchemeConfig{}),
		support.Honour(&redirectstatev3.FilterStateConfig{}, "redirect_enabled_key", "redirect_if_absent"),
	}
}

// RedirectPolicy says which of an upstream's redirects the proxy follows itself.
type RedirectPolicy struct {
	limit       uint64
	statuses    []uint32
	crossScheme bool
	predicates  []redirectPredicate
	copied      []string
}

// redirectPredicate judges the step from req to r, and may leave a record in r.
type redirectPredicate func(req *message.Request, r *Redirection) bool

// Covers reports whether a response with this status is one to follow. p may be nil.
func (p *RedirectPolicy) Covers(status int) bool {
	return p != nil && slices.Contains(p.statuses, uint32(status))
}

// compileRedirectPolicy returns nil if redirects go to the client. s is the action's position.
func compileRedirectPolicy(s compile.Scope, action *routev3.RouteAction) *RedirectPolicy {
	cfg := action.GetInternalRedirectPolicy()
	if cfg == nil && action.GetInternalRedirectAction() == routev3.RouteAction_HANDLE_INTERNAL_REDIRECT {
		cfg = &routev3.InternalRedirectPolicy{MaxInternalRedirects: action.GetMaxInternalRedirects()}
	}
	if cfg == nil {
		return nil
	}
	s = s.Field("internal_redirect_policy")
	p := &RedirectPolicy{limit: uint64(compile.Uint32(cfg.GetMaxInternalRedirects(), 1)), crossScheme: cfg.GetAllowCrossSchemeRedirect()}
	if len(cfg.GetRedirectResponseCodes()) == 0 {
		p.statuses = []uint32{302}
	}
	for i, status := range cfg.GetRedirectResponseCodes() {
		if slices.Contains([]uint32{301, 302, 303, 307, 308}, status) {
			p.statuses = append(p.statuses, status)
		} else {
			s.Field("redirect_response_codes").Index(i).Warn(fmt.Sprintf(
				"%d is never followed, here or in Envoy; only 301, 302, 303, 307 and 308 are", status))
		}
	}
	for i, predicate := range cfg.GetPredicates() {
		p.predicates = append(p.predicates, compileRedirectPredicate(s.Field("predicates").Index(i).Field("typed_config"), predicate.GetTypedConfig()))
	}
	for i, name := range cfg.GetResponseHeadersToCopy() {
		at := s.Field("response_headers_to_copy").Index(i)
		if name = compile.HeaderName(at, name); name == "host" {
			at.Fail("the host comes from the redirect's location", "remove this name")
		}
		p.copied = append(p.copied, name)
	}
	return p
}

func compileRedirectPredicate(s compile.Scope, packed *anypb.Any) redirectPredicate {
	var listed allowlistedv3.AllowListedRoutesConfig
	var state redirectstatev3.FilterStateConfig
	switch {
	case packed.MessageIs(&listed):
		compile.Unpack(s, packed, &listed)
		return func(_ *message.Request, r *Redirection) bool {
			return slices.Contains(listed.GetAllowedRouteNames(), r.route)
		}
	case packed.MessageIs(&state):
		compile.Unpack(s, packed, &state)
		return func(req *message.Request, _ *Redirection) bool {
			value, found := req.Info.State.Lookup(state.GetRedirectEnabledKey())
			return value == "true" || !found && state.GetRedirectIfAbsent()
		}
	case packed.MessageIs(&safeschemev3.SafeCrossSchemeConfig{}):
		return func(req *message.Request, r *Redirection) bool {
			return Scheme(req) == "https" || r.next.Scheme != "https"
		}
	}
	compile.Unpack(s, packed, &previousroutesv3.PreviousRoutesConfig{})
	return func(req *message.Request, r *Redirection) bool {
		key := fmt.Sprintf("%s%q.%q", redirectStepKey, req.Info.Route.Name(), r.route)
		_, repeated := req.Info.State.Lookup(key)
		r.carry(key, "true")
		return !repeated
	}
}
