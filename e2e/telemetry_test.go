package e2e

import (
	"net/netip"
	"strings"
	"testing"
)

func TestLocalAddressIPVersion(t *testing.T) {
	t.Parallel()
	for _, family := range []string{"v4", "v6"} {
		u := startUpstream(t, nil)
		p := startProxy(t, gateway(listener{manager: "use_remote_address: true"}, u.cluster(h1)), "--local-address-ip-version", family)
		p.client(h1).get("/").want(t, 200, "ok")
		own := must(netip.ParseAddr(u.last(t).Header.Get("x-forwarded-for")))(t)
		wantEqual(t, "x-forwarded-for is IPv6 with "+family, own.Is6(), family == "v6")
		wantContains(t, "/server_info", p.admin("/server_info").body, `"local_address_ip_version": "`+family+`"`)
	}
}

func TestHandshakesAreCountedByVersionAndCipher(t *testing.T) {
	t.Parallel()
	leaf := issue(t, newCA(t, "root"), "localhost")
	config := serverTLS(leaf, nil)
	u := startTLSUpstream(t, config, nil)
	up := u.cluster(h1)
	up.tls = "common_tls_context: {tls_params: {tls_maximum_protocol_version: TLSv1_2, cipher_suites: [ECDHE-ECDSA-AES128-GCM-SHA256]}}"
	p := startProxy(t, gateway(listener{}, up))
	p.client(h1).get("/").want(t, 200, "ok")

	wantEqual(t, "handshakes in TLS 1.2", p.stat("cluster.up.ssl.versions.TLSv1.2"), 1)
	wantContains(t, "/stats/prometheus", p.admin("/stats/prometheus").body,
		`envoy_cluster_ssl_versions{envoy_cluster_name="up",envoy_ssl_version="TLSv1.2"} 1`,
		`envoy_cluster_ssl_ciphers{cipher_suite="ECDHE-ECDSA-AES128-GCM-SHA256",envoy_cluster_name="up"} 1`)
}

func TestRejectedResourceShowsNoSecret(t *testing.T) {
	t.Parallel()
	plane := startControlPlane(t)
	p := launchProxy(t, plane.bootstrap(modeADS).String(), "--config-yaml", `{node: {metadata: {who: "Bearer `+newSecret()+`"}},
layered_runtime: {layers: [{name: base, static_layer: {who: "bearer `+newSecret()+`"}}]}}`)
	const encodedPiece = "2FK3YK3YK3Y"
	plane.set("1", listener{routes: []string{mapping(
		`match: {prefix: /, headers: [{name: x-who, string_match: {exact: "Bearer `+newSecret()+`"}}]}`,
		`request_headers_to_add: [{header: {key: x-api-key, value: "`+newSecret()+`%`+encodedPiece+`%3D"}}]`,
		"direct_response: {status: 200}",
	)}}.resource())
	wantContains(t, "the NACK", plane.waitNack(ldsType, "1"), "between two percent signs")

	wantContains(t, "/config_dump", p.admin("/config_dump").body, "failed_configuration", "x-api-key")
	for _, page := range []string{"/config_dump?include_eds", "/server_info", "/runtime", "/control_plane", "/certs"} {
		wantNoSecret(t, page, strings.ReplaceAll(p.admin(page).body, encodedPiece, secretMark))
	}
}
