package jwtauthn

import (
	"fmt"
	"slices"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
)

type filter struct {
	name             string
	rules            []rule
	named            map[string]requirement
	requirementNames string
	// isClientCopy picks out what the client put in the headers that tokens fill.
	isClientCopy func(message.Field) bool
	// tokenParams are the query parameters that may hold a token.
	tokenParams []string

	routesOnClaims, bypassPreflight, terseFailures bool

	counters *counters
}

type rule struct {
	match       *route.Match
	requirement requirement
}

// RoundTrip passes req on if it meets the requirement that its route or the rules give it.
func (f *filter) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	if f.stripClientCopies(req) && f.routesOnClaims {
		// The route may have been chosen by a forged claim.
		req.Reroute()
	}
	if f.bypassPreflight && isPreflight(req) {
		f.counters.preflightBypassed.Inc()
	} else if refusal := f.authenticate(req); refusal != nil {
		f.counters.denied.Inc()
		return refusal, nil
	}
	f.counters.allowed.Inc()
	return next.RoundTrip(req)
}

// Skipped keeps forged claims off the routes that turn the filter off. It must not reroute:
// the new route might be one that the filter protects.
func (f *filter) Skipped(req *message.Request) { f.stripClientCopies(req) }

func (f *filter) stripClientCopies(req *message.Request) (stripped bool) {
	before := req.Header.Len()
	req.Header.DelFunc(f.isClientCopy)
	return req.Header.Len() < before
}

// sentByClient matches the fields of these names that no filter added.
func sentByClient(names ...string) func(message.Field) bool {
	names = slices.Compact(slices.Sorted(slices.Values(names)))
	return func(field message.Field) bool {
		return !field.Vouched && field.Secrecy != message.Credential && slices.Contains(names, field.Name)
	}
}

func isPreflight(req *message.Request) bool {
	return req.Method == "OPTIONS" && req.Header.Get("origin") != "" && req.Header.Get("access-control-request-method") != ""
}

// authenticate returns the reply that refuses req, or nil.
func (f *filter) authenticate(req *message.Request) *message.Response {
	onRoute := f.settingOf(req.Info.Route)
	required, refusal := f.requirementFor(req, onRoute)
	if refusal != nil {
		return refusal
	}
	var sent tokenCarrier
	if f.routesOnClaims {
		sent = tokenCarrier{req.Path, req.Header.Clone()}
	}
	result := required.check(req)
	if result.status != statusOK {
		return f.refuseToken(req, result.status)
	}
	if result.reroute {
		req.Reroute()
		if onNewRoute := f.settingOf(req.Info.Route); onNewRoute != onRoute {
			return f.guardNewRoute(req, onNewRoute, sent)
		}
	}
	return nil
}

// tokenCarrier is the parts of a request that hold tokens, before any was removed.
type tokenCarrier struct {
	path   string
	header message.Header
}

// guardNewRoute keeps a claim from leading past a stricter requirement. It checks a copy of
// the request, since more outputs could change the route yet again.
func (f *filter) guardNewRoute(req *message.Request, onRoute routeConfig, sent tokenCarrier) *message.Response {
	asSent := req.Fork()
	asSent.Path, asSent.Header = sent.path, sent.header
	required, refusal := f.requirementFor(asSent, onRoute)
	if refusal != nil {
		return refusal
	}
	asSent.Info = new(message.Info)
	if result := required.check(asSent); result.status != statusOK {
		return f.refuseToken(req, result.status)
	}
	return nil
}

// settingOf returns the zero value if the route leaves the choice to the rules.
func (f *filter) settingOf(r message.Route) routeConfig {
	if r == nil {
		return routeConfig{}
	}
	if disabled, _ := r.FilterDisabled(f.name); disabled {
		return routeConfig{decides: true, disabled: true}
	}
	if cfg, ok := r.FilterConfig(f.name).(*routeConfig); ok {
		return *cfg
	}
	return routeConfig{}
}

// requirementFor returns a refusal instead if the route names no known requirement.
func (f *filter) requirementFor(req *message.Request, onRoute routeConfig) (requirement, *message.Response) {
	switch {
	case !onRoute.decides:
		return f.matchRules(req), nil
	case onRoute.disabled:
		return nothingRequired{}, nil
	}
	if required, ok := f.named[onRoute.requirementName]; ok {
		return required, nil
	}
	return nil, f.refuseRoute(req, fmt.Sprintf(
		"Wrong requirement_name: %s. It should be one of [%s]", onRoute.requirementName, f.requirementNames))
}

func (f *filter) matchRules(req *message.Request) requirement {
	for _, r := range f.rules {
		if r.match.Matches(req) {
			return r.requirement
		}
	}
	if req.Path == "" {
		for _, r := range f.rules {
			if r.matchesWithAnyPath(req) {
				return r.requirement
			}
		}
	}
	return nothingRequired{}
}

// matchesWithAnyPath is for a CONNECT, which has no path and so would slip past a rule that
// is meant for every request. Samples stand for all paths, since a regex cannot be asked.
func (r rule) matchesWithAnyPath(req *message.Request) bool {
	defer func() { req.Path = "" }()
	for _, req.Path = range [...]string{"/", "/Any-1/other_path/~at.all"} {
		if !r.match.Matches(req) {
			return false
		}
	}
	return true
}
