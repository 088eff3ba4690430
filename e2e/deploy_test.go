package e2e

import (
	"crypto/tls"
	"fmt"
	"net/http"
	"os/exec"
	"regexp"
	"strings"
	"testing"
)

func TestDeployTheEgressUnitIsSoundAndConfined(t *testing.T) {
	t.Parallel()
	analyze := needRunProgram(t, "systemd-analyze")
	text := strings.ReplaceAll(packagingFile(t, "deploy/sendling-egress.service"), "/usr/local/bin/sendling", must(buildSendling())(t))
	unit := writeFile(t, "sendling-egress.service", text)
	// A misspelt setting is only a warning. Those about the host's own units are not ours.
	if said := packagingRun(t, exec.Command(analyze, "verify", unit)); strings.Contains(said, "sendling-egress") {
		t.Error(said)
	}
	// The scale ends at 100.
	packagingRun(t, exec.Command(analyze, "security", "--offline=true", "--threshold=20", unit))
}

func TestDeployAlertsFireOnlyWhenTheyShould(t *testing.T) {
	t.Parallel()
	promtool := needRunProgram(t, "promtool")
	packagingRun(t, exec.Command(promtool, "check", "rules", "../deploy/prometheus/alerts.yaml"))
	packagingRun(t, exec.Command(promtool, "test", "rules", "../deploy/prometheus/alerts_test.yaml"))
}

// deployStatusPort returns a client of the port of --readiness-address or --metrics-address.
func deployStatusPort(p *proxy, name string) *client {
	return newClient(p.t, packagingMatch(p.t, `address: (\S+)`, p.stderr.waitLine(p.t, name+" address: ")), h1, nil)
}

func TestDeployAlertsNameMetricsThatAreExported(t *testing.T) {
	t.Parallel()
	files, idp := newEgressFolder(t), startIssuer(t, "idp")
	leaf := issue(t, files.ca, "client")
	idp.publishKey("1")
	idp.failures.Store(1 << 20)
	server := newTokenDaemon(t, "tls.pem", string(leaf.CertPEM)+string(leaf.KeyPEM)).start(
		"secrets: {client: {certificate: {cert: {file: tls.pem}}}}", "grants: [{to: {uid: ME}, secrets: [client]}]",
		fmt.Sprintf(`jwt_providers: {ci: {issuer: "https://idp.test", audiences: [sds], jwks_url: "http://%s/"}}`, idp.address()))
	p := launchProxy(t, "{}", "--metrics-address", "127.0.0.1:0", "-c", files.configure(
		fmt.Sprintf(`secrets: {token: {file: token}, client: {sds: {address: "unix://%s"}}}`, server.socket()),
		fmt.Sprintf(`callers: {ci: {jwt: {issuer: "https://idp.test", audience: egress, subject: ci, jwks_url: "http://%s/"}}}`, idp.address()),
		fmt.Sprintf(`upstreams: [{host: %q, bearer: token, client_cert: {secret: client}}]`, closedAddress(t))))
	p.waitStat("server.key_sets_stale", 1)
	server.waitMetric("envoy_token_server_key_sets_stale 1")
	idp.failures.Store(0)
	server.waitMetric("envoy_token_server_key_sets_stale 0")
	p.waitStat("server.key_sets_stale", 0)
	expires := must(tls.X509KeyPair(leaf.CertPEM, leaf.KeyPEM))(t).Leaf.NotAfter
	p.waitStat("sds.client.expiry_timestamp_seconds", int(expires.Unix()))

	exported := deployStatusPort(p, "metrics").get("/metrics").body + server.admin("/metrics").body
	names := regexp.MustCompile(`\b(envoy|sendling)_\w+`).FindAllString(
		regexp.MustCompile(`secret:\S+`).ReplaceAllString(packagingFile(t, "deploy/prometheus/alerts.yaml"), ""), -1)
	wantEqual(t, "the alerts name metrics", len(names) > 0, true)
	for _, name := range names {
		if !regexp.MustCompile(`(?m)^` + name + `[ {]|[{,]` + name + `="`).MatchString(exported) {
			t.Errorf("%s is neither a metric nor a label", name)
		}
	}
}

func TestDeployAlertsFollowASecretFromSDSUntilItIsRemoved(t *testing.T) {
	t.Parallel()
	const secrets = "secrets: {api: {file: token}, other: {file: token}}"
	files := newEgressFolder(t)
	server := newTokenDaemon(t, "token", newSecret()).start(secrets, "grants: [{to: {uid: ME}, secrets: [api]}]")
	p := startProxy(t, "{}", "-c", files.configure(
		fmt.Sprintf(`secrets: {api: {sds: {address: "unix://%s"}}}`, server.socket()),
		fmt.Sprintf(`upstreams: [{host: %q, bearer: api}]`, closedAddress(t))))
	p.waitStat("server.secrets_missing", 0)

	server.configure(secrets, "grants: [{to: {uid: ME}, secrets: [other]}]")
	p.waitStat("server.secrets_missing", 1)
	server.stop()
	p.waitStat("control_plane.connected_state", 0)

	files.configure("upstreams: [{host: api.test}]")
	p.waitStat("control_plane.connected_state", 1)
	p.waitStat("server.secrets_missing", 0)
	p.waitStat("sds.api.expiry_timestamp_seconds", -1)
}

func TestDeployStatusPortsHaveOnePageEach(t *testing.T) {
	t.Parallel()
	files := newEgressFolder(t)
	p := startProxy(t, "{}", "-c", files.configure("upstreams: [{host: api.test}]"), "--readiness-address", "127.0.0.1:0", "--metrics-address", "127.0.0.1:0")
	files.configure("upstreams: [{host: other.test}]")
	p.waitLog("configuration reloaded")
	for name, page := range map[string]string{"readiness": "/healthz/ready", "metrics": "/metrics"} {
		port := deployStatusPort(p, name)
		wantEqual(t, page, port.get(page).status, http.StatusOK)
		wantEqual(t, "/config_dump", port.get("/config_dump").status, http.StatusNotFound)
		wantEqual(t, "/quitquitquit", port.do(port.request(http.MethodPost, "/quitquitquit", nil)).status, http.StatusNotFound)
	}

	const own = `bootstrap_extensions: [{name: ports, typed_config: {"@type": type.googleapis.com/sendling.bootstrap.v1.StatusPorts}}]`
	for want, args := range map[string][]string{
		"write an IP address and a port": {"{}", "--metrics-address", "15020"},
		"a port of its own":              {"{}", "--metrics-address", "127.0.0.1:1", "--readiness-address", "127.0.0.1:1"},
		"has StatusPorts already":        {own, "--metrics-address", "127.0.0.1:0"},
	} {
		said, err := sendling(t, append([]string{"--mode", "validate", "--config-yaml"}, args...)...).CombinedOutput()
		wantEqual(t, "it is refused", err != nil, true)
		wantContains(t, "the error", string(said), want)
	}
}
