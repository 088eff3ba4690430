package route

import (
	"math"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
)

// The filter state that outlasts an internal redirect: how many there were, and a key for
// each step between two routes that previous_routes has seen.
const (
	redirectCountKey = "num_internal_redirects"
	redirectStepKey  = "envoy.internal_redirect.previous_routes_predicate_state."
)

// Passthrough is why a redirect goes to the client after all, as Envoy's counters name it.
type Passthrough string

// The reasons not to follow a redirect.
const (
	BadLocation      Passthrough = "bad_location"
	UnsafeScheme     Passthrough = "unsafe_scheme"
	TooManyRedirects Passthrough = "too_many_redirects"
	NoTargetRoute    Passthrough = "no_route"
	PredicateRefused Passthrough = "predicate"
)

// Redirection is the error with which the router asks the connection manager to start a
// request again, so that every filter judges it for its new route.
type Redirection struct {
	next *message.Request
	// route is the name of the one that next matched.
	route string
	// judged is true if predicates accepted that route, so that no other will do.
	judged bool
	// carried is the filter state to keep.
	carried message.State
}

func (*Redirection) Error() string { return "the request is redirected internally" }

// Plan works out where resp sends req, and changes neither. Sent is the request as the
// upstream got it, and body gives req's own again. The reason counts only without a Redirection.
func (p *RedirectPolicy) Plan(req, sent *message.Request, resp *message.Response, body message.Body) (*Redirection, Passthrough) {
	next := &message.Request{Method: req.Method, Header: req.Header.Clone(), ContentLength: req.ContentLength, Body: body, Info: req.Info}
	if !Aim(next, resp.Header.Get("location")) || p.echoesCredential(sent, resp) {
		return nil, BadLocation
	}
	if !p.crossScheme && next.Scheme != Scheme(req) {
		return nil, UnsafeScheme
	}
	counted, _ := req.Info.State.Lookup(redirectCountKey)
	count, _ := strconv.ParseUint(counted, 10, 32)
	if count >= p.limit {
		return nil, TooManyRedirects
	}
	p.fillHeaders(next, req, resp)
	var target message.Route
	if req.Info.Routes != nil {
		target = req.Info.Routes.Match(next)
	}
	if target == nil {
		return nil, NoTargetRoute
	}
	r := &Redirection{next: next, route: target.Name(), judged: len(p.predicates) > 0}
	r.carried = slices.DeleteFunc(slices.Clone(req.Info.State), func(e message.StateEntry) bool { return !strings.HasPrefix(e.Key, redirectStepKey) })
	r.carry(redirectCountKey, strconv.FormatUint(count+1, 10))
	for _, accepts := range p.predicates {
		if !accepts(req, r) {
			return nil, PredicateRefused
		}
	}
	return r, ""
}

func (r *Redirection) carry(key, value string) {
	r.carried = append(r.carried, message.StateEntry{Key: key, Value: value, ReadOnly: true})
}

// WithoutRedirects returns the filter state of a request that no internal redirect may start again.
func WithoutRedirects(state message.State) message.State {
	return state.With(message.StateEntry{Key: redirectCountKey, Value: strconv.FormatUint(math.MaxUint32, 10), ReadOnly: true})
}

// Aim points req at a URL, whose path it leaves as it is written. It returns false unless
// that is an absolute HTTP URL, and req must then not be sent.
func Aim(req *message.Request, location string) bool {
	location, _, _ = strings.Cut(location, "#")
	scheme, rest, _ := strings.Cut(location, "://")
	end := strings.IndexAny(rest+"/", "/?")
	req.Scheme, req.Authority, req.Path = matcher.LowerASCII(scheme), rest[:end], "/"+strings.TrimPrefix(rest[end:], "/")
	return (req.Scheme == "http" || req.Scheme == "https") &&
		req.Authority != "" && httpguts.ValidHostHeader(req.Authority) && isPathText(req.Path)
}

func (p *RedirectPolicy) fillHeaders(next, req *message.Request, resp *message.Response) {
	next.Header.DropCredentials()
	for _, name := range p.copied {
		next.Header.Del(name)
		for value := range resp.Header.Values(name) {
			next.Header.Add(name, value)
		}
	}
	next.Header.Set("x-envoy-original-url", Scheme(req)+"://"+req.Authority+req.Path)
	if resp.Status == 303 && req.Method != "GET" && req.Method != "HEAD" {
		next.Method, next.Body, next.ContentLength = "GET", nil, message.UnknownLength
		next.Header.Del("content-length")
	}
}

// echoesCredential reports whether following resp would take along a secret that was sent,
// as when an upstream keeps the query in its location.
func (p *RedirectPolicy) echoesCredential(sent *message.Request, resp *message.Response) bool {
	secrets := secretsOf(sent)
	return slices.ContainsFunc(resp.Header.Fields(), func(f message.Field) bool {
		if f.Name != "location" && !slices.Contains(p.copied, f.Name) {
			return false
		}
		return slices.ContainsFunc(secrets, func(secret string) bool {
			return secret != "" && (strings.Contains(f.Value, secret) || strings.Contains(unescaped(f.Value), unescaped(secret)))
		})
	})
}

// secretsOf returns what the proxy added to req, without any scheme such as "Bearer".
func secretsOf(req *message.Request) (secrets []string) {
	for _, f := range req.Header.Fields() {
		if f.Secrecy == message.Credential {
			secrets = append(secrets, f.Value[strings.LastIndexByte(f.Value, ' ')+1:])
		}
	}
	_, own := req.SplitPath()
	_, query, _ := strings.Cut(req.SentPath(), "?")
	for pair := range strings.SplitSeq(query, "&") {
		if _, value, _ := strings.Cut(pair, "="); !slices.Contains(strings.Split(own, "&"), pair) {
			secrets = append(secrets, value)
		}
	}
	return secrets
}

func unescaped(text string) string {
	if plain, err := url.PathUnescape(text); err == nil {
		return plain
	}
	return text
}

// Follow makes req the new request, and forgets what filters learnt about the old one.
func (r *Redirection) Follow(req *message.Request) {
	req.Method, req.Scheme, req.Authority, req.Path = r.next.Method, r.next.Scheme, r.next.Authority, r.next.Path
	req.Header, req.ContentLength, req.Body, req.AddSecrets = r.next.Header, r.next.ContentLength, r.next.Body, nil
	req.SetDeadline(message.RouteTimeout, time.Time{})
	req.SetDeadline(message.MaxDurationTimeout, time.Time{})
	info := req.Info
	info.Route, info.Upstream, info.Flags, info.Details = nil, message.UpstreamInfo{}, 0, ""
	info.Metadata, info.Preferred, info.State = nil, nil, info.Conn.State
	for _, entry := range r.carried {
		info.State = info.State.With(entry)
	}
}

// Admits reports whether the request may take a route, which normalising it can have changed.
func (r *Redirection) Admits(route message.Route) bool {
	return !r.judged || route == nil || route.Name() == r.route
}
