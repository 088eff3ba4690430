package route

import (
	"hash/maphash"
	"strings"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/lookup"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/uritemplate"
)

// Match is a compiled RouteMatch.
type Match struct {
	// path is nil for connect_matcher.
	path matcher.String
	// template is nil unless the path is matched by one.
	template *uritemplate.Template
	// pathEnds holds the bytes at which the part of the path that is matched ends.
	pathEnds   string
	conditions []condition
}

type condition func(req *message.Request) bool

// matchOptions are what a route table decides for all of its matches.
type matchOptions struct {
	ignorePathParameters bool
	dice                 dice
}

// CompileMatch compiles a RouteMatch that stands outside a route table.
func CompileMatch(s compile.Scope, cfg *routev3.RouteMatch) *Match {
	return compileMatch(s, cfg, matchOptions{dice: newDice()})
}

// Matches reports whether req meets every condition. A request without a path, as a
// CONNECT is, can only meet connect_matcher.
func (m *Match) Matches(req *message.Request) bool {
	if m.path == nil {
		if req.Method != "CONNECT" {
			return false
		}
	} else if req.Path == "" || !m.path(m.matchedPart(req.Path)) {
		return false
	}
	for _, holds := range m.conditions {
		if !holds(req) {
			return false
		}
	}
	return true
}

func (m *Match) matchedPart(path string) string {
	for i := range len(m.pathEnds) {
		if end := strings.IndexByte(path, m.pathEnds[i]); end >= 0 {
			path = path[:end]
		}
	}
	return path
}

func compileMatch(s compile.Scope, cfg *routev3.RouteMatch, opts matchOptions) *Match {
	m := &Match{path: compilePath(s, cfg), pathEnds: "?"}
	if policy := cfg.GetPathMatchPolicy(); policy != nil {
		m.template = uritemplate.Compile(s.Field("path_match_policy"), policy)
		m.path = m.template.Matches
	}
	if opts.ignorePathParameters {
		m.pathEnds = "?;"
	}
	add := func(c condition) { m.conditions = append(m.conditions, c) }
	if fraction := cfg.GetRuntimeFraction(); fraction != nil {
		add(fractionCondition(runtimekeys.Fraction(s, fraction), opts.dice))
	}
	if cfg.GetGrpc() != nil {
		add((*message.Request).IsGRPC)
	}
	if headers := matcher.CompileHeaders(s.Field("headers"), cfg.GetHeaders()); len(headers) > 0 {
		add(func(req *message.Request) bool { return headers.MatchAll(req) })
	}
	for i, parameter := range cfg.GetQueryParameters() {
		add(queryCondition(s.Field("query_parameters").Index(i), parameter))
	}
	for i, cookie := range cfg.GetCookies() {
		add(cookieCondition(s.Field("cookies").Index(i), cookie))
	}
	if presented := cfg.GetTlsContext().GetPresented(); presented != nil {
		add(func(req *message.Request) bool { return hasClientCertificate(req) == presented.GetValue() })
	}
	for i, metadata := range cfg.GetDynamicMetadata() {
		matches := matcher.CompileMetadata(s.Field("dynamic_metadata").Index(i), metadata)
		add(func(req *message.Request) bool { return matches(req.Info.Metadata) })
	}
	for i, state := range cfg.GetFilterState() {
		matches := matcher.CompileState(s.Field("filter_state").Index(i), state)
		add(func(req *message.Request) bool { return matches(req.Info.State) })
	}
	return m
}

func compilePath(s compile.Scope, cfg *routev3.RouteMatch) matcher.String {
	hasPrefix := strings.HasPrefix
	if !compile.Bool(cfg.GetCaseSensitive(), true) {
		hasPrefix = hasPrefixFold
	}
	switch p := cfg.GetPathSpecifier().(type) {
	case *routev3.RouteMatch_Prefix:
		return func(path string) bool { return hasPrefix(path, p.Prefix) }
	case *routev3.RouteMatch_Path:
		return func(path string) bool { return len(path) == len(p.Path) && hasPrefix(path, p.Path) }
	case *routev3.RouteMatch_PathSeparatedPrefix:
		prefix := p.PathSeparatedPrefix
		return func(path string) bool {
			return hasPrefix(path, prefix) && (len(path) == len(prefix) || path[len(prefix)] == '/')
		}
	case *routev3.RouteMatch_SafeRegex:
		return matcher.CompileRegex(s.Field("safe_regex"), p.SafeRegex)
	case *routev3.RouteMatch_ConnectMatcher_:
		return nil
	}
	// The caller compiles a template, and the walk has refused a missing specifier.
	return func(string) bool { return false }
}

func hasPrefixFold(text, prefix string) bool {
	if len(text) < len(prefix) {
		return false
	}
	for i := range len(prefix) {
		if lowerByte(text[i]) != lowerByte(prefix[i]) {
			return false
		}
	}
	return true
}

func queryCondition(s compile.Scope, cfg *routev3.QueryParameterMatcher) condition {
	matches := matcher.CompileQuery(s, cfg, lookup.Query)
	return func(req *message.Request) bool { return matches(req.Path) }
}

func cookieCondition(s compile.Scope, cfg *routev3.CookieMatcher) condition {
	name, invert := cfg.GetName(), cfg.GetInvertMatch()
	matches := matcher.CompileString(s.Field("string_match"), cfg.GetStringMatch())
	return func(req *message.Request) bool {
		value, found := lookup.Cookie(&req.Header, name)
		return (found && matches(value)) != invert
	}
}

func hasClientCertificate(req *message.Request) bool {
	conn := req.Info.Conn
	return conn != nil && conn.TLS != nil && len(conn.TLS.PeerCertificates) > 0
}

func fractionCondition(fraction runtimekeys.FractionValue, dice dice) condition {
	return func(req *message.Request) bool { return fraction.Load().Includes(dice.roll(req)) }
}

// dice gives each request one random number. As in Envoy, the fractions of successive
// routes are therefore cumulative, and matching a request again makes the same choices.
type dice struct{ seed maphash.Seed }

func newDice() dice { return dice{maphash.MakeSeed()} }

func (d dice) roll(req *message.Request) uint64 {
	type identity struct {
		info  *message.Info
		start int64
	}
	return maphash.Comparable(d.seed, identity{req.Info, req.Info.Start.UnixNano()})
}
