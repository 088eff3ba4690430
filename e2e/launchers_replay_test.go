//go:build unix

package e2e

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/sendling/sendling/internal/devca"
)

// These run the launchers' own bootstraps, from the public corpus.

// replayedBootstrap returns a file of the corpus with each address and path in places
// replaced. An address that places lacks fails the test, so that nothing else is ever dialled.
func replayedBootstrap(t *testing.T, name string, places map[string]string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join("../../shared/corpus/bootstrap", name))
	if err != nil && os.Getenv("CI") == "" {
		t.Skipf("the corpus of public bootstraps is absent: %v", err)
	}
	var tree any
	if err := yaml.Unmarshal(must(data, err)(t), &tree); err != nil {
		t.Fatal(err)
	}
	replace := func(old string) string {
		if places[old] == "" {
			t.Fatalf("%s has %s, for which there is no mock", name, old)
		}
		return places[old]
	}
	var walk func(key string, node any) any
	walk = func(key string, node any) any {
		switch node := node.(type) {
		case []any:
			for i := range node {
				node[i] = walk(key, node[i])
			}
		case map[string]any:
			switch key {
			case "socket_address", "socketAddress":
				host, port, _ := net.SplitHostPort(replace(fmt.Sprint(node["address"], ":", node["port_value"])))
				node["address"], node["port_value"] = host, must(strconv.Atoi(port))(t)
			case "pipe", "path_config_source":
				node["path"] = replace(fmt.Sprint(node["path"]))
			default:
				for field := range node {
					node[field] = walk(field, node[field])
				}
				if check, ok := node["health_check_config"].(map[string]any); ok {
					check["port_value"] = node["address"].(map[string]any)["socket_address"].(map[string]any)["port_value"]
				}
			}
		case string:
			if key == "filename" || key == "target_uri" || key == "symlink_root" {
				return replace(node)
			}
		}
		return node
	}
	return string(must(json.Marshal(walk("", tree)))(t))
}

func TestReplayOfSPIRE(t *testing.T) {
	t.Parallel()
	ca, u, agent := newCA(t, "domain"), startUpstream(t, nil), startSDS(t)
	agent.pushTrustDomain("domain.test", ca)
	issueTo := func(name, id string) {
		agent.pushCertificate("spiffe://domain.test/"+name, must(ca.Issue(devca.Subject{URIs: []string{"spiffe://domain.test/" + id}}))(t))
	}
	issueTo("upstream-workload", "upstream-workload")
	issueTo("downstream-workload", "downstream-workload")
	backMutual, backPlain, frontMutual, frontPlain := reservedAddress(t), reservedAddress(t), reservedAddress(t), reservedAddress(t)
	launch := func(side string, places map[string]string) *proxy {
		places["/opt/shared/agent.sock"] = agent.socket
		p := spawnExactly(t, "-l", "debug", "-c", writeFile(t, "envoy.yaml", replayedBootstrap(t, "spire/envoy-sds-v3/conf/"+side+"-envoy/envoy.yaml", places)))
		p.waitLog("starting workers")
		return p
	}
	launch("upstream", map[string]string{"0.0.0.0:8001": backMutual, "0.0.0.0:8002": backPlain, "upstream-socat:8000": u.address()})
	launch("downstream", map[string]string{
		"0.0.0.0:8001": frontMutual, "0.0.0.0:8002": frontPlain, "upstream-proxy:8001": backMutual, "upstream-proxy:8002": backPlain,
	})
	passes := func(address string) bool {
		c := newClient(t, address, h1, nil)
		got, err := c.try(c.request("GET", "/", nil, "connection", "close"))
		return err == nil && got.body == "ok"
	}
	wantEqual(t, "mutual TLS passes", passes(frontMutual), true)
	wantEqual(t, "TLS passes", passes(frontPlain), true)

	issueTo("downstream-workload", "stranger")
	eventually(t, "another identity is refused", func() bool { return !passes(frontMutual) })
	wantEqual(t, "TLS still passes", passes(frontPlain), true)
}

func TestReplayOfFuncE(t *testing.T) {
	t.Parallel()
	places := map[string]string{"127.0.0.1:0": "127.0.0.1:0", "response.txt": writeFile(t, "response.txt", "foo")}
	launch := func(name string) *proxy {
		addressFile := filepath.Join(t.TempDir(), "admin-address.txt")
		p := spawnExactly(t, "-c", writeFile(t, "envoy.yaml", replayedBootstrap(t, name, places)), "--admin-address-path", addressFile, "--", "--run-id", "1")
		eventually(t, "the admin address is written", func() bool {
			address, _ := os.ReadFile(addressFile)
			p.adminURL = "http://" + string(address)
			return len(address) > 0
		})
		p.waitReady()
		wantContains(t, "the dump", p.admin("/config_dump?include_eds").body, "envoy.admin.v3.ListenersConfigDump")
		return p
	}
	newClient(t, launch("func-e/e2e/static-filesystem.yaml").address("main"), h1, nil).get("/").want(t, 200, "foo")
	logging := launch("func-e/internal/envoy/config/testdata/access_log.yaml")
	newClient(t, logging.address("main"), h1, nil).get("/").want(t, 200, "Hello, World!")
	logging.stdout.waitLine(t, `"GET / HTTP/1.1" 200`)
}

// replayEnvoyGateway launches a rendered bootstrap against a control plane that demands mutual TLS, and serves a request.
func replayEnvoyGateway(t *testing.T, name string, places map[string]string) *proxy {
	ca, u := newCA(t, "ca"), startUpstream(t, nil)
	own := issue(t, ca, "envoy")
	plane := startControlPlaneWith(t, controlPlaneOptions{loopback: true, tls: serverTLS(issue(t, ca, "envoy-gateway"), ca)})
	secretFile := func(fields string) string {
		return writeFile(t, "secret.yaml", "resources: "+list(typed("transport_sockets.tls.v3.Secret", fields)))
	}
	places["envoy-gateway:18000"] = plane.address
	places["/sds/xds-certificate.json"] = secretFile(fmt.Sprintf("name: xds_certificate, tls_certificate: {certificate_chain: {filename: %q}, private_key: {filename: %q}}",
		writeFile(t, "tls.crt", string(own.CertPEM)), writeFile(t, "tls.key", string(own.KeyPEM))))
	places["/sds/xds-trusted-ca.json"] = secretFile(fmt.Sprintf(`name: xds_trusted_ca, validation_context: {trusted_ca: {filename: %q},
		match_typed_subject_alt_names: [{san_type: DNS, matcher: {exact: envoy-gateway}}]}`, writeFile(t, "ca.crt", string(ca.PEM()))))
	ready := listener{name: "ready", filters: []string{extension("health", "filters.http.health_check.v3.HealthCheck",
		"pass_through_mode: false", `headers: [{name: ":path", string_match: {exact: /ready}}]`)}}
	plane.set("1", listener{}.resource(), ready.resource(), u.cluster(h1).resource(), endpointsResource("local_cluster", u.address()))

	p := launchExactly(t, "--service-cluster default/eg", "--service-node envoy-0", "--config-yaml "+replayedBootstrap(t, "envoy-gateway/render/"+name, places),
		"--log-level info", "--cpuset-threads", "--drain-strategy immediate", "--drain-time-s 60")
	p.waitReady()
	wantEqual(t, "something was missing at the start", strings.Contains(p.stderr.String(), "starting without"), false)
	p.client(h1).get("/").want(t, 200, "ok")
	return p
}

func TestReplayOfEnvoyGatewayWithPrometheus(t *testing.T) {
	t.Parallel()
	scraped := reservedAddress(t)
	p := replayEnvoyGateway(t, "enable-prometheus.yaml", map[string]string{"127.0.0.1:19000": reservedAddress(t), "0.0.0.0:19001": scraped})
	scraper, kubelet := newClient(t, scraped, h1, nil), newClient(t, p.address("ready"), h1, nil)
	wantContains(t, "the metrics", scraper.get("/stats/prometheus").body, `envoy_cluster_upstream_rq_total{envoy_cluster_name="up"} 1`,
		`envoy_cluster_circuit_breakers_rq_open{envoy_cluster_name="up",priority="default"} 0`)
	wantEqual(t, "another admin page", scraper.get("/config_dump").status, 404)
	wantEqual(t, "the probe", kubelet.get("/ready").status, 200)

	p.adminCommand("/drain_listeners?graceful&skip_exit").want(t, 200, "OK\n")
	p.adminCommand("/healthcheck/fail").want(t, 200, "OK\n")
	wantEqual(t, "the probe at shutdown", kubelet.get("/ready").status, 503)
	wantContains(t, "the connections", p.admin(`//stats?filter=^listener\..*\.downstream_cx_active$&format=json`).body, `downstream_cx_active","value":`)
}

func TestReplayOfEnvoyGatewayWithOpenTelemetry(t *testing.T) {
	t.Parallel()
	collector := startOtelCollector(t)
	p := replayEnvoyGateway(t, "otel-metrics-backendref.yaml",
		map[string]string{"127.0.0.1:19000": "127.0.0.1:0", "otel-collector.monitoring.svc:4317": collector.address})
	p.adminCommand("/quitquitquit").want(t, 200, "OK\n")
	receive(t, "the exit", p.exited)
	wantEqual(t, "requests reported", otelTotal(collector.reports("cluster.upstream_rq_total"), "envoy.cluster_name", "up"), 1)
}
