package unified_test

import (
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"testing"

	xdsmatcherv3 "github.com/cncf/xds/go/xds/type/matcher/v3"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/matcher/unified"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const (
	inputs   = "envoy.extensions.matching.common_inputs."
	matchers = "envoy.extensions.matching.input_matchers."
)

func typed(name, fields string) string {
	return fmt.Sprintf("{typed_config {[type.googleapis.com/%s] {%s}}}", name, fields)
}

func header(name string) string {
	return "input " + typed("envoy.type.matcher.v3.HttpRequestHeaderMatchInput", "header_name: '"+name+"'")
}

// do is an action that is just its name.
func do(name string) string { return "action {typed_config {type_url: '" + name + "'}}" }

func rule(predicate, outcome string) string {
	return "matchers {predicate {" + predicate + "} on_match {" + outcome + "}}"
}

func list(rules ...string) string { return "matcher_list {" + strings.Join(rules, " ") + "}" }

func is(input, value string) string {
	return "single_predicate {" + input + " value_match {exact: " + strconv.Quote(value) + "}}"
}

func expression(text string) string {
	return "single_predicate {input " + typed("xds.type.matcher.v3.HttpAttributesCelMatchInput", "") +
		" custom_match " + typed("xds.type.matcher.v3.CelMatcher", "expr_match {cel_expr_string: "+strconv.Quote(text)+"}") + "}"
}

// refine is a nested matcher that decides only for requests with the header "deep".
var refine = "matcher {" + list(rule(is(header("deep"), "1"), do("deep"))) + "}"

func compileText(t *testing.T, text string, place unified.Place[string]) (*unified.Matcher[string], *compile.Resource) {
	resource := compiletest.NewResource(t)
	place.Stats = new(stats.Store).Root()
	place.Action = func(_ compile.Scope, packed *anypb.Any) string { return packed.GetTypeUrl() }
	return unified.Compile(resource.Scope(), compiletest.Parse(t, &xdsmatcherv3.Matcher{}, text), place), resource
}

func newMatcher(t *testing.T, text string, place unified.Place[string]) *unified.Matcher[string] {
	t.Helper()
	m, resource := compileText(t, text, place)
	compiletest.Start(t, resource)
	return m
}

// request takes headers as "name=value name=value".
func request(t *testing.T, headers string) unified.Data {
	req := message.NewRequest(t.Context(), "GET", "a.test", "/")
	for pair := range strings.FieldsSeq(headers) {
		name, value, _ := strings.Cut(pair, "=")
		req.Header.Add(name, value)
	}
	return unified.Data{Request: req}
}

func wantActions(t *testing.T, m *unified.Matcher[string], byHeaders map[string]string) {
	t.Helper()
	for headers, want := range byHeaders {
		if got, found := m.Match(request(t, headers)); got != want || found != (want != "") {
			t.Errorf("%q chooses %q (%v), want %q", headers, got, found, want)
		}
	}
}

var forRequests = unified.Place[string]{Inputs: unified.RequestInputs}

func TestListsTakeTheFirstRuleThatDecides(t *testing.T) {
	a, b := is(header("a"), "1"), is(header("b"), "1")
	wantActions(t, newMatcher(t, list(
		rule(a, refine),
		rule("and_matcher {predicate {"+a+"} predicate {not_matcher {"+b+"}}}", do("only a")),
		rule("or_matcher {predicate {"+a+"} predicate {"+b+"}}", do("either")),
	)+"on_no_match {"+do("neither")+"}", forRequests),
		map[string]string{"a=1 deep=1": "deep", "a=1": "only a", "a=1 b=1": "either", "b=1": "either", "a=2": "neither"})
}

func TestTreesFallBackToLessSpecificBranches(t *testing.T) {
	tree := func(kind string) *unified.Matcher[string] {
		return newMatcher(t, "matcher_tree {"+header("k")+kind+"}", forRequests)
	}
	entries := "{map {key: 'a' value {" + do("a") + "}} map {key: 'ab' value {" + refine + "}}}"
	wantActions(t, tree("exact_match_map "+entries), map[string]string{"k=a": "a", "k=ab": "", "k=ab deep=1": "deep", "k=ac": "", "": ""})
	wantActions(t, tree("prefix_match_map "+entries), map[string]string{"k=ac": "a", "k=abc": "a", "k=abc deep=1": "deep", "k=b": ""})

	within := func(address string, bits int, more string) string {
		return fmt.Sprintf("range_matchers {ranges {address_prefix: %q prefix_len {value: %d}} %s}", address, bits, more)
	}
	wantActions(t, tree("custom_match "+typed("xds.type.matcher.v3.IPMatcher",
		within("10.0.0.0", 8, "on_match {"+do("8")+"}")+within("10.1.0.9", 16, "exclusive: true on_match {"+do("16")+"}")+
			within("10.1.1.0", 24, "on_match {"+refine+"}")+within("2001:db8::", 64, "on_match {"+do("v6")+"}"))),
		map[string]string{
			"k=10.2.0.1": "8", "k=10.1.2.1": "16", "k=10.1.1.1 deep=1": "deep", "k=10.1.1.1": "8", "k=::ffff:10.2.0.1": "8",
			"k=2001:db8::1": "v6", "k=11.0.0.1": "", "k=name": "",
		})

	domain := func(name, outcome string) string {
		return "domain_matchers {domains: '" + name + "' on_match {" + outcome + "}}"
	}
	wantActions(t, tree("custom_match "+typed("xds.type.matcher.v3.ServerNameMatcher",
		domain("*", do("any"))+domain("*.test", do("test"))+domain("*.a.test", do("a"))+domain("w.a.test", refine))),
		map[string]string{"k=w.a.test deep=1": "deep", "k=w.a.test": "a", "k=x.y.a.test": "a", "k=a.test": "test", "k=test": "any", "k=": ""})
}

func TestKeepMatchingReportsAndGoesOn(t *testing.T) {
	place := forRequests
	place.Keepable = func(string) bool { return true }
	a := is(header("a"), "1")
	m := newMatcher(t, list(rule(a, "keep_matching: true "+refine), rule(a, "keep_matching: true "+do("noted")), rule(a, do("last"))), place)
	var kept []string
	got, _ := m.Evaluate(request(t, "a=1 deep=1"), func(action string) { kept = append(kept, action) })
	if got != "last" || strings.Join(kept, " ") != "deep noted" {
		t.Errorf("chose %q after %q", got, kept)
	}
}

func TestEvaluationErrors(t *testing.T) {
	notGood := "not_matcher {" + expression("request.headers['k'] == 'good'") + "}"
	rules := list(rule(notGood, do("allow")), rule(expression("request.headers['j'] == 'bad'"), do("deny"))) + "on_no_match {" + do("rest") + "}"
	wantActions(t, newMatcher(t, rules, forRequests), map[string]string{"": "allow", "k=good": "rest"})
	cautious := forRequests
	cautious.Cautious = func(action string) bool { return action == "deny" }
	wantActions(t, newMatcher(t, rules, cautious), map[string]string{"k=other": "allow", "j=fine": "rest", "k=good": "deny", "": "deny"})
}

func TestAnInputThatIsStillToComeIsPending(t *testing.T) {
	status := is("input "+typed("envoy.type.matcher.v3.HttpResponseStatusCodeClassMatchInput", ""), "4xx")
	m := newMatcher(t, list(rule("or_matcher {predicate {"+status+"} predicate {"+is(header("a"), "1")+"}}", do("hit"))),
		unified.Place[string]{Inputs: unified.Request | unified.Response})
	answered := request(t, "")
	answered.Response = message.NewResponse(200)
	for want, d := range map[unified.Result]unified.Data{unified.Pending: request(t, ""), unified.Matched: request(t, "a=1"), unified.NoMatch: answered} {
		if _, got := m.Evaluate(d, nil); got != want {
			t.Errorf("result = %d, want %d", got, want)
		}
	}
}

func TestHashesAgreeWithXXH64(t *testing.T) {
	// XXH64 of "a" is 0xd24ec4f1a98c6e5b, which is 55 modulo 100.
	by := func(name, fields string) string {
		return "single_predicate {" + header("k") + " custom_match " + typed(matchers+name, fields) + "}"
	}
	for predicate, want := range map[string]string{
		by("consistent_hashing.v3.ConsistentHashing", "threshold: 55 modulo: 100"):                    "in",
		by("consistent_hashing.v3.ConsistentHashing", "threshold: 56 modulo: 100"):                    "",
		by("runtime_fraction.v3.RuntimeFraction", "runtime_fraction {default_value {numerator: 56}}"): "in",
		by("runtime_fraction.v3.RuntimeFraction", "runtime_fraction {default_value {numerator: 55}}"): "",
	} {
		wantActions(t, newMatcher(t, list(rule(predicate, do("in"))), forRequests), map[string]string{"k=a": want, "": ""})
	}
}

func TestInputsOutsideHTTP(t *testing.T) {
	udp := func(text string) net.Addr { return net.UDPAddrFromAddrPort(netip.MustParseAddrPort(text)) }
	datagram := unified.Data{Local: udp("127.0.0.1:53"), Remote: udp("[::ffff:127.0.0.2]:9")}
	arrival := unified.Data{Arrival: &message.Arrival{
		Transport: "tls", Protocols: []string{"h2", "http/1.1"},
		Conn: &message.Conn{ServerName: "A.test", State: message.State{{Key: "to", Value: "127.0.0.3:80"}}},
	}}
	zone := map[string]*structpb.Struct{"envoy.lb": {Fields: map[string]*structpb.Value{"zone": structpb.NewStringValue("z")}}}
	for _, tt := range []struct {
		input, fields, want string
		data                unified.Data
	}{
		{"network.v3.SourceIPInput", "", "127.0.0.2", datagram},
		{"network.v3.SourcePortInput", "", "9", datagram},
		{"network.v3.DestinationPortInput", "", "53", datagram},
		{"network.v3.ServerNameInput", "", "a.test", arrival},
		{"network.v3.TransportProtocolInput", "", "tls", arrival},
		{"network.v3.ApplicationProtocolInput", "", "'h2','http/1.1'", arrival},
		{"network.v3.FilterStateInput", "key: 'to' field: 'port'", "80", arrival},
		{"transport_socket.v3.EndpointMetadataInput", "path {key: 'zone'}", "z", unified.Data{EndpointMetadata: zone}},
		{"transport_socket.v3.LocalityMetadataInput", "path {key: 'zone'}", "z", unified.Data{LocalityMetadata: zone}},
	} {
		m := newMatcher(t, list(rule(is("input "+typed(inputs+tt.input, tt.fields), tt.want), do("hit"))),
			unified.Place[string]{Inputs: unified.ArrivalInputs | unified.Endpoint})
		if _, found := m.Match(tt.data); !found {
			t.Errorf("%s is not %q", tt.input, tt.want)
		}
	}
}

func TestRefusals(t *testing.T) {
	domains := func(names string) string {
		return "matcher_tree {" + header("k") + " custom_match " +
			typed("xds.type.matcher.v3.ServerNameMatcher", "domain_matchers {domains: "+names+" on_match {"+do("a")+"}}") + "}"
	}
	when := func(predicate string) string { return list(rule(predicate, do("a"))) }
	for text, problem := range map[string]string{
		when(is("input "+typed(inputs+"network.v3.TransportProtocolInput", ""), "tls")): "not available here",
		when(is("input "+typed(inputs+"network.v3.DynamicMetadataInput", ""), "a")):     "not text",
		when(is("input "+typed("xds.type.matcher.v3.IPMatcher", ""), "a")):              "is not an input",
		when(expression("response.code == 200")):                                        "no response yet",
		"on_no_match {keep_matching: true " + do("a") + "}":                             "only one action",
		"on_no_match {}":      "set action or matcher",
		domains(`["a", "a"]`): "listed twice",
		domains(`["a.*"]`):    "not a domain",
		domains(`["*a"]`):     "not a domain",
		when("single_predicate {" + header("k") + " custom_match " + typed(matchers+"metadata.v3.Metadata", "") + "}"): "cannot read this input",
	} {
		_, resource := compileText(t, text, forRequests)
		compiletest.WantProblem(t, resource, problem)
	}
}
