package route_test

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	templatev3 "github.com/envoyproxy/go-control-plane/envoy/extensions/path/match/uri_template/v3"
	matcherv3 "github.com/envoyproxy/go-control-plane/envoy/type/matcher/v3"
	"google.golang.org/protobuf/types/known/wrapperspb"
	"pgregory.net/rapid"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/proptest"
	"github.com/sendling/sendling/internal/route"
)

// tableOf names each route by its place, counting from first.
func tableOf(t rapid.TB, matches []*routev3.RouteMatch, first int, ignoreParameters bool) *route.Table {
	host := &routev3.VirtualHost{Name: "any", Domains: []string{"*"}}
	for i, match := range matches {
		action := &routev3.RouteAction{ClusterSpecifier: &routev3.RouteAction_Cluster{Cluster: "c"}}
		host.Routes = append(host.Routes, &routev3.Route{Name: strconv.Itoa(first + i), Match: match, Action: &routev3.Route_Route{Route: action}})
	}
	cfg := &routev3.RouteConfiguration{VirtualHosts: []*routev3.VirtualHost{host}, IgnorePathParametersInPathMatching: ignoreParameters}
	resource := compile.NewResource(compile.Env{}, "")
	table := route.Compile(newContext(resource), cfg, route.Options{})
	if problems := resource.Problems(); len(problems) > 0 {
		t.Fatal(problems)
	}
	return table
}

func nameOfMatch(table *route.Table, req *message.Request) string {
	if entry, ok := table.Match(req).(*route.Entry); ok {
		return entry.Name()
	}
	return "none"
}

func byPrefix(prefix string) *routev3.RouteMatch {
	return &routev3.RouteMatch{PathSpecifier: &routev3.RouteMatch_Prefix{Prefix: prefix}}
}

func byPath(path string) *routev3.RouteMatch {
	return &routev3.RouteMatch{PathSpecifier: &routev3.RouteMatch_Path{Path: path}}
}

func bySegments(prefix string) *routev3.RouteMatch {
	return &routev3.RouteMatch{PathSpecifier: &routev3.RouteMatch_PathSeparatedPrefix{PathSeparatedPrefix: prefix}}
}

func byRegex(regex string) *routev3.RouteMatch {
	return &routev3.RouteMatch{PathSpecifier: &routev3.RouteMatch_SafeRegex{SafeRegex: &matcherv3.RegexMatcher{Regex: regex}}}
}

func byTemplate(template string) *routev3.RouteMatch {
	policy := &corev3.TypedExtensionConfig{TypedConfig: compile.Pack(&templatev3.UriTemplateMatchConfig{PathTemplate: template})}
	return &routev3.RouteMatch{PathSpecifier: &routev3.RouteMatch_PathMatchPolicy{PathMatchPolicy: policy}}
}

func headerIs(name, value string) *routev3.HeaderMatcher {
	exact := &matcherv3.StringMatcher{MatchPattern: &matcherv3.StringMatcher_Exact{Exact: value}}
	return &routev3.HeaderMatcher{Name: name, HeaderMatchSpecifier: &routev3.HeaderMatcher_StringMatch{StringMatch: exact}}
}

// joined draws up to most pieces. There are few to choose from, so that routes and requests often meet.
func joined(t *rapid.T, most int, pieces ...string) string {
	return strings.Join(rapid.SliceOfN(rapid.SampledFrom(pieces), 0, most).Draw(t, "pieces"), "")
}

func drawPath(t *rapid.T) string {
	// The last three are the Kelvin sign, a letter of two bytes, and no UTF-8 at all.
	return "/" + joined(t, 4, "a", "a", "/", "k", "A", "K", "?", ";", "#", "\u212a", "é", "\xff")
}

func drawHeader(t *rapid.T) *routev3.HeaderMatcher {
	value := rapid.SampledFrom([]string{"a", "b", "A", "a,b", "GET", ""}).Draw(t, "value")
	header := headerIs(rapid.SampledFrom([]string{"x", "X", "y", ":method"}).Draw(t, "header"), value)
	switch rapid.IntRange(0, 7).Draw(t, "variant") {
	case 1:
		header.InvertMatch = true
	case 2:
		header.TreatMissingHeaderAsEmpty = true
	case 3:
		header.GetStringMatch().IgnoreCase = true
	case 4:
		header.HeaderMatchSpecifier = &routev3.HeaderMatcher_ExactMatch{ExactMatch: value}
	case 5:
		header.HeaderMatchSpecifier = &routev3.HeaderMatcher_PresentMatch{PresentMatch: value != ""}
	}
	return header
}

func drawMatch(t *rapid.T) (match *routev3.RouteMatch) {
	switch rapid.IntRange(0, 6).Draw(t, "kind") {
	case 0:
		match = byPrefix(drawPath(t))
	case 1:
		match = byPath(drawPath(t))
	case 2:
		match = bySegments(drawPath(t))
	case 3:
		match = byRegex(joined(t, 2, "^", "(?i)") + "/" + joined(t, 4, "a", "k", "/", "A", "a*", "a?", "(a)", "(a/|k)", "|/k", ".*", "[ak]", "é", "(?i:a)", `\x{fffd}`))
	case 4:
		match = byTemplate(joined(t, 2, "/a", "/A", "/k", "/*") + rapid.SampledFrom([]string{"/a", "/{x}", "/{x=a/*}", "/**", "/"}).Draw(t, "end"))
	case 5:
		match = byPrefix(joined(t, 1, "/"))
	case 6:
		match = &routev3.RouteMatch{PathSpecifier: &routev3.RouteMatch_ConnectMatcher_{}}
	}
	match.CaseSensitive = wrapperspb.Bool(rapid.Bool().Draw(t, "sensitive"))
	match.Headers = rapid.SliceOfN(rapid.Custom(drawHeader), 0, 2).Draw(t, "headers")
	return match
}

func TestTheIndexFindsWhatTryingEachRouteInTurnDoes(t *testing.T) {
	proptest.Check(t, func(t *rapid.T) {
		count := rapid.IntRange(0, 150).Draw(t, "routes")
		matches := rapid.SliceOfN(rapid.Custom(drawMatch), count, count).Draw(t, "matches")
		ignoreParameters := rapid.Bool().Draw(t, "ignoreParameters")
		var linear []*route.Match
		for _, match := range matches {
			linear = append(linear, route.CompileMatch(compile.NewResource(compile.Env{}, "").Scope(), match))
		}
		// An early route would hide most of the others, so the list is also tried without its start.
		for first := 0; first <= count; first += 15 {
			table := tableOf(t, matches[first:], first, ignoreParameters)
			for range 30 {
				req := newRequest(drawPath(t), rapid.SliceOfN(rapid.SampledFrom([]string{"x: a", "x: b", "x: A", "x: ", "y: a", "y: b"}), 0, 3).Draw(t, "lines")...)
				if rapid.IntRange(0, 15).Draw(t, "method") == 7 {
					req.Method, req.Path = "CONNECT", joined(t, 1, "/a")
				}
				got, want := nameOfMatch(table, req), "none"
				if ignoreParameters {
					req.Path, _, _ = strings.Cut(req.Path, ";")
				}
				for i := first; i < count && want == "none"; i++ {
					if linear[i].Matches(req) {
						want = strconv.Itoa(i)
					}
				}
				if got != want {
					t.Fatalf("%s %q found route %s, want %s", req.Method, req.Path, got, want)
				}
			}
		}
	})
}

func TestALookUpAmongManyRoutesAllocatesNothing(t *testing.T) {
	const count = 300
	own := func(i int) string { return fmt.Sprintf("/service/%d/x", i) }
	nested := func(i int) string { return "/" + strings.Repeat("a", count-i) }
	for name, tt := range map[string]struct {
		match func(i int) *routev3.RouteMatch
		path  func(i int) string
	}{
		"prefixes":        {func(i int) *routev3.RouteMatch { return byPrefix(own(i)) }, own},
		"paths":           {func(i int) *routev3.RouteMatch { return byPath(own(i)) }, own},
		"segments":        {func(i int) *routev3.RouteMatch { return bySegments(fmt.Sprint("/service/", i)) }, own},
		"nested prefixes": {func(i int) *routev3.RouteMatch { return byPrefix(nested(i)) }, nested},
		"any case": {func(i int) *routev3.RouteMatch {
			match := byPrefix(own(i))
			match.CaseSensitive = wrapperspb.Bool(false)
			return match
		}, func(i int) string { return strings.ToUpper(own(i)) }},
		"headers": {func(i int) *routev3.RouteMatch {
			match := byPrefix("/")
			match.Headers = []*routev3.HeaderMatcher{headerIs(":method", "GET"), headerIs("tenant", strconv.Itoa(i))}
			return match
		}, own},
	} {
		var matches []*routev3.RouteMatch
		for i := range count {
			matches = append(matches, tt.match(i))
		}
		table := tableOf(t, matches, 0, false)
		for i := range count {
			req := newRequest(tt.path(i), fmt.Sprint("tenant: ", i))
			if got := nameOfMatch(table, req); got != strconv.Itoa(i) {
				t.Fatalf("%s: found route %s, want %d", name, got, i)
			}
			if allocations := testing.AllocsPerRun(10, func() { table.Match(req) }); allocations != 0 {
				t.Fatalf("%s: finding route %d takes %v allocations, want none", name, i, allocations)
			}
		}
	}
}
