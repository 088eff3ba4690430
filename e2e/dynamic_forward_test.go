package e2e

import (
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/sendling/sendling/internal/cluster/dns/dnstest"
	"github.com/sendling/sendling/internal/devca"
)

// dynamicRig is a name server, and the DNS cache "names" that asks it and refuses 127.0.0.2.
type dynamicRig struct {
	names *dnstest.Server
	cache string
}

func startDynamicRig(t *testing.T) dynamicRig {
	names := dnstest.Start(t, map[string][]string{"api.test": {"127.0.0.1"}, "other.test": {"127.0.0.1"}, "refused.test": {"127.0.0.2"}})
	resolver := extension("cares", "network.dns_resolver.cares.v3.CaresDnsResolverConfig",
		"resolvers: "+list(socketAddress(names.Address.String())), "dns_resolver_options: {no_default_search_domain: true}")
	return dynamicRig{names, "dns_cache_config: " + mapping("name: names, dns_min_refresh_rate: 1s", "typed_dns_resolver_config: "+resolver,
		"resolved_address_filter: {ranges: [{address_prefix: 127.0.0.2, prefix_len: 32}]}")}
}

// bootstrap has the dynamic forward proxy cluster "up", with more fields.
func (r dynamicRig) bootstrap(l listener, fields string, others ...cluster) string {
	up := mapping("name: up, lb_policy: CLUSTER_PROVIDED", fields,
		"cluster_type: "+extension("envoy.clusters.dynamic_forward_proxy", "clusters.dynamic_forward_proxy.v3.ClusterConfig", r.cache))
	// The harness's clusters all list their endpoints.
	placeholder := cluster{name: "placeholder"}
	return strings.Replace(gateway(l, append(others, placeholder)...), placeholder.String(), up, 1)
}

func (r dynamicRig) filter(fields ...string) string {
	return extension("dfp", "filters.http.dynamic_forward_proxy.v3.FilterConfig", r.cache, joinNonEmpty(fields))
}

func dynamicTLS(ca *devca.CA) string {
	return transportSocket("Upstream", "common_tls_context: {validation_context: {trusted_ca: "+inline(ca.PEM())+"}}")
}

// startDynamicOrigin has a certificate for api.test, and answers with the SNI and the Host's name.
func startDynamicOrigin(t *testing.T) (u *upstream, port string, ca *devca.CA) {
	ca = newCA(t, "origin CA")
	u = startTLSUpstream(t, serverTLS(issue(t, ca, "api.test"), nil), func(w http.ResponseWriter, req *http.Request) {
		name, _, _ := strings.Cut(req.Host, ":")
		_, _ = io.WriteString(w, req.TLS.ServerName+" "+name)
	})
	return u, ":" + portOfUpstream(t, u), ca
}

func wantDynamicFailure(t *testing.T, got reply, text string) {
	t.Helper()
	if got.status != http.StatusServiceUnavailable || !strings.Contains(got.body, text) {
		t.Errorf("got %d %q, want 503 with %q", got.status, got.body, text)
	}
}

func TestDynamicForwardProxyForAnOrdinaryClient(t *testing.T) {
	t.Parallel()
	r, plain := startDynamicRig(t), startUpstream(t, nil)
	_, securePort, ca := startDynamicOrigin(t)
	p := startProxy(t, r.bootstrap(listener{
		manager: "http_protocol_options: {allow_absolute_url: true}",
		routes: []string{
			"{match: {connect_matcher: {}}, route: {cluster: up, upgrade_configs: [{upgrade_type: CONNECT, connect_config: {}}]}}",
			"{match: {prefix: /}, route: {cluster: up}}",
		},
	}, ""))
	via := &http.Transport{Proxy: http.ProxyURL(&url.URL{Scheme: "http", Host: p.address("in")}), TLSClientConfig: &tls.Config{RootCAs: ca.Pool()}}
	defer via.CloseIdleConnections()
	c, plainPort := &client{t: t, http: &http.Client{Transport: via}}, ":"+portOfUpstream(t, plain)

	for _, host := range []string{"api.test", "localhost", "127.0.0.1"} {
		c.get("http://"+host+plainPort).want(t, 200, "ok")
	}
	c.get("https://api.test"+securePort).want(t, 200, "api.test api.test")
	c.get("http://absent.test"+plainPort).want(t, 503, "DNS resolution failure")
	c.get("http://2130706433"+plainPort).want(t, 400, "the destination is neither a host name nor an IP address in its usual form")
	for _, host := range []string{"refused.test", "127.0.0.2", "[::ffff:7f00:2]"} {
		const refusal = "the destination's address is not allowed"
		c.get("http://"+host+plainPort).want(t, 503, refusal)
		dialRaw(t, p.address("in")).send(fmt.Sprintf("CONNECT %s HTTP/1.1\r\nHost: %[1]s\r\n\r\n", host+plainPort)).reply().want(t, 503, refusal)
	}

	r.names.Break()
	const failures = "dns_cache.names.dns_query_failure"
	before := p.stat(failures)
	eventually(t, "a renewal has failed", func() bool {
		c.get("http://api.test"+plainPort).want(t, 200, "ok")
		return p.stat(failures) > before
	})
	via.CloseIdleConnections()
	c.get("https://api.test"+securePort).want(t, 200, "api.test api.test")
	if got := p.admin("/clusters").body; !strings.Contains(got, "hostname::api.test"+plainPort) {
		t.Errorf("/clusters lacks the host:\n%s", got)
	}
}

func TestDynamicForwardProxyFilterRewritesTheHost(t *testing.T) {
	t.Parallel()
	r, fixed := startDynamicRig(t), startUpstream(t, nil)
	_, port, ca := startDynamicOrigin(t)
	route := func(prefix, to, rewrite string) string {
		return mapping("match: {prefix: "+prefix+"}", "route: {cluster: "+to+"}",
			"typed_per_filter_config: {dfp: "+typed("filters.http.dynamic_forward_proxy.v3.PerRouteConfig", rewrite)+"}")
	}
	literal := `host_rewrite_literal: "api.test` + port + `"`
	p := startProxy(t, r.bootstrap(
		listener{filters: []string{r.filter()}, routes: []string{route("/literal", "up", literal), route("/fixed", "fixed", literal), route("/", "up", "host_rewrite_header: x-to")}},
		dynamicTLS(ca), cluster{name: "fixed", endpoints: []string{fixed.address()}}))
	c := p.client(h2)

	c.get("/literal", "Host", "absent.test").want(t, 200, "api.test api.test")
	c.get("/", "Host", "absent.test", "x-to", "api.test"+port).want(t, 200, "api.test api.test")
	c.get("/", "Host", "api.test"+port).want(t, 200, "api.test api.test")
	c.get("/", "Host", "absent.test").want(t, 503, "DNS resolution failure")
	wantDynamicFailure(t, c.get("/", "x-to", "other.test"+port), "TLS")
	if c.get("/fixed", "Host", "absent.test").want(t, 200, "ok"); fixed.last(t).Host != "absent.test" {
		t.Errorf("the host was rewritten to %s for a cluster of another kind", fixed.last(t).Host)
	}
}

func TestDynamicDestinationFromFilterState(t *testing.T) {
	t.Parallel()
	r := startDynamicRig(t)
	origin, port, ca := startDynamicOrigin(t)
	set := extension("set", "filters.http.set_filter_state.v3.Config", "on_request_headers: "+list(
		`{object_key: envoy.upstream.dynamic_host, format_string: {text_format_source: {inline_string: "%REQ(x-to)%"}}}`,
		"{object_key: envoy.upstream.dynamic_port, format_string: {text_format_source: "+inline(port[1:])+"}}"))
	start := func(filter string) *client {
		return startProxy(t, r.bootstrap(listener{
			filters: []string{set, filter},
			routes:  []string{"{match: {prefix: /auto}, route: {cluster: up, auto_host_rewrite: true}}", "{match: {prefix: /}, route: {cluster: up}}"},
		}, dynamicTLS(ca))).client(h1)
	}
	c := start(r.filter("allow_dynamic_host_from_filter_state: true"))
	c.get("/auto", "Host", "absent.test", "x-to", "api.test").want(t, 200, "api.test api.test")
	c.get("/", "Host", "other.test", "x-to", "api.test").want(t, 421, "the request is for another host than its destination")
	start(r.filter()).get("/auto", "Host", "absent.test", "x-to", "api.test").want(t, 503, "DNS resolution failure")
	if seen := origin.seen(); len(seen) != 1 || seen[0].Host != "api.test"+port {
		t.Errorf("the origin saw %v", seen)
	}
}

func TestSNIDynamicForwardProxy(t *testing.T) {
	t.Parallel()
	r := startDynamicRig(t)
	_, port, ca := startDynamicOrigin(t)
	config := r.bootstrap(listener{network: joinNonEmpty([]string{
		extension("sni", "filters.network.sni_dynamic_forward_proxy.v3.FilterConfig", r.cache, "port_value: "+port[1:]),
		extension("tcp", "filters.network.tcp_proxy.v3.TcpProxy", "stat_prefix: in, cluster: up"),
	})}, "")
	inspector := "listener_filters: " + list(extension("inspect", "filters.listener.tls_inspector.v3.TlsInspector"))
	p := startProxy(t, strings.Replace(config, "filter_chains:", inspector+", filter_chains:", 1))
	named := func(name string) *client {
		return newClient(t, p.address("in"), h1, &tls.Config{ServerName: name, RootCAs: ca.Pool()})
	}
	named("api.test").get("/", "Host", "anything").want(t, 200, "api.test anything")
	c := named("refused.test")
	if _, err := c.try(c.request("GET", "/", nil)); err == nil {
		t.Error("a name with a refused address was served")
	}
	p.waitStat("dns_cache.names.dns_address_filter_out", 1)
	p.waitStat("cluster.up.upstream_cx_total", 1)
}

func TestDynamicClusterMustHaveTheAddressFilterOfItsFilters(t *testing.T) {
	t.Parallel()
	r := startDynamicRig(t)
	origin, port, ca := startDynamicOrigin(t)
	// The cluster's cache allows the origin's address, 127.0.0.1.
	strict := strings.NewReplacer("name: names", "name: strict", "127.0.0.2", "127.0.0.1").Replace(r.cache)
	twin := strings.Replace(r.cache, "name: names", "name: twin", 1)

	rewriting := func(cache string) *client {
		return startProxy(t, r.bootstrap(listener{
			filters: []string{extension("dfp", "filters.http.dynamic_forward_proxy.v3.FilterConfig", cache)},
			routes:  []string{`{match: {prefix: /}, route: {cluster: up, host_rewrite_literal: "api.test` + port + `"}}`},
		}, dynamicTLS(ca))).client(h1)
	}
	// The filter sees only the host from before the rewrite.
	rewriting(strict).get("/", "Host", "127.0.0.3").want(t, 503, "the destination's address is not allowed")

	config := r.bootstrap(listener{network: joinNonEmpty([]string{
		extension("sni", "filters.network.sni_dynamic_forward_proxy.v3.FilterConfig", strict, "port_value: "+port[1:]),
		extension("tcp", "filters.network.tcp_proxy.v3.TcpProxy", "stat_prefix: in, cluster: up"),
	})}, "")
	inspector := "listener_filters: " + list(extension("inspect", "filters.listener.tls_inspector.v3.TlsInspector"))
	p := startProxy(t, strings.Replace(config, "filter_chains:", inspector+", filter_chains:", 1))
	c := newClient(t, p.address("in"), h1, &tls.Config{ServerName: "api.test", RootCAs: ca.Pool()})
	if _, err := c.try(c.request("GET", "/", nil)); err == nil {
		t.Fatal("an address that the SNI filter refuses was served")
	}
	p.waitLog("cannot judge what is dialled")
	wantEqual(t, "requests at the origin", len(origin.seen()), 0)

	rewriting(twin).get("/", "Host", "127.0.0.3").want(t, 200, "api.test api.test")
}
