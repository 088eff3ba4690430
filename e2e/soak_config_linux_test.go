package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"strings"
)

const (
	// soakAccessLine starts each line of the proxies' access logs.
	soakAccessLine = "access "
	// soakPushedSecrets is how many the gateway has from the token server, each on its own stream.
	soakPushedSecrets = 5

	// soakQuickRetry is the fields of an envoy_grpc service. The default back-off would make a round last minutes.
	soakQuickRetry = "retry_policy: {retry_back_off: {base_interval: 0.05s, max_interval: 0.3s}}"
	// soakConnectTimeout, like every timeout here, outlasts a freeze.
	soakConnectTimeout = "connect_timeout: 60s"
)

func (s *soak) tokenServerFile() string {
	oauth2 := mapping("url: http://"+s.addresses[soakIdentityProvider]+"/token", "connection: {timeout: 60s}",
		"client: {id: "+soakGRPC+", secret: {file: "+soakClientOf(soakGRPC)+".token}}")
	return mapping(
		`listen: "unix://sds.sock"`, "admin: "+strconv.Quote(s.addresses[soakTokenServer]),
		"secrets: "+mapping(
			"identity: {certificate: {cert: {file: gateway.pem}}}",
			"roots: {ca_bundle: {file: ca.pem}}",
			"client-secret: {file: "+soakClientOf(soakHTTP2)+".token}",
			"grpc-token: {refresh: 0.5s, oauth2: "+oauth2+"}",
			"tunnel-token: {file: tunnel.token}"),
		fmt.Sprintf(`grants: [{to: {uid: %d}, secrets: ["*"]}]`, os.Geteuid()))
}

// soakPushed returns the SdsSecretConfig of one of the token server's secrets.
func soakPushed(name string) string {
	return mapping("name: "+name, "sds_config: "+mapping("resource_api_version: V3", "initial_fetch_timeout: 0s",
		"api_config_source: {api_type: GRPC, transport_api_version: V3, grpc_services: [{envoy_grpc: {cluster_name: sds, "+soakQuickRetry+"}}]}"))
}

// soakMutualTLS returns the gateway's side of TLS with a peer.
func soakMutualTLS(peer string, protocols ...string) string {
	return "common_tls_context: " + mapping(
		"alpn_protocols: "+list(protocols...),
		"tls_certificate_sds_secret_configs: "+list(soakPushed("identity")),
		"combined_validation_context: "+mapping(
			"default_validation_context: {match_typed_subject_alt_names: [{san_type: DNS, matcher: {exact: "+peer+"}}]}",
			"validation_context_sds_secret_config: "+soakPushed("roots")))
}

// clusterOf returns a plain cluster that is named after its one endpoint.
func (s *soak) clusterOf(peer string) cluster {
	return cluster{name: peer, endpoints: []string{s.addresses[peer]}, fields: soakConnectTimeout}
}

func (s *soak) jwtFilter(rule string) []string {
	uri := `http_uri: {uri: "http://idp.test/keys", cluster: ` + soakIdentityProvider + ", timeout: 60s}"
	return []string{extension("jwt", "filters.http.jwt_authn.v3.JwtAuthentication",
		"providers: {idp: "+mapping("issuer: idp", "claim_to_headers: [{header_name: x-subject, claim_name: sub}]",
			"remote_jwks: "+mapping(uri, "cache_duration: 1s", "async_fetch: {failed_refetch_duration: 0.2s}"))+"}",
		"rules: "+list("{match: "+rule+", requires: "+needsIDP+"}", "{match: {prefix: /}, requires: "+needsIDP+"}"))}
}

// soakAccessLog also asks for the header that held the client's JWT, which must not show it.
func soakAccessLog(fields string) string {
	return "access_log: " + list(extension("log", "access_loggers.stream.v3.StdoutAccessLog",
		"log_format: {text_format_source: "+inline(soakAccessLine+fields+" %RESPONSE_CODE% %REQ(authorization)%\n")+"}"))
}

// bootstrapFields have a proxy wait for all that it needs, and collect its garbage while the file "pressure" holds 1.
func (s *soak) bootstrapFields() string {
	s.write("pressure", "0")
	const monitor = "envoy.resource_monitors.injected_resource"
	return joinNonEmpty([]string{
		`bootstrap_extensions: [{name: credentials, typed_config: {"@type": type.googleapis.com/sendling.bootstrap.v1.Credentials, require_all_before_ready: true}}]`,
		"overload_manager: " + mapping("refresh_interval: 0.1s",
			"resource_monitors: "+list(extension(monitor, "resource_monitors.injected_resource.v3.InjectedResourceConfig", "filename: "+s.folder.path("pressure"))),
			"actions: "+list(mapping("name: envoy.overload_actions.shrink_heap", "triggers: [{name: "+monitor+", threshold: {value: 0.5}}]",
				`typed_config: {"@type": type.googleapis.com/envoy.config.overload.v3.ShrinkHeapConfig, timer_interval: 1s, max_unfreed_memory_bytes: 0}`))),
	})
}

func (s *soak) terminatorBootstrap() string {
	file := func(name string) string { return "{filename: " + s.folder.path(name) + "}" }
	hosts := []string{`{name: probe, domains: ["*"], routes: [{match: {path: /version}, direct_response: {status: 200}}]}`}
	for _, upstream := range []string{soakEcho, soakSteady} {
		hosts = append(hosts, mapping("name: "+upstream, "domains: "+list(strconv.Quote(s.addresses[upstream])),
			"routes: [{match: {connect_matcher: {}}, route: {cluster: "+upstream+", upgrade_configs: [{upgrade_type: CONNECT, connect_config: {}}]}}]"))
	}
	return bootstrap{
		listeners: []listener{{
			tls: "require_client_certificate: true, common_tls_context: " + mapping("alpn_protocols: [h2]",
				"tls_certificates: "+list(mapping("certificate_chain: "+file("terminator.pem"), "private_key: "+file("terminator.pem"))),
				"validation_context: {trusted_ca: "+file("ca.pem")+"}"),
			manager:      "codec_type: HTTP2, upgrade_configs: [{upgrade_type: CONNECT}], " + soakAccessLog("%REQ(:METHOD)% %DOWNSTREAM_PEER_SUBJECT% %REQ(x-subject)%"),
			filters:      s.jwtFilter("{connect_matcher: {}}"),
			virtualHosts: hosts,
		}},
		clusters: []cluster{s.clusterOf(soakEcho), s.clusterOf(soakSteady), s.clusterOf(soakIdentityProvider)},
		fields:   s.bootstrapFields(),
	}.String()
}

func (s *soak) gatewayBootstrap() string {
	xds := s.clusterOf(soakControlPlane)
	xds.protocol, xds.tls, xds.filters = h2, soakMutualTLS(soakControlPlane, "h2"), bearerInjector("{name: "+soakControlPlane+"}")
	sds := cluster{name: "sds", endpoints: []string{s.folder.path("sds.sock")}, protocol: h2, fields: soakConnectTimeout}
	var secrets []string
	for _, audience := range []string{soakControlPlane, soakHTTP1} {
		secrets = append(secrets, staticToken(audience, "{filename: "+s.folder.path(audience+".token")+"}"))
	}
	return bootstrap{
		clusters: []cluster{xds, sds, s.clusterOf(soakIdentityProvider)},
		secrets:  secrets,
		fields:   adsThrough("{envoy_grpc: {cluster_name: "+soakControlPlane+", "+soakQuickRetry+"}}") + ", " + s.bootstrapFields(),
	}.String()
}

// soakResources is the gateway's discovered configuration.
type soakResources struct {
	http     listener
	routes   []string
	clusters []cluster
}

// goodResources differ in each generation, so that a push replaces the listener, the routes and every cluster.
func (s *soak) goodResources() (r soakResources) {
	generation := s.plane.generation
	r.http = listener{
		tls:     "require_client_certificate: true, " + soakMutualTLS("client", "h2", "http/1.1"),
		manager: "server_name: " + soakServerName(generation) + ", " + soakAccessLog("%UPSTREAM_CLUSTER%"),
		filters: s.jwtFilter("{path: /version}"),
	}
	r.routes = []string{"{match: {path: /version}, direct_response: {status: 200, body: " + inline(strconv.Itoa(generation)) + "}}"}
	timeout := fmt.Sprintf("connect_timeout: %ds", 60+generation)
	oauth2 := extension("oauth2", "http.injected_credentials.oauth2.v3.OAuth2", "token_fetch_retry_interval: 1s",
		`token_endpoint: {uri: "http://idp.test/token", cluster: `+soakIdentityProvider+", timeout: 60s}",
		"client_credentials: "+mapping("client_id: "+soakHTTP2, "client_secret: "+soakPushed("client-secret")))
	for _, c := range []cluster{
		{name: soakHTTP1, protocol: h1, tls: soakMutualTLS(soakHTTP1, "http/1.1"), filters: bearerInjector("{name: " + soakHTTP1 + "}")},
		{name: soakHTTP2, protocol: h2, tls: soakMutualTLS(soakHTTP2, "h2"), filters: []string{injectorOf("overwrite: true", oauth2)}},
		{name: soakGRPC, protocol: h2, tls: soakMutualTLS(soakGRPC, "h2"), filters: bearerInjector(soakPushed("grpc-token"))},
	} {
		c.endpoints, c.fields = []string{s.addresses[c.name]}, timeout
		r.clusters = append(r.clusters, c)
		r.routes = append(r.routes, "{match: {prefix: /"+c.name+"}, route: {cluster: "+c.name+", timeout: 0s}}")
	}
	hbone := "transport_socket: " + mapping("name: hbone", "typed_config: "+mapping(`"@type": type.googleapis.com/sendling.hbone.v1.Upstream`,
		"peer_address: "+strconv.Quote(s.terminator.address("in")), "peer_identities: "+list(strconv.Quote(soakIdentity("terminator"))),
		"certificate: "+soakPushed("identity"), "ca_bundle: "+soakPushed("roots"), "bearer_token: "+soakPushed("tunnel-token"), "pool: {idle_timeout: 0.5s}"))
	for _, upstream := range []string{soakEcho, soakSteady} {
		r.clusters = append(r.clusters, cluster{name: upstream, endpoints: []string{s.addresses[upstream]}, fields: timeout + ", " + hbone})
	}
	// This one is removed by the next push, and must leave nothing behind.
	r.clusters = append(r.clusters, cluster{name: fmt.Sprint("passing-", generation), tls: soakMutualTLS(soakHTTP1), filters: bearerInjector(soakPushed("grpc-token"))})
	return r
}

func soakServerName(generation int) string { return fmt.Sprint("listener-", generation) }

// badResources have a mistake in the listener, the routes and a cluster, each beside a change that the load would notice.
func (s *soak) badResources() soakResources {
	r := s.goodResources()
	r.http.filters = jwtFilter("{provider_name: absent}")
	r.routes = []string{"{match: {prefix: /}, route: {cluster: " + soakHTTP2 + "}}", `{match: {safe_regex: {regex: "("}}, direct_response: {status: 500}}`}
	r.clusters[0].endpoints, r.clusters[0].tls = r.clusters[1].endpoints, soakMutualTLS(soakHTTP2, "http/1.1")
	r.clusters[0].fields += ", lb_policy: MAGLEV, maglev_lb_config: {table_size: 65536}"
	return r
}

func (s *soak) publish(r soakResources) (version string) {
	resources := []string{r.http.withRDS("routes", modeADS.source("initial_fetch_timeout: 0s")).resource(), routesResource("routes", r.routes...)}
	for _, upstream := range []string{soakEcho, soakSteady} {
		tcpProxy := extension("tcp", "filters.network.tcp_proxy.v3.TcpProxy", "stat_prefix: "+upstream, "cluster: "+upstream)
		resources = append(resources, listener{name: upstream, network: tcpProxy}.resource())
	}
	for _, c := range r.clusters {
		// Pools empty soon after the load stops, so that there is a state of rest to compare.
		const explicit = "explicit_http_config:"
		resources = append(resources, strings.Replace(c.resource(), explicit, "common_http_protocol_options: {idle_timeout: 0.5s}, "+explicit, 1))
	}
	s.plane.Version, s.plane.Resources = strconv.Itoa(s.nextGeneration()), resources
	s.writePlane()
	return s.plane.Version
}

func (s *soak) writePlane() { s.write("plane.json", string(must(json.Marshal(&s.plane))(s.t))) }
