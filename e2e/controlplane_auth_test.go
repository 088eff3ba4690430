package e2e

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"net/http"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/sendling/sendling/internal/devca"
)

// neverAgain is an envoy_grpc service whose back-off runs to years, so that within a test
// nothing but a new credential brings its stream back.
const neverAgain = "{envoy_grpc: {cluster_name: xds, retry_policy: {retry_back_off: {base_interval: 315360000s}}}}"

// adsThrough returns dynamic_resources with ADS on a GrpcService.
func adsThrough(service string) string {
	source := modeADS.source("initial_fetch_timeout: 0s")
	return "dynamic_resources: " + mapping("ads_config: {api_type: GRPC, grpc_services: ["+service+"]}", "lds_config: "+source, "cds_config: "+source)
}

func bearerInjector(secret string) []string {
	return []string{injector(secret, `header_value_prefix: "Bearer "`)}
}

// pushVersion sets a snapshot whose route tells its version.
func pushVersion(plane *controlPlane, up *upstream, version string) {
	plane.set(version, listener{}.withRDS("routes", modeADS.source()).resource(), up.cluster(h1).resource(), routesResource("routes",
		"{match: {path: /version}, direct_response: {status: 200, body: "+inline(version)+"}}", "{match: {prefix: /}, route: {cluster: up}}"))
}

func waitServing(t *testing.T, c *client, version string) {
	t.Helper()
	eventually(t, "version "+version+" is serving", func() bool { return c.get("/version").body == version })
}

// tokenDelivery is a way to give a proxy its control plane's token.
type tokenDelivery struct {
	bootstrap bootstrap
	give      func(token string)
	// attempts is a counter of the proxy's attempts to connect.
	attempts string
}

func tokenOverSDS(t *testing.T, plane *controlPlane, service string) tokenDelivery {
	sds, xds := startSDS(t), plane.cluster(modeADS)
	xds.filters = bearerInjector(fromSDS("plane-token"))
	return tokenDelivery{
		bootstrap: bootstrap{clusters: []cluster{xds, sds.cluster()}, fields: adsThrough(service)},
		give:      func(token string) { sds.pushToken("plane-token", token) },
		attempts:  "cluster.xds.credential_injector.injected",
	}
}

func tokenInFile(t *testing.T, plane *controlPlane, service string) tokenDelivery {
	file, xds := writeFile(t, "token", ""), plane.cluster(modeADS)
	xds.filters = bearerInjector("{name: plane-token}")
	return tokenDelivery{
		bootstrap: bootstrap{clusters: []cluster{xds}, secrets: []string{staticToken("plane-token", "{filename: "+file+"}")}, fields: adsThrough(service)},
		give:      func(token string) { swapFile(t, file, token+"\n") },
		attempts:  "cluster.xds.credential_injector.injected",
	}
}

// tokenInFileBasedMetadata has no use for a service: google_grpc's back-off cannot be configured.
func tokenInFileBasedMetadata(t *testing.T, plane *controlPlane, _ string) tokenDelivery {
	const plugin = "envoy.grpc_credentials.file_based_metadata"
	file := writeFile(t, "token", "")
	service := "{google_grpc: " + mapping(`target_uri: "unix://`+plane.address+`"`, "stat_prefix: plane", "credentials_factory_name: "+plugin,
		"call_credentials: [{from_plugin: "+mapping("name: "+plugin, "typed_config: "+mapping(
			`"@type": type.googleapis.com/envoy.config.grpc_credential.v3.FileBasedMetadataConfig`,
			"secret_data: {filename: "+file+"}", `header_prefix: "Bearer "`))+"}]") + "}"
	return tokenDelivery{
		bootstrap: bootstrap{fields: adsThrough(service)},
		give:      func(token string) { swapFile(t, file, token+"\n") },
		attempts:  "grpc.plane.streams_total",
	}
}

func swapFile(t *testing.T, name, content string) {
	t.Helper()
	if err := cmp.Or(os.WriteFile(name+".new", []byte(content), 0o600), os.Rename(name+".new", name)); err != nil {
		t.Fatal(err)
	}
}

func TestTheControlPlaneRestartsWantingANewToken(t *testing.T) {
	t.Parallel()
	for name, deliver := range map[string]func(*testing.T, *controlPlane, string) tokenDelivery{
		"sds": tokenOverSDS, "file": tokenInFile, "google_grpc": tokenInFileBasedMetadata,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			plane, up := startControlPlane(t), startUpstream(t, nil)
			delivery, token := deliver(t, plane, neverAgain), newSecret()
			delivery.give(token)
			plane.demandToken(token)
			pushVersion(plane, up, "0")
			p := startProxy(t, delivery.bootstrap.String())
			c := p.client(h1)
			traffic := startLoad(t, []*client{c}, []string{"/"})

			for round, tokenFirst := range []bool{false, true, false} {
				version, token := strconv.Itoa(round+1), newSecret()
				plane.stop()
				p.waitStat("control_plane.connected_state", 0)
				plane.demandToken(token)
				pushVersion(plane, up, version)
				if !tokenFirst {
					plane.start()
				}
				traffic.await(t, 20)
				attempts, given := p.stat(delivery.attempts), time.Now()
				delivery.give(token)
				if tokenFirst {
					eventually(t, "the proxy has tried the absent server", func() bool { return p.stat(delivery.attempts) > attempts+1 })
					plane.start()
				}
				waitServing(t, c, version)
				t.Logf("version %s served %v after its token (token before the server: %t)", version, time.Since(given), tokenFirst)
				traffic.await(t, 20)
			}
			wantEqual(t, "locked_out", p.stat("control_plane.locked_out"), 0)
		})
	}
}

func TestAnAccessTokenAndInitialMetadataReachTheControlPlane(t *testing.T) {
	t.Parallel()
	plane, token, key := startControlPlaneWith(t, controlPlaneOptions{loopback: true}), newSecret(), newSecret()
	plane.demandToken(token)
	pushVersion(plane, startUpstream(t, nil), "1")
	p := startProxy(t, bootstrap{fields: adsThrough(mapping(
		"google_grpc: "+mapping(`target_uri: "`+plane.address+`"`, "stat_prefix: plane", "call_credentials: [{access_token: "+token+"}]"),
		"initial_metadata: [{key: x-api-key, value: "+key+"}]"))}.String())
	p.client(h1).get("/").want(t, http.StatusOK, "ok")
	wantEqual(t, "x-api-key", strings.Join(plane.admitted()[0].Get("x-api-key"), ","), key)
}

// mutualTLSToPlane returns a bootstrap whose ADS cluster has its certificate from SDS.
func mutualTLSToPlane(plane *controlPlane, sds *sdsServer, ca *devca.CA, service string, sdsFields ...string) string {
	xds := plane.cluster(modeADS)
	xds.tls = "common_tls_context: " + mapping(
		"tls_certificate_sds_secret_configs: "+list(fromSDS("identity", sdsFields...)), "validation_context: {trusted_ca: "+inline(ca.PEM())+"}")
	return bootstrap{clusters: []cluster{xds, sds.cluster()}, fields: adsThrough(service)}.String()
}

func TestADSWaitsOutAnOutageOfItsSDSServer(t *testing.T) {
	t.Parallel()
	ca, sds := newCA(t, "ca"), startSDS(t)
	sds.pushCertificate("identity", issue(t, ca, "proxy"))
	sds.stop()
	plane := startControlPlaneWith(t, controlPlaneOptions{tls: serverTLS(issue(t, ca, "plane"), ca)})
	pushVersion(plane, startUpstream(t, nil), "1")
	p := launchProxy(t, mutualTLSToPlane(plane, sds, ca, neverAgain, "initial_fetch_timeout: 0.1s"))
	p.waitLog("locked out", `cluster "xds" cannot be called without certificate "identity"`)
	wantEqual(t, "/ready", p.admin("/ready").status, http.StatusServiceUnavailable)

	sds.start()
	p.waitReady()
	p.client(h1).get("/").want(t, http.StatusOK, "ok")
	wantEqual(t, "locked_out", p.stat("control_plane.locked_out"), 0)
}

func TestTheControlPlaneWantsANewClientCertificate(t *testing.T) {
	t.Parallel()
	ca, nextCA, sds, up := newCA(t, "ca"), newCA(t, "next"), startSDS(t), startUpstream(t, nil)
	first, served := issue(t, ca, "proxy"), issue(t, ca, "plane")
	sds.pushCertificate("identity", first)
	plane := startControlPlaneWith(t, controlPlaneOptions{tls: serverTLS(served, ca)})
	pushVersion(plane, up, "1")
	p := startProxy(t, mutualTLSToPlane(plane, sds, ca, "{envoy_grpc: {cluster_name: xds}}"))
	c := p.client(h1)

	plane.stop()
	plane.options.tls = serverTLS(served, nextCA)
	pushVersion(plane, up, "2")
	plane.start()
	p.waitLog("locked out", `rejected certificate "identity" (expires at `+first.TLS.Leaf.NotAfter.UTC().Format(time.RFC3339), "TLS alert")
	c.get("/version").want(t, http.StatusOK, "1")

	sds.pushCertificate("identity", issue(t, nextCA, "proxy"))
	waitServing(t, c, "2")
}

func TestALockoutIsReported(t *testing.T) {
	forEachMode(t, func(t *testing.T, mode xdsMode) {
		const expiry = 1_000_000_000
		stale := newSecret() + "." + base64.RawURLEncoding.EncodeToString(fmt.Appendf(nil, `{"exp":%d}`, expiry)) + ".c2ln"
		plane, up, file := startControlPlane(t), startUpstream(t, nil), writeFile(t, "token", stale)
		plane.set("1", listener{}.resource(), up.cluster(h1).resource())
		config := plane.bootstrap(mode)
		config.clusters[0].filters = bearerInjector("{name: plane-token}")
		config.secrets = []string{staticToken("plane-token", "{filename: "+file+"}")}
		p := startProxy(t, config.String())

		fresh := newSecret()
		plane.demandToken(fresh)
		plane.restart()
		const report = `cluster "xds" rejected token "plane-token" (expired at 2001-09-09T01:46:40Z)`
		p.waitStat("control_plane.locked_out", 1)
		wantEqual(t, "credential_expiry", p.stat("control_plane.credential_expiry"), expiry)
		wantEqual(t, "the token's gauge", p.stat("control_plane.credential.plane-token.rejected"), 1)
		wantContains(t, "/control_plane", p.admin("/control_plane").body, report)
		p.waitLog(report)
		eventually(t, "the token is refused again", func() bool { return plane.refusals() > 2 })
		p.client(h1).get("/").want(t, http.StatusOK, "ok")

		swapFile(t, file, fresh)
		p.waitLog(`no longer locked out of cluster "xds"`)
		p.waitStat("control_plane.locked_out", 0)
		wantEqual(t, "reports in the log", strings.Count(p.stderr.String(), report), 1)
		wantEqual(t, "the admin port still reports it", strings.Contains(p.admin("/control_plane").body, report), false)
	}, modeADS, modeDelta, modeREST)
}

func planeOAuth2(endpointCluster string) []string {
	return []string{injectorOf("overwrite: true", extension("oauth2", "http.injected_credentials.oauth2.v3.OAuth2",
		"token_endpoint: {uri: idp/token, timeout: 60s, cluster: "+endpointCluster+"}", "scopes: [read, write]",
		"client_credentials: {client_id: gateway, client_secret: {name: client-secret}}"))}
}

func TestALockoutNamesAFetchedTokenAndNotItsClientSecret(t *testing.T) {
	t.Parallel()
	idp := &tokenEndpoint{t: t, socket: socketPath(t), clientSecret: newSecret(), life: time.Hour}
	idp.start()
	plane := startControlPlane(t)
	plane.demandToken(newSecret())
	config := plane.bootstrap(modeADS, cluster{name: "idp", endpoints: []string{idp.socket}})
	config.clusters[0].filters = planeOAuth2("idp")
	config.secrets = []string{staticToken("client-secret", inline(idp.clientSecret))}
	p := launchProxy(t, config.String())
	line := p.stderr.waitLine(t, `cluster "xds" rejected token "oauth2 token of gateway from idp/token" (expires at `)
	wantEqual(t, "the client secret is blamed", strings.Contains(line, "client-secret"), false)
}

func TestACycleIsAStartUpError(t *testing.T) {
	t.Parallel()
	tests := map[string]struct {
		xds, sds []string
		want     string
	}{
		"a secret over ADS": {xds: bearerInjector("{name: t, sds_config: {ads: {}}}"),
			want: `ADS comes through cluster "xds", and cluster "xds" needs secret "t" over ADS`},
		"a secret from its own server": {sds: bearerInjector(fromSDS("t")),
			want: `cluster "sds" needs secret "t" through cluster "sds"`},
		"a token endpoint behind its injector": {xds: planeOAuth2("xds"),
			want: `cluster "xds" needs secret "oauth2 token of gateway from idp/token" through cluster "xds"`},
		"a token endpoint from CDS": {xds: planeOAuth2("idp"),
			want: `through cluster "idp", which only CDS can deliver, and CDS comes over ADS`},
		"a longer ring": {xds: bearerInjector(fromSDS("t")), sds: bearerInjector("{name: u, sds_config: {ads: {}}}"),
			want: `ADS comes through cluster "xds", and cluster "xds" needs secret "t" through cluster "sds", and cluster "sds" needs secret "u" over ADS`},
	}
	for name, tt := range tests {
		t.Run(name, func(t *testing.T) {
			nowhere := []string{socketPath(t)}
			config := bootstrap{
				clusters: []cluster{{name: "xds", endpoints: nowhere, protocol: h2, filters: tt.xds}, {name: "sds", endpoints: nowhere, protocol: h2, filters: tt.sds}},
				secrets:  []string{staticToken("client-secret", inline(newSecret()))},
				fields:   modeADS.dynamicResources(),
			}
			cmd := sendling(t, "--mode", "validate", "-c", writeFile(t, "envoy.yaml", config.String()))
			out, _ := cmd.CombinedOutput()
			wantEqual(t, "exit code", cmd.ProcessState.ExitCode(), 1)
			wantContains(t, "the error", string(out), "envoy.yaml:", "this is a cycle", tt.want, "get this from a file")
		})
	}
}
