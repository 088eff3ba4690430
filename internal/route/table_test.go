package route_test

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	"pgregory.net/rapid"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/proptest"
	"github.com/sendling/sendling/internal/route"
)

const replyToAll = `routes { match { prefix: "/" } direct_response { status: 200 } }`

func hostsNamedByDomain(domains ...string) (text string) {
	for _, domain := range domains {
		text += fmt.Sprintf(`virtual_hosts { name: %q domains: %q %s }`, domain, domain, replyToAll)
	}
	return text
}

func hostFor(table *route.Table, authority string) string {
	req := newRequest("/")
	req.Authority = authority
	if entry := table.Match(req); entry != nil {
		return entry.VirtualHostName()
	}
	return ""
}

func TestVirtualHosts(t *testing.T) {
	hosts := hostsNamedByDomain("*", "api.*", "api.v2.*", "*.test", "*.b.test", "A.b.test", "a.test:8080", "[::1]")
	withPort, withoutPort := newTable(t, hosts), newTable(t, hosts+`ignore_port_in_host_matching: true`)
	tests := []struct{ authority, want, wantIgnoringPort string }{
		{"a.B.test", "A.b.test", "A.b.test"},
		{"x.b.test", "*.b.test", "*.b.test"},
		{".b.test", "*.test", "*.test"},
		{"api.test", "*.test", "*.test"},
		{"api.v2.x", "api.v2.*", "api.v2.*"},
		{"api.", "*", "*"},
		{"a.test:8080", "a.test:8080", "*.test"},
		{"a.b.test:80", "*", "A.b.test"},
		{"[::1]", "[::1]", "[::1]"},
		{"[::1]:80", "*", "[::1]"},
		{strings.Repeat("X", 300) + ".test", "*.test", "*.test"},
	}
	for _, tt := range tests {
		if got := hostFor(withPort, tt.authority); got != tt.want {
			t.Errorf("%s: host = %q, want %q", tt.authority, got, tt.want)
		}
		if got := hostFor(withoutPort, tt.authority); got != tt.wantIgnoringPort {
			t.Errorf("%s, ignoring the port: host = %q, want %q", tt.authority, got, tt.wantIgnoringPort)
		}
	}
}

// naiveHost ranks every domain that fits.
func naiveHost(domains []string, authority string) (best string) {
	name, bestRank := strings.ToLower(authority), 0
	for _, domain := range domains {
		pattern, rank := strings.ToLower(domain), 0
		switch {
		case pattern == "*":
			rank = 1
		case pattern == name:
			rank = 300
		case len(name) < len(pattern):
		case pattern[0] == '*' && strings.HasSuffix(name, pattern[1:]):
			rank = 200 + len(pattern)
		case strings.HasSuffix(pattern, "*") && strings.HasPrefix(name, pattern[:len(pattern)-1]):
			rank = 100 + len(pattern)
		}
		if rank > bestRank {
			best, bestRank = domain, rank
		}
	}
	return best
}

func TestVirtualHostsAgreeWithNaiveSearch(t *testing.T) {
	domain := rapid.StringMatching(`\*|[abA.]{1,3}|\*[abA.]{1,3}|[abA.]{1,3}\*`)
	authority := rapid.StringMatching(`[abB.]{0,5}`)
	proptest.Check(t, func(rt *rapid.T) {
		domains := rapid.SliceOfNDistinct(domain, 0, 20, strings.ToLower).Draw(rt, "domains")
		cfg := compiletest.Parse(t, &routev3.RouteConfiguration{}, hostsNamedByDomain(domains...))
		table := route.Compile(newContext(compile.NewResource(compile.Env{}, "")), cfg, route.Options{})
		for _, name := range rapid.SliceOfN(authority, 10, 10).Draw(rt, "authorities") {
			if got, want := hostFor(table, name), naiveHost(domains, name); got != want {
				rt.Fatalf("%q: host = %q, want %q", name, got, want)
			}
		}
	})
}

func TestFirstRouteWinsAndHostsDoNotFallBack(t *testing.T) {
	table := newTable(t, anyHost(replyToAll)+`virtual_hosts { name: "own" domains: "example.test"
		routes { name: "first" match { prefix: "/a" } route { cluster: "c" } }
		routes { name: "second" match { prefix: "/a/b" } route { cluster: "c" } } }`)
	if got := mustMatch(t, table, newRequest("/a/b")).Name(); got != "first" {
		t.Errorf("route = %q, want the first", got)
	}
	if got := table.Match(newRequest("/other")); got != nil {
		t.Errorf("route = %v, want none", got)
	}
}

func TestRequireTLS(t *testing.T) {
	tests := []struct {
		requirement, proto string
		internal, redirect bool
	}{
		{"NONE", "http", false, false},
		{"ALL", "http", true, true},
		{"ALL", "https", false, false},
		{"EXTERNAL_ONLY", "http", false, true},
		{"EXTERNAL_ONLY", "http", true, false},
	}
	for _, tt := range tests {
		req := newRequest("/a?b", "x-forwarded-proto: "+tt.proto)
		req.Info.Internal = tt.internal
		resp, _ := mustMatch(t, newTable(t, anyHost("require_tls: "+tt.requirement+" "+replyToAll)), req).Reply().Respond(req)
		if got := resp.Status == 301 && resp.Header.Get("location") == "https://example.test/a?b"; got != tt.redirect {
			t.Errorf("%+v: got %d %q", tt, resp.Status, lines(&resp.Header))
		}
	}
}

const weightedRoute = `route { weighted_clusters { header_name: "X-Pick"
	clusters { name: "never" weight {} }
	clusters { name: "a" weight { value: 1 } }
	clusters { name: "nor this" weight {} }
	clusters { cluster_header: "X-Cluster" weight { value: 3 } } } }`

func TestWeightedClustersByHeader(t *testing.T) {
	table := newTable(t, anyPath(weightedRoute))
	for n, want := range []string{"a", "b", "b", "b", "a"} {
		req := newRequest("/", fmt.Sprint("x-pick: ", n), "x-cluster: b", "x-cluster: second")
		if got := mustMatch(t, table, req).Forwarding().Cluster(req); got != want {
			t.Errorf("number %d: cluster = %q, want %q", n, got, want)
		}
	}
}

func TestRandomChoicesKeepTheirShares(t *testing.T) {
	fraction := func(name string, percent int) string {
		return fmt.Sprintf(`routes { match { prefix: "/" runtime_fraction { default_value { numerator: %d } } } route { cluster: %q } }`, percent, name)
	}
	tests := []struct {
		name, config string
		want         map[string]float64
	}{
		{"weights", anyPath(weightedRoute), map[string]float64{"a": 0.25, "b": 0.75}},
		{"cumulative fractions", anyHost(fraction("none", 0) + fraction("a", 40) + fraction("b", 60) + fraction("c", 100)),
			map[string]float64{"a": 0.4, "b": 0.2, "c": 0.4}},
	}
	// The tolerance is over eight standard deviations.
	const requests, tolerance = 20_000, 0.03
	for _, tt := range tests {
		table, req, shares := newTable(t, tt.config), newRequest("/", "x-cluster: b"), map[string]float64{}
		for i := range requests {
			req.Info.Start = time.Unix(0, int64(i))
			entry := mustMatch(t, table, req)
			if table.Match(req) != entry {
				t.Fatalf("%s: matching a request again changed its route", tt.name)
			}
			shares[entry.Forwarding().Cluster(req)] += 1.0 / requests
		}
		for cluster, share := range shares {
			if want, ok := tt.want[cluster]; !ok || math.Abs(share-want) > tolerance {
				t.Errorf("%s: shares = %v, want %v", tt.name, shares, tt.want)
			}
		}
	}
}

func perFilter(name, value string) string {
	return fmt.Sprintf(`typed_per_filter_config { key: %q value { %s } }`, name, value)
}

func labelled(text string) string {
	return fmt.Sprintf(`[type.googleapis.com/google.protobuf.StringValue] { value: %q }`, text)
}

func wrapped(fields string) string {
	return `[type.googleapis.com/envoy.config.route.v3.FilterConfig] { ` + fields + ` }`
}

func TestFilterSettings(t *testing.T) {
	table := newTable(t, perFilter("top", labelled("config"))+perFilter("host", labelled("config"))+perFilter("on", labelled("config"))+
		anyHost(perFilter("host", labelled("host"))+perFilter("on", wrapped("disabled: true"))+perFilter("off", labelled("host"))+
			`routes { match { prefix: "/plain" } route { cluster: "c" } }
			routes { match { prefix: "/" }`+perFilter("on", wrapped("config {}"))+perFilter("off", wrapped("disabled: true"))+
			perFilter("cluster", labelled("route"))+
			perFilter("optional", wrapped(`is_optional: true config { [type.googleapis.com/google.protobuf.BoolValue] {} }`))+
			`route { weighted_clusters { clusters { name: "c" weight { value: 1 }`+
			perFilter("cluster", wrapped("config { "+labelled("cluster")+" }"))+`} } } }`))
	tests := []struct {
		path, filter      string
		config            label
		disabled, decided bool
	}{
		{"/", "top", "top=config", false, true},
		{"/", "host", "host=host", false, true},
		{"/", "on", "on=config", false, true},
		{"/", "off", "off=host", true, true},
		{"/", "cluster", "cluster=cluster", false, true},
		{"/", "optional", "", false, true},
		{"/", "unmentioned", "", false, false},
		{"/plain", "on", "on=config", true, true},
		{"/plain", "off", "off=host", false, true},
		{"/plain", "cluster", "", false, false},
	}
	for _, tt := range tests {
		entry := mustMatch(t, table, newRequest(tt.path))
		config, _ := entry.FilterConfig(tt.filter).(label)
		if disabled, decided := entry.FilterDisabled(tt.filter); config != tt.config || disabled != tt.disabled || decided != tt.decided {
			t.Errorf("%+v: got %q, disabled %t, decided %t", tt, config, disabled, decided)
		}
	}
}

func TestKeyThatNamesNoFilterEarnsOneWarning(t *testing.T) {
	const stray = `routes { match { prefix: "/" } route { cluster: "c" } typed_per_filter_config { key: "stray" value {
		[type.googleapis.com/envoy.config.route.v3.FilterConfig] { disabled: true } } } } `
	_, resource := tryTable(t, anyHost(stray+stray))
	const wantPath = `virtual_hosts[0].routes[0].typed_per_filter_config["stray"]`
	if notes := resource.Notes(); len(notes) != 1 || notes[0].Path != wantPath || !strings.Contains(notes[0].Text, "no filter is named") {
		t.Errorf("notes = %v", notes)
	}
}

func TestInternalOnlyHeaders(t *testing.T) {
	if got := newTable(t, `internal_only_headers: "X-User"`).InternalOnlyHeaders(); !slices.Equal(got, []string{"x-user"}) {
		t.Errorf("headers = %q", got)
	}
}
