package e2e

import (
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"github.com/cespare/xxhash/v2"
)

// matcherAny returns a TypedExtensionConfig of a type with any full name.
func matcherAny(fullName string, fields ...string) string {
	return mapping("name: x", "typed_config: "+mapping(`"@type": type.googleapis.com/`+fullName, joinNonEmpty(fields)))
}

func matcherHTTPInput(kind string, fields ...string) string {
	return matcherAny("envoy.type.matcher.v3.Http"+kind+"MatchInput", fields...)
}

func matcherHeader(name string) string {
	return matcherHTTPInput("RequestHeader", "header_name: "+strconv.Quote(name))
}

func matcherCommonInput(name string, fields ...string) string {
	return matcherAny("envoy.extensions.matching.common_inputs."+name, fields...)
}

func matcherIs(input, value string) string {
	return fmt.Sprintf("{single_predicate: {input: %s, value_match: {exact: %q}}}", input, value)
}

func matcherCustom(input, name string, fields ...string) string {
	return "{single_predicate: {input: " + input + ", custom_match: " + matcherAny("envoy.extensions.matching.input_matchers."+name, fields...) + "}}"
}

func matcherCEL(text string) string {
	return matcherExpression("cel_expr_string: " + strconv.Quote(text))
}

func matcherExpression(fields string) string {
	return "{single_predicate: {input: " + matcherAny("xds.type.matcher.v3.HttpAttributesCelMatchInput") +
		", custom_match: " + matcherAny("xds.type.matcher.v3.CelMatcher", "expr_match: "+mapping(fields)) + "}}"
}

func matcherRule(predicate, action string, fields ...string) string {
	return mapping("predicate: "+predicate, "on_match: "+mapping("action: "+action, joinNonEmpty(fields)))
}

func matcherList(rules ...string) string { return "matcher_list: {matchers: " + list(rules...) + "}" }

func matcherVerdict(action, name string) string {
	return matcherAny("envoy.config.rbac.v3.Action", "name: "+name, "action: "+action)
}

// matcherRoute forwards a prefix, with a configuration for the filter of this name unless that is empty.
func matcherRoute(prefix, filter, config string, fields ...string) string {
	if config != "" {
		config = "typed_per_filter_config: {" + filter + ": " + config + "}"
	}
	return mapping("match: {prefix: "+prefix+"}", "route: {cluster: up}", config, joinNonEmpty(fields))
}

func matcherStdoutLog(format string) string {
	return "access_log: " + list(extension("log", "access_loggers.stream.v3.StdoutAccessLog", "log_format: {text_format_source: "+inline(format+"\n")+"}"))
}

func TestMatcherDecidesRBAC(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, nil)
	allow, deny := matcherVerdict("ALLOW", "in"), matcherVerdict("DENY", "out")
	type attempt struct {
		path    string
		headers []string
		status  int
	}
	var routes []string
	var attempts []attempt
	add := func(prefix, fields string, tries ...attempt) {
		routes = append(routes, matcherRoute(prefix, "rbac", typed("filters.http.rbac.v3.RBACPerRoute", "rbac: "+mapping(fields)),
			"metadata: {filter_metadata: {site: {open: true}}}"))
		for _, try := range tries {
			try.path = prefix + try.path
			attempts = append(attempts, try)
		}
	}
	allowIf := func(predicate string) string {
		return "matcher: " + mapping(matcherList(matcherRule(predicate, allow)))
	}
	with := func(name, value string, status int) attempt {
		return attempt{headers: []string{name, value}, status: status}
	}
	const forwarded = "X-Forwarded-For"
	source := matcherCommonInput("network.v3.SourceIPInput")

	add("/empty", "matcher: {}", attempt{status: 403})
	add("/query", allowIf(matcherIs(matcherHTTPInput("RequestQueryParam", "query_param: k"), "a b")),
		attempt{path: "?k=a%20b", status: 200}, attempt{path: "?k=c&k=a%20b", status: 403})
	add("/ip", allowIf(matcherCustom(source, "ip.v3.Ip", "stat_prefix: client", "cidr_ranges: [{address_prefix: 192.0.2.0, prefix_len: 24}]")),
		with(forwarded, "192.0.2.7", 200), with(forwarded, "192.0.3.7", 403))
	add("/unparsed", allowIf(matcherCustom(matcherHeader("k"), "ip.v3.Ip", "stat_prefix: text", "cidr_ranges: [{address_prefix: 0.0.0.0}]")),
		with("K", "192.0.2.7", 200), with("K", "name", 403))
	add("/direct", allowIf(matcherIs(matcherCommonInput("network.v3.DirectSourceIPInput"), "127.0.0.1")), with(forwarded, "192.0.2.7", 200))
	add("/destination", allowIf(matcherIs(matcherCommonInput("network.v3.DestinationIPInput"), "127.0.0.1")), attempt{status: 200})
	add("/local", allowIf(matcherIs(matcherCommonInput("network.v3.SourceTypeInput"), "local")), attempt{status: 200}, with(forwarded, "192.0.2.7", 403))
	add("/state", allowIf(matcherIs(matcherCommonInput("network.v3.FilterStateInput", "key: who"), "me")), with("K", "me", 200), with("K", "you", 403))
	add("/environment", allowIf("{single_predicate: {input: "+matcherCommonInput("environment_variable.v3.Config", "name: PATH")+", value_match: {contains: /}}}"),
		attempt{status: 200})
	add("/metadata", allowIf(matcherCustom(
		matcherCommonInput("network.v3.DynamicMetadataInput", "filter: envoy.common", "path: [{key: access_log_hint}]"),
		"metadata.v3.Metadata", "value: {bool_match: true}")), with("Note", "1", 200), attempt{status: 403})
	// Modulo 100, XXH64 is 55 for "a" and 49 for "abc".
	add("/hash", allowIf(matcherCustom(matcherHeader("k"), "consistent_hashing.v3.ConsistentHashing", "threshold: 50", "modulo: 100")),
		with("K", "a", 200), with("K", "abc", 403))
	add("/fraction", allowIf(matcherCustom(matcherHeader("k"), "runtime_fraction.v3.RuntimeFraction", "runtime_fraction: {default_value: {numerator: 50}}")),
		with("K", "a", 403), with("K", "abc", 200))
	add("/ranges", "matcher: {matcher_tree: {input: "+source+", custom_match: "+matcherAny("xds.type.matcher.v3.IPMatcher", "range_matchers: "+list(
		"{ranges: [{address_prefix: 192.0.2.0, prefix_len: 24}], on_match: {action: "+allow+"}}",
		"{ranges: [{address_prefix: 192.0.2.8, prefix_len: 30}], on_match: {action: "+deny+"}}"))+"}}",
		with(forwarded, "192.0.2.7", 200), with(forwarded, "192.0.2.9", 403))
	add("/domains", "matcher: {matcher_tree: {input: "+matcherHeader(":authority")+", custom_match: "+
		matcherAny("xds.type.matcher.v3.ServerNameMatcher", `domain_matchers: [{domains: ["*.a.test"], on_match: {action: `+allow+"}}]")+"}}",
		with("Host", "w.a.test", 200), with("Host", "a.test", 403))
	add("/prefixes", "matcher: {matcher_tree: {input: "+matcherHeader(":path")+", prefix_match_map: {map: {/prefixes: {action: "+allow+"}, /prefixes/shut: {action: "+deny+"}}}}}",
		attempt{path: "/open", status: 200}, attempt{path: "/shut/a", status: 403})
	add("/cel", "matcher: "+mapping(matcherList(matcherRule(matcherCEL("int(request.headers['k']) > 5"), deny)), "on_no_match: {action: "+allow+"}"),
		with("K", "5", 200), with("K", "6", 403), with("K", "six", 403), attempt{status: 403})
	add("/attributes", allowIf(matcherCEL("xds.node.id == 'test' && xds.cluster_name == 'up' && xds.route_metadata.filter_metadata.site.open && "+
		"source.address.startsWith('127.') && !connection.mtls && filter_state['who'] == b'me'")), with("K", "me", 200), with("K", "you", 403))
	add("/exclusive", "matcher: {matcher_tree: {input: "+source+", custom_match: "+matcherAny("xds.type.matcher.v3.IPMatcher", "range_matchers: "+list(
		"{ranges: [{address_prefix: 192.0.2.0, prefix_len: 24}], exclusive: true, on_match: {action: "+allow+"}}",
		"{ranges: [{address_prefix: 192.0.2.8, prefix_len: 30}], on_match: {matcher: {}}}"))+"}}",
		with(forwarded, "192.0.2.7", 200), with(forwarded, "192.0.2.9", 403))
	add("/or", allowIf("{or_matcher: {predicate: "+list(matcherIs(matcherHeader("k"), "a"), matcherIs(matcherHeader("k"), "b"))+"}}"),
		with("K", "a", 200), with("K", "b", 200), with("K", "c", 403))
	for field, value := range map[string]string{"ip": "192.0.2.1", "port": "81"} {
		add("/field-"+field, allowIf(matcherIs(matcherCommonInput("network.v3.FilterStateInput", "key: who", "field: "+field), value)),
			with("K", "192.0.2.1:81", 200), with("K", "192.0.2.2:82", 403), with("K", value, 403))
	}
	add("/inverted", allowIf(matcherCustom(
		matcherCommonInput("network.v3.DynamicMetadataInput", "filter: envoy.common", "path: [{key: access_log_hint}]"),
		"metadata.v3.Metadata", "value: {bool_match: true}", "invert: true")), with("Note", "1", 403), attempt{status: 200})
	var above, below []attempt
	for _, key := range strings.Split("abcdefghijkl", "") {
		digest := xxhash.NewWithSeed(7)
		_, _ = digest.WriteString(key)
		high, low := 403, 200
		if digest.Sum64()%100 >= 50 {
			high, low = low, high
		}
		above, below = append(above, with("K", key, high)), append(below, with("K", key, low))
	}
	add("/seeded-hash", allowIf(matcherCustom(matcherHeader("k"), "consistent_hashing.v3.ConsistentHashing", "threshold: 50, modulo: 100, seed: 7")), above...)
	add("/seeded-fraction", allowIf(matcherCustom(matcherHeader("k"), "runtime_fraction.v3.RuntimeFraction", "runtime_fraction: {default_value: {numerator: 50}}, seed: 7")), below...)
	for _, form := range []string{"parsed_expr", "checked_expr", "cel_expr_parsed", "cel_expr_checked"} {
		const hasK = `{call_expr: {function: "@in", args: [{const_expr: {string_value: k}}, {ident_expr: {name: request.headers}}]}}`
		add("/tree-"+form, allowIf(matcherExpression(form+": {expr: "+hasK+"}")), with("K", "a", 200), attempt{status: 403})
	}
	add("/shadow", "shadow_matcher: {on_no_match: {action: "+deny+"}}", attempt{status: 200})

	policy := func(action, permission, more string) string {
		return "rules: {action: " + action + ", policies: {p: " + mapping("permissions: ["+permission+"]", "principals: [{any: true}]", more) + "}}"
	}
	const kIsA = `{call_expr: {function: _==_, args: [{const_expr: {string_value: a}}, {call_expr: {function: lowerAscii, target: ` +
		`{call_expr: {function: "_[_]", args: [{ident_expr: {name: request.headers}}, {const_expr: {string_value: k}}]}}}}]}}`
	const functions = "cel_config: {enable_string_functions: true}, "
	add("/if", policy("ALLOW", "{any: true}", functions+"condition: "+kIsA), with("K", "A", 200), with("K", "b", 403), attempt{status: 403})
	add("/unless", policy("DENY", "{any: true}", functions+"checked_condition: {expr: "+kIsA+"}"), with("K", "A", 403), with("K", "b", 200), attempt{status: 403})
	add("/template", policy("ALLOW", "{uri_template: "+extension("t", "path.match.uri_template.v3.UriTemplateMatchConfig", `path_template: "/template/*/b"`)+"}", ""),
		attempt{path: "/a/b?c", status: 200}, attempt{path: "/a/a/b", status: 403})
	template := func(prefix string) string {
		return "{uri_template: " + extension("t", "path.match.uri_template.v3.UriTemplateMatchConfig", `path_template: "`+prefix+`/*/b/**"`) + "}"
	}
	add("/only", policy("ALLOW", template("/only"), ""), attempt{path: "/a/b/c", status: 200}, attempt{path: "/[/b/[", status: 403})
	add("/never", policy("DENY", template("/never"), ""), attempt{path: "/a/c", status: 200}, attempt{path: "/[/b/[", status: 403})
	add("/except", policy("ALLOW", "{not_rule: "+template("/except")+"}", ""), attempt{path: "/a/c", status: 200}, attempt{path: "/[/b/[", status: 403})
	for value, status := range map[string]int{"true": 200, "false": 403} {
		add("/route-"+value, policy("ALLOW", "{sourced_metadata: {metadata_source: ROUTE, metadata_matcher: {filter: site, path: [{key: open}], value: {bool_match: "+value+"}}}}", ""),
			attempt{status: status})
	}

	p := startProxy(t, gateway(listener{
		filters: []string{
			extension("state", "filters.http.set_filter_state.v3.Config",
				`on_request_headers: [{object_key: who, factory_key: envoy.string, format_string: {text_format_source: {inline_string: "%REQ(k)%"}}}]`),
			extension("note", "filters.http.rbac.v3.RBAC", "rules_stat_prefix: note", "matcher: "+mapping(
				matcherList(matcherRule(matcherIs(matcherHeader("note"), "1"), matcherVerdict("LOG", "noted"), "keep_matching: true")),
				"on_no_match: {action: "+allow+"}")),
			extension("rbac", "filters.http.rbac.v3.RBAC"),
		},
		routes:  routes,
		manager: matcherStdoutLog("%REQ(:PATH)% %RESPONSE_CODE_DETAILS% %DYNAMIC_METADATA(envoy.filters.http.rbac:shadow_effective_policy_id)%"),
	}, u.cluster(h1)))
	c := p.client(h1)
	for _, try := range attempts {
		wantEqual(t, fmt.Sprint(try.path, try.headers), c.get(try.path, try.headers...).status, try.status)
	}
	p.stdout.waitLine(t, "/prefixes/shut/a rbac_access_denied_matched_policy[out] -")
	p.stdout.waitLine(t, "/shadow via_upstream out")
	wantEqual(t, "shadow denials", p.stat("http.in.rbac.shadow_denied"), 1)
	wantEqual(t, "unparsed addresses", p.stat("text.ip_parsing_failed"), 1)
}

func TestMatcherGoesByPortsAndShadowsConnections(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, nil)
	// Nothing dials the addresses that a PROXY header gives.
	admitted := "{and_matcher: {predicate: " + list(
		matcherIs(matcherCommonInput("network.v3.SourcePortInput"), "1000"), matcherIs(matcherCommonInput("network.v3.DestinationPortInput"), "80")) + "}}"
	config := gateway(listener{network: joinNonEmpty([]string{
		extension("rbac", "filters.network.rbac.v3.RBAC", "stat_prefix: ports, enforcement_type: CONTINUOUS",
			"matcher: "+mapping(matcherList(matcherRule(admitted, matcherVerdict("ALLOW", "in")))),
			"shadow_matcher: {on_no_match: {action: "+matcherVerdict("DENY", "dry")+"}}"),
		extension("tcp", "filters.network.tcp_proxy.v3.TcpProxy", "stat_prefix: tcp, cluster: up",
			matcherStdoutLog("%DYNAMIC_METADATA(envoy.filters.network.rbac:shadow_effective_policy_id)% "+
				"%CEL(metadata.filter_metadata['envoy.filters.network.rbac'].shadow_engine_result)%")),
	})}, u.cluster(h1))
	p := startProxy(t, strings.Replace(config, "filter_chains:",
		"listener_filters: "+list(extension("proxy", "filters.listener.proxy_protocol.v3.ProxyProtocol"))+", filter_chains:", 1))
	for ports, want := range map[string]bool{"1000 80": true, "1001 80": false, "1000 81": false} {
		conn := dialRaw(t, p.address("in")).send("PROXY TCP4 127.0.0.1 127.0.0.1 " + ports + "\r\nGET / HTTP/1.0\r\n\r\n")
		answer, _ := io.ReadAll(conn)
		_ = conn.Close()
		wantEqual(t, "admitted with ports "+ports, strings.HasSuffix(string(answer), "ok"), want)
	}
	wantEqual(t, "shadow denials", p.stat("ports.rbac.shadow_denied"), 3)
	p.stdout.waitLine(t, "dry denied")
	p.waitLog("judged only once")
}

func TestMatcherGoesByTheClientsCertificate(t *testing.T) {
	t.Parallel()
	u, ca, other := startUpstream(t, nil), newCA(t, "root"), newCA(t, "other")
	serve := func(name, validation, policies string) listener {
		return listener{
			name: name,
			tls:  "common_tls_context: " + mapping(inlineCertificate(issue(t, ca, "db.test")), "validation_context: "+mapping("trusted_ca: "+inline(ca.PEM()), validation)),
			network: extension("rbac", "filters.network.rbac.v3.RBAC", "stat_prefix: "+name, policies) + ", " +
				extension("tcp", "filters.network.tcp_proxy.v3.TcpProxy", "stat_prefix: db", "cluster: up"),
		}
	}
	names := "{and_matcher: {predicate: " + list(
		matcherIs(matcherCommonInput("ssl.v3.UriSanInput"), "spiffe://prod/pay"), matcherIs(matcherCommonInput("ssl.v3.DnsSanInput"), "client"),
		matcherIs(matcherCommonInput("ssl.v3.SubjectInput"), "CN=client"), matcherIs(matcherCommonInput("network.v3.ServerNameInput"), "db.test")) + "}}"
	verified := func(fields string) string {
		return "rules: {policies: {p: {permissions: [{any: true}], principals: [{custom: " + extension("m", "rbac.principals.mtls_authenticated.v3.Config", fields) + "}]}}}"
	}
	p := startProxy(t, bootstrap{clusters: []cluster{u.cluster(h1)}, listeners: []listener{
		serve("names", "", "matcher: "+mapping(matcherList(matcherRule(names, matcherVerdict("ALLOW", "pay"))))),
		serve("san", "", verified(`san_matcher: {san_type: URI, matcher: {exact: "spiffe://prod/pay"}}`)),
		serve("valid", "", verified("any_validated_client_certificate: true")),
		serve("trusting", "trust_chain_verification: ACCEPT_UNTRUSTED", verified("any_validated_client_certificate: true")),
	}}.String())

	pay, web, forged := issue(t, ca, "client", "spiffe://prod/pay").TLS, issue(t, ca, "client", "spiffe://prod/web").TLS, issue(t, other, "client", "spiffe://prod/pay").TLS
	for i, tt := range []struct {
		listener    string
		certificate tls.Certificate
		admitted    bool
	}{
		{"names", pay, true}, {"names", web, false}, {"names", tls.Certificate{}, false},
		{"san", pay, true}, {"san", web, false},
		{"valid", pay, true}, {"valid", tls.Certificate{}, false}, {"trusting", forged, false},
	} {
		c := newClient(t, p.address(tt.listener), h1, &tls.Config{
			ServerName: "db.test", RootCAs: ca.Pool(),
			GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &tt.certificate, nil },
		})
		_, err := c.try(c.request(http.MethodGet, "/", nil))
		wantEqual(t, fmt.Sprint("client ", i, " is admitted"), err == nil, tt.admitted)
	}
	for name, want := range map[string]int{"names": 2, "san": 1, "valid": 1, "trusting": 1} {
		p.waitStat(name+".rbac.denied", want)
	}
}

func TestMatcherSkipsAndChoosesFilters(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Trailer", "X-End")
		w.Header().Set("X-Start", r.Header.Get("Start"))
		_, _ = io.WriteString(w, "ok")
		w.Header().Set("X-End", r.Header.Get("End"))
	})
	skip := extension("skip", "filters.common.matcher.action.v3.SkipFilter")
	execute := func(fields ...string) string {
		return extension("run", "filters.http.composite.v3.ExecuteFilterAction", fields...)
	}
	mark := func(value string, places ...string) string {
		var mutations []string
		for _, place := range places {
			mutations = append(mutations, place+"_mutations: [{append: {header: {key: x-mark, value: "+value+"}}}]")
		}
		return extension(value, "filters.http.header_mutation.v3.HeaderMutation", "mutations: "+mapping(mutations...))
	}
	wrap := func(name, inner string, fields ...string) string {
		return extension(name, "common.matching.v3.ExtensionWithMatcher", "extension_config: "+inner, joinNonEmpty(fields))
	}
	pick := func(value, action string) string { return matcherRule(matcherIs(matcherHeader("pick"), value), action) }
	always := func(action string) string { return "{on_no_match: {action: " + action + "}}" }
	guard := extension("guard", "filters.http.rbac.v3.RBAC", "rules: {}")
	discovered := writeFile(t, "filter.yaml", `resources: [{"@type": type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig, `+mark("dynamic", "request")[1:]+"]")

	up := u.cluster(h2)
	up.filters = []string{wrap("late", extension("c", "filters.http.composite.v3.Composite"),
		"xds_matcher: "+mapping(matcherList(pick("upstream", execute("typed_config: "+mark("upstream", "request"))))))}
	p := startProxy(t, gateway(listener{
		filters: []string{
			wrap("guard", guard, "matcher: {matcher_tree: {input: "+matcherHeader("stranger")+", exact_match_map: {map: {a: {matcher: {matcher_list: {matchers: ["+
				pick("none", skip)+"]}}}}}}, on_no_match: {matcher: "+mapping(matcherList(matcherRule("{not_matcher: "+matcherIs(matcherHeader("stranger"), "a")+"}", skip)))+"}}"),
			extension("choice", "filters.http.composite.v3.Composite",
				"named_filter_chains: {pair: {typed_config: "+list(mark("first", "request"), mark("second", "request"))+"}}",
				"matcher: "+mapping(matcherList(
					pick("one", execute("typed_config: "+mark("one", "request"))),
					pick("chain", execute("filter_chain: {typed_config: "+list(mark("a", "request"), mark("b", "request"))+"}")),
					pick("named", execute("filter_chain_name: pair")),
					pick("never", execute("typed_config: "+guard, "sample_percent: {default_value: {numerator: 0}}")),
					pick("dynamic", execute("dynamic_config: {name: dynamic, config_discovery: {config_source: {path_config_source: {path: "+strconv.Quote(discovered)+
						"}}, type_urls: [type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation]}}"))))),
			wrap("reply", mark("reply", "response", "response_trailers"), "xds_matcher: "+mapping(matcherList(
				matcherRule(matcherIs(matcherHTTPInput("ResponseHeader", "header_name: x-start"), "skip"), skip),
				matcherRule(matcherIs(matcherHTTPInput("ResponseTrailer", "header_name: x-end"), "skip"), skip)))),
		},
		routes: []string{
			matcherRoute("/open", "guard", typed("common.matching.v3.ExtensionWithMatcherPerRoute", "xds_matcher: "+always(skip))),
			matcherRoute("/pair", "choice", typed("filters.http.composite.v3.CompositePerRoute", "matcher: "+always(execute("filter_chain_name: pair")))),
			matcherRoute("/certified", "choice", typed("filters.http.composite.v3.CompositePerRoute", "matcher: "+mapping(
				matcherList(matcherRule(matcherIs(matcherCommonInput("ssl.v3.DnsSanInput"), "trusted"), skip)), "on_no_match: {action: "+execute("typed_config: "+guard)+"}"))),
			matcherRoute("/lost", "choice", typed("filters.http.composite.v3.CompositePerRoute", "matcher: "+always(execute("filter_chain_name: lost")))),
			matcherRoute("/", "", ""),
		},
		manager: matcherStdoutLog("%REQ(pick)% %FILTER_STATE(envoy.extensions.filters.http.composite.matched_actions:PLAIN)%"),
	}, up))
	c := p.client(h2)

	c.get("/", "Stranger", "a").want(t, 403, "RBAC: access denied")
	c.get("/", "Stranger", "a", "Pick", "none").want(t, 200, "ok")
	c.get("/open", "Stranger", "a").want(t, 200, "ok")

	marks := func(path, choice string) string {
		c.get(path, "Pick", choice).want(t, 200, "ok")
		return strings.Join(u.last(t).Header.Values("X-Mark"), ",")
	}
	for choice, want := range map[string]string{
		"none": "", "one": "one", "chain": "a,b", "named": "first,second", "never": "", "dynamic": "dynamic", "upstream": "upstream",
	} {
		wantEqual(t, "marks of "+choice, marks("/", choice), want)
	}
	wantEqual(t, "marks by the route's matcher", marks("/pair", "one"), "first,second")
	c.get("/lost").want(t, 500, "")
	c.get("/certified").want(t, 403, "RBAC: access denied")
	wantEqual(t, "delegations", p.stat("http.in.composite.filter_delegation_success"), 6)
	wantEqual(t, "failed delegations", p.stat("http.in.composite.filter_delegation_error"), 1)
	p.stdout.waitLine(t, "one {", "choice", "one")

	for header, want := range map[string]string{"Other": "reply reply", "Start": " ", "End": "reply "} {
		got := c.get("/", header, "skip")
		got.want(t, 200, "ok")
		wantEqual(t, "marks of the response to "+header, got.header.Get("X-Mark")+" "+got.trailer.Get("X-Mark"), want)
	}
}

func TestMatcherPicksCustomResponses(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/slow" {
			<-r.Context().Done()
			return
		}
		status, _ := strconv.Atoi(r.URL.Query().Get("status"))
		w.Header().Set("X-Upstream", "yes")
		w.WriteHeader(status)
		_, _ = io.WriteString(w, "original")
	})
	pages := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/moved" {
			w.Header().Set("Location", "http://pages.test/")
			w.WriteHeader(http.StatusFound)
		}
		_, _ = io.WriteString(w, "page")
	})
	local := func(fields ...string) string {
		return extension("p", "http.custom_response.local_response_policy.v3.LocalResponsePolicy", fields...)
	}
	redirect := func(fields ...string) string {
		return extension("p", "http.custom_response.redirect_policy.v3.RedirectPolicy", fields...)
	}
	on := func(status, action string) string {
		return matcherRule(matcherIs(matcherHTTPInput("ResponseStatusCode"), status), action)
	}
	policies := func(rules ...string) string { return "custom_response_matcher: " + mapping(matcherList(rules...)) }
	const filter = "filters.http.custom_response.v3.CustomResponse"
	shut := typed("filters.http.rbac.v3.RBACPerRoute", "rbac: {rules: {}}")
	secret := newSecret()
	p := startProxy(t, bootstrap{
		secrets:  []string{staticToken("token", inline(secret))},
		clusters: []cluster{u.cluster(h1), {name: "pages", endpoints: []string{pages.address()}}},
		listeners: []listener{{
			filters: []string{
				extension("rbac", "filters.http.rbac.v3.RBAC"),
				extension("custom", filter, policies(
					on("404", local("body: "+inline("gone"), "status_code: 410", "response_code_details: replaced", "response_headers_to_add: [{header: {key: x-why, value: lost}}]")),
					on("409", local(`body_format: {text_format: "<p>%REQ(name)%</p>"}`, "response_headers_to_add: [{header: {key: Content-Type, value: text/html}}]")),
					matcherRule("{and_matcher: {predicate: "+list(matcherIs(matcherHTTPInput("ResponseLocalReply"), "true"), matcherIs(matcherHTTPInput("ResponseStatusCodeClass"), "4xx"))+"}}",
						local(`body_format: {json_format: {error: "%LOCAL_REPLY_BODY%"}}`, "preserve_response_code_details: true")),
					on("500", redirect("uri: http://pages.test/500#top", "status_code: 299",
						"request_headers_to_add: [{header: {key: x-for, value: error}}]", "response_headers_to_add: [{header: {key: x-why, value: broken}}]")),
					on("501", redirect("uri: http://pages.test/shut")),
					on("429", redirect("uri: http://pages.test/moved")),
					on("502", redirect("uri: http://nowhere.test/")),
					matcherRule(matcherCEL("response.code >= 503"), redirect("redirect_action: {host_redirect: pages.test, strip_query: true}")))),
				injector("{name: token}"),
			},
			virtualHosts: []string{
				mapping("name: pages", "domains: [pages.test]", "typed_per_filter_config: {inject: "+
					`{"@type": type.googleapis.com/envoy.config.route.v3.FilterConfig, disabled: true}}`,
					"routes: "+list(matcherRoute("/shut", "rbac", shut), "{match: {prefix: /}, route: {cluster: pages, internal_redirect_policy: {}}}")),
				mapping("name: app", `domains: ["127.0.0.1:*"]`, "request_headers_to_add: [{header: {key: x-app-key, value: k}}]",
					"typed_per_filter_config: {custom: "+typed(filter, policies(on("418", local("body: "+inline("host"))), on("419", local("body: "+inline("host")))))+"}",
					"routes: "+list(
						matcherRoute("/own", "custom", typed(filter, policies(on("418", local("body: "+inline("route")))))),
						matcherRoute("/shut", "rbac", shut),
						"{match: {prefix: /slow}, route: {cluster: up, timeout: 0.02s}}",
						matcherRoute("/", "", ""))),
			},
			manager: matcherStdoutLog("%REQ(:PATH)% %RESPONSE_CODE% %RESPONSE_CODE_DETAILS%"),
		}},
	}.String())

	for _, via := range []protocol{h1, h2} {
		c := p.client(via)
		c.get("/?status=200").want(t, 200, "original")
		c.get("/?status=403").want(t, 403, "original")
		wantContains(t, "the first destination's header", u.last(t).Header.Get("Authorization"), secret)

		gone := c.get("/?status=404")
		gone.want(t, 410, "gone")
		wantEqual(t, "headers", gone.header.Get("X-Why")+" "+gone.header.Get("Content-Type")+" "+gone.header.Get("X-Upstream"), "lost text/plain ")
		page := c.get("/?status=409", "Name", "<b>")
		page.want(t, 409, "<p>&lt;b&gt;</p>")
		wantEqual(t, "content types", strings.Join(page.header.Values("Content-Type"), ","), "text/html")
		denied := c.get("/shut")
		wantEqual(t, "an earlier filter's reply", denied.header.Get("Content-Type")+" "+strings.TrimSpace(denied.body), `application/json {"error":"RBAC: access denied"}`)

		c.get("/own?status=418").want(t, 418, "route")
		c.get("/own?status=419").want(t, 419, "host")
		c.get("/own?status=404").want(t, 410, "gone")

		broken := c.do(c.request(http.MethodPost, "/?status=500", strings.NewReader("data")))
		broken.want(t, 299, "page")
		wantEqual(t, "added header", broken.header.Get("X-Why"), "broken")
		asked := pages.last(t)
		wantEqual(t, "the second request", strings.Join([]string{asked.Method, asked.Host, asked.RequestURI, asked.Header.Get("X-For")}, " "), "GET pages.test /500 error")
		wantEqual(t, "what was added for the first destination", asked.Header.Get("Authorization")+asked.Header.Get("X-App-Key"), "")

		c.get("/?status=501").want(t, 501, "RBAC: access denied")
		c.get("/?status=429").want(t, 429, "page")
		c.get("/?status=502").want(t, 502, "original")
		c.get("/slow?a").want(t, 504, "page")
		wantEqual(t, "the path after a timeout", pages.last(t).RequestURI, "/slow")
	}
	wantEqual(t, "redirects without a route", p.stat("http.in.custom_response_redirect_no_route"), 2)
	p.stdout.waitLine(t, "/?status=404 410 replaced")
	p.stdout.waitLine(t, "/shut 403 rbac_access_denied_matched_policy[none]")
}

func TestMatcherKeepsTheSafeguardsOfFiltersThatItMoves(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, nil)
	const customType = "filters.http.custom_response.v3.CustomResponse"
	custom := extension("custom", customType, "custom_response_matcher: "+mapping(matcherList(matcherRule(
		matcherIs(matcherHTTPInput("ResponseStatusCode"), "401"),
		extension("p", "http.custom_response.local_response_policy.v3.LocalResponsePolicy", "body: "+inline("log in"))))))
	discovered := writeFile(t, "filter.yaml", `resources: [{"@type": type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig, `+custom[1:]+"]")
	jwt := func(header string) string {
		keys := fmt.Sprintf(`{"keys": [{"kty": "oct", "k": %q}]}`, base64.RawURLEncoding.EncodeToString([]byte(newSecret())))
		return extension("jwt", "filters.http.jwt_authn.v3.JwtAuthentication",
			"providers: {idp: {local_jwks: "+inline(keys)+", claim_to_headers: [{header_name: "+header+", claim_name: sub}]}}",
			"rules: [{match: {prefix: /}, requires: {provider_name: idp}}]")
	}
	onPath := func(path, action string) string {
		return mapping(matcherList(matcherRule(matcherIs(matcherHeader(":path"), path), action)))
	}
	c := startProxy(t, gateway(listener{filters: []string{
		extension("skipped", "common.matching.v3.ExtensionWithMatcher", "extension_config: "+jwt("x-user"),
			"xds_matcher: "+onPath("/open", extension("skip", "filters.common.matcher.action.v3.SkipFilter"))),
		extension("unchosen", "filters.http.composite.v3.Composite",
			"matcher: "+onPath("/admin", extension("run", "filters.http.composite.v3.ExecuteFilterAction", "typed_config: "+jwt("x-admin")))),
		"{name: custom, config_discovery: {config_source: {path_config_source: {path: " + strconv.Quote(discovered) +
			"}}, type_urls: [type.googleapis.com/envoy.extensions." + customType + "]}}",
	}}, u.cluster(h1))).client(h1)

	c.get("/open", "X-User", "forged", "X-Admin", "forged").want(t, 200, "ok")
	wantEqual(t, "claims upstream", u.last(t).Header.Get("X-User")+u.last(t).Header.Get("X-Admin"), "")
	c.do(c.request(http.MethodHead, "/", nil)).want(t, 401, "")
	c.get("/").want(t, 401, "log in")
}

func TestMatcherRefusesFiltersThatCouldNotRun(t *testing.T) {
	t.Parallel()
	wrap := func(inner, action string) string {
		return extension("w", "common.matching.v3.ExtensionWithMatcher", "extension_config: "+inner, "xds_matcher: {on_no_match: {action: "+action+"}}")
	}
	execute := func(fields ...string) string {
		return extension("run", "filters.http.composite.v3.ExecuteFilterAction", fields...)
	}
	rbac, composite := extension("r", "filters.http.rbac.v3.RBAC"), extension("c", "filters.http.composite.v3.Composite")
	config := gateway(listener{filters: []string{
		wrap(rbac, execute("typed_config: "+rbac)),
		wrap(composite, execute("filter_chain_name: lost")),
		wrap(composite, execute()),
		wrap(composite, execute("typed_config: "+extension("r", "filters.http.router.v3.Router"))),
		wrap(composite, execute("typed_config: "+extension("r", "filters.http.custom_response.v3.CustomResponse"))),
		extension("custom", "filters.http.custom_response.v3.CustomResponse", "custom_response_matcher: {on_no_match: {action: "+
			extension("p", "http.custom_response.redirect_policy.v3.RedirectPolicy", "uri: /relative")+"}}"),
	}}, cluster{endpoints: []string{closedAddress(t)}})
	output, err := sendling(t, "--mode", "validate", "-c", writeFile(t, "config.yaml", config)).CombinedOutput()
	wantEqual(t, "it is refused", err != nil, true)
	wantContains(t, "the errors", string(output), "only the composite filter executes filters", `no filter chain is named "lost"`, "one filter or one chain",
		"Router cannot stand within", "CustomResponse cannot stand within", "not an absolute http or https URL")
}
