//go:build unix

package e2e

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"go.yaml.in/yaml/v3"
)

// These replay what the programs that launch Envoy pass to it and ask of it.

// spawnExactly adds no flag to args.
func spawnExactly(t *testing.T, args ...string) *proxy {
	t.Helper()
	p := &proxy{t: t, cmd: sendling(t, args...), exited: make(chan struct{})}
	p.cmd.Stdout, p.cmd.Stderr = &p.stdout, &p.stderr
	if err := p.cmd.Start(); err != nil {
		t.Fatal(err)
	}
	go func() {
		_ = p.cmd.Wait()
		close(p.exited)
	}()
	t.Cleanup(p.stopAndInspect)
	return p
}

// launchExactly is spawnExactly, and finds the admin port in the log.
func launchExactly(t *testing.T, args ...string) *proxy {
	t.Helper()
	p := spawnExactly(t, args...)
	eventually(t, "the admin port is bound", func() bool {
		if p.hasExited() {
			t.Fatal("the proxy exited at once")
		}
		found := regexp.MustCompile(`admin address: ([\d.:]+)`).FindStringSubmatch(p.stderr.String())
		if found != nil {
			p.adminURL = "http://" + found[1]
		}
		return found != nil
	})
	return p
}

// adminCommand posts to the admin port.
func (p *proxy) adminCommand(path string) reply {
	p.t.Helper()
	c := &client{t: p.t, base: p.adminURL, http: &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}}
	return c.do(c.request(http.MethodPost, path, nil))
}

func decodePage[T any](t *testing.T, text string) (page T) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &page); err != nil {
		t.Fatalf("%v in:\n%s", err, text)
	}
	return page
}

// isAskedToClose makes one request on a connection of its own.
func isAskedToClose(t *testing.T, address string) bool {
	t.Helper()
	c := newClient(t, address, h1, nil)
	resp := must(c.http.Do(c.request(http.MethodGet, "/", nil)))(t)
	defer resp.Body.Close()
	wantEqual(t, "status", resp.StatusCode, http.StatusOK)
	return resp.Close
}

func withoutAdmin(bootstrap string) string {
	return strings.Replace(bootstrap, "admin: {address: "+socketAddress("127.0.0.1:0")+"},", "", 1)
}

func TestLaunchedByPilotAgent(t *testing.T) {
	t.Parallel()
	plane, u := startControlPlane(t), startUpstream(t, nil)
	b := plane.bootstrap(modeDeltaADS)
	b.fields += ", field_of_a_newer_envoy: 1"
	p := launchExactly(t, "-c", writeFile(t, "envoy-rev.json", b.String()), "--drain-time-s", "45", "--drain-strategy", "immediate",
		"--local-address-ip-version", "v4", "--file-flush-interval-msec", "1000", "--disable-hot-restart", "--allow-unknown-static-fields",
		"--log-format", "%Y-%m-%dT%T.%fZ\t%l\tenvoy %n %g:%#\t%v\tthread=%t", "-l", "warning", "--component-log-level", "misc:error,admin:info",
		"--concurrency", "2", "--skip-deprecated-logs", "--file-flush-min-size-kb", "64")
	const updates = `/stats?usedonly&filter=^(cluster_manager\.cds|listener_manager\.lds)\.(update_success|update_rejected)$`
	const workers = `/stats?usedonly&filter=^(server\.state|listener_manager\.workers_started)`
	p.admin(updates).want(t, 200, "")
	wantContains(t, "the state", p.admin(workers).body, "server.state: 2\n")

	inbound := strings.Replace(listener{}.resource(), "name: in,", "name: in, traffic_direction: INBOUND,", 1)
	plane.set("1", inbound, listener{name: "out"}.resource(), u.cluster(h1).resource())
	eventually(t, "the workers have started", func() bool {
		return p.admin(workers).body == "listener_manager.workers_started: 1\nserver.state: 0\n"
	})
	p.admin(updates).want(t, 200, "cluster_manager.cds.update_success: 1\nlistener_manager.lds.update_success: 1\n")
	if log := p.stderr.String(); !regexp.MustCompile(`(?m)^[-\d]{10}T[:.\d]{15}Z\tinfo\tenvoy admin \S+:\d+\tadmin address: \S+\tthread=\d+$`).MatchString(log) ||
		strings.Contains(log, "starting workers") {
		t.Errorf("the log has the wrong format or levels:\n%s", log)
	}

	p.adminCommand("/drain_listeners?inboundonly&graceful").want(t, 200, "OK\n")
	wantEqual(t, "an inbound client is asked to close", isAskedToClose(t, p.address("in")), true)
	wantEqual(t, "an outbound client is asked to close", isAskedToClose(t, p.address("out")), false)
	p.admin("/ready").want(t, 200, "LIVE\n")
	active := p.admin("/stats?usedonly&filter=downstream_cx_active$").body
	wantContains(t, "the connections", active, "listener.127.0.0.1_0.downstream_cx_active: ")
	wantEqual(t, "colons", strings.Count(active, ":"), strings.Count(active, "\n"))
}

func TestLaunchedByFuncE(t *testing.T) {
	t.Parallel()
	u, addressFile := startUpstream(t, nil), filepath.Join(t.TempDir(), "admin-address.txt")
	p := launchExactly(t, "--config-path="+writeFile(t, "envoy.yaml", withoutAdmin(gateway(listener{}, u.cluster(h1)))),
		"--config-yaml", "admin: {address: "+socketAddress("127.0.0.1:0")+"}", "--admin-address-path", addressFile, "--", "--run-id", "20260102")
	wantEqual(t, "the address", "http://"+string(must(os.ReadFile(addressFile))(t)), p.adminURL)
	p.waitLog("starting main dispatch loop")
	p.waitLog("all dependencies initialized. starting workers")
	p.waitReady()
	wantContains(t, "the dump", p.admin("/config_dump?include_eds").body, "envoy.admin.v3.EndpointsConfigDump", `"static_endpoint_configs"`)

	type status struct {
		Address struct {
			Socket struct {
				Port int `json:"port_value"`
			} `json:"socket_address"`
		} `json:"local_address"`
	}
	listeners := decodePage[map[string][]status](t, p.admin("/listeners?format=json").body)["listener_statuses"]
	newClient(t, fmt.Sprint("127.0.0.1:", listeners[0].Address.Socket.Port), h1, nil).get("/").want(t, 200, "ok")
}

func TestLaunchedByEnvoyGateway(t *testing.T) {
	t.Parallel()
	plane, u := startControlPlane(t), startUpstream(t, nil)
	nameless := strings.Replace(plane.bootstrap(modeDeltaADS).String(), "node: {id: test, cluster: test},", "", 1)
	p := launchExactly(t, "--service-cluster default/eg", "--service-node envoy-0", "--config-yaml "+nameless, "--log-level info",
		"--cpuset-threads", "--drain-strategy immediate", "--drain-time-s 60", "--component-log-level upstream:debug,wasm:trace")
	const connections = `//stats?filter=^listener\..*\.downstream_cx_active$&format=json`
	openConnections := func() (sum int) {
		stats := decodePage[struct {
			Stats []struct {
				Name  string
				Value int
			}
		}](t, p.admin(connections).body).Stats
		if len(stats) == 0 {
			t.Fatal("the list of statistics is empty")
		}
		for _, stat := range stats {
			if !strings.Contains(stat.Name, "admin") {
				sum += stat.Value
			}
		}
		return sum
	}
	wantEqual(t, "connections before any listener", openConnections(), 0)

	plane.set("1", listener{}.resource(), u.cluster(h1).resource())
	p.waitReady()
	wantContains(t, "/server_info", p.admin("/server_info").body,
		`"id": "envoy-0"`, `"cluster": "default/eg"`, `"user_agent_name": "envoy"`, `"drain_time": "60s"`, `"drain_strategy": "Immediate"`, `"state": "LIVE"`)
	c := p.client(h1)
	c.get("/").want(t, 200, "ok")
	wantEqual(t, "connections", openConnections(), 1)

	p.adminCommand("/healthcheck/fail").want(t, 200, "OK\n")
	p.admin("/ready").want(t, 503, "DRAINING\n")
	wantEqual(t, "server.state and server.live", fmt.Sprint(p.stat("server.state"), p.stat("server.live")), "1 0")
	c.get("/").want(t, 200, "ok")
	eventually(t, "no connection is left", func() bool { return openConnections() == 0 })

	p.adminCommand("/healthcheck/ok").want(t, 200, "OK\n")
	p.admin("/ready").want(t, 200, "LIVE\n")
	wantEqual(t, "a client is asked to close", isAskedToClose(t, p.address("in")), false)
}

func TestLaunchedByConsul(t *testing.T) {
	t.Parallel()
	version := sendling(t, "--version")
	version.Args[0] = "envoy"
	if output := must(version.Output())(t); !regexp.MustCompile(`^\nenvoy  version: [0-9a-f]{40}/1\.36\.5/\w+/RELEASE/Sendling(-[^/\s]+)?\n\n$`).Match(output) {
		t.Errorf("--version printed %q", output)
	}

	pipe := filepath.Join(t.TempDir(), "envoy-bootstrap.json")
	if err := syscall.Mkfifo(pipe, 0o600); err != nil {
		t.Fatal(err)
	}
	plane, u, token := startControlPlaneWith(t, controlPlaneOptions{loopback: true}), startUpstream(t, nil), newSecret()
	billing := u.cluster(h1)
	billing.name = "billing.default.dc1.internal.0a1b.consul"
	plane.set("1", listener{routes: []string{"{match: {prefix: /}, route: {cluster: " + billing.name + "}}"}}.resource(), billing.resource())
	statsd, datagrams := statsDatagrams(t, "udp", "127.0.0.1:0")
	written, text := make(chan error, 1), launcherConsulBootstrap(t, plane.address, token, statsd)
	go func() { written <- os.WriteFile(pipe, text, 0o600) }()
	p := launchExactly(t, "--config-path", pipe, "--disable-hot-restart")
	wantEqual(t, "writing the pipe", receive(t, "the pipe is read", written), nil)
	p.waitReady()
	wantEqual(t, "the ACL token", strings.Join(plane.admitted()[0].Get("x-consul-token"), ","), token)
	wantNoSecret(t, "the dump", p.admin("/config_dump").body)
	p.client(h1).get("/").want(t, 200, "ok")
	newClient(t, p.address("envoy_ready_listener"), h1, nil).get("/ready").want(t, 200, "LIVE\n")
	wantContains(t, "the metrics", p.admin("/stats/prometheus").body,
		`envoy_cluster_upstream_rq_total{consul_destination_service="billing",consul_source_service="web",envoy_cluster_name="`+billing.name+`"} 1`)
	datagrams.waitLine(t, "envoy.cluster.upstream_rq_total:1|c|#", "consul.destination.service:billing")
}

// launcherConsulBootstrap has the shape of Consul's, whose licence keeps its own files out of the corpus.
func launcherConsulBootstrap(t *testing.T, agent, token, statsd string) []byte {
	admin := reservedAddress(t)
	static := func(name, address, fields string) string {
		return mapping("name: "+name, "type: STATIC", "connect_timeout: 1s", "ignore_health_on_host_removal: false", fields,
			"loadAssignment: {clusterName: "+name+", endpoints: [{lbEndpoints: [{endpoint: {address: "+socketAddress(address)+"}}]}]}")
	}
	ready := listener{name: "envoy_ready_listener", routes: []string{"{match: {path: /ready}, route: {cluster: self_admin, prefix_rewrite: /ready}}"}}
	const fromADS = "{ads: {}, initial_fetch_timeout: 0s, resource_api_version: V3}"
	var tree map[string]any
	if err := yaml.Unmarshal([]byte(mapping(
		"admin: {access_log_path: /dev/null, address: "+socketAddress(admin)+"}",
		"node: {cluster: web, id: web-sidecar-proxy, metadata: {namespace: default, partition: default}}",
		"layered_runtime: {layers: [{name: base, static_layer: {re2.max_program_size.error_level: 1048576}}]}",
		"static_resources: "+mapping("listeners: "+list(ready.String()),
			"clusters: "+list(static("local_agent", agent, "http2_protocol_options: {}"), static("self_admin", admin, "http_protocol_options: {}"))),
		"stats_flush_interval: 0.1s", "stats_sinks: "+list(statsSink("DogStatsdSink", statsd, "max_bytes_per_datagram: 8000")),
		`stats_config: {use_all_default_tags: true, stats_tags: [{tag_name: consul.source.service, fixed_value: web},
			{tag_name: consul.destination.service, regex: '^cluster\.(([^.]+)(?:\.[^.]+){4}\.consul\.)'}]}`,
		"dynamic_resources: "+mapping("lds_config: "+fromADS, "cds_config: "+fromADS, `ads_config: {api_type: DELTA_GRPC, transport_api_version: V3,
			grpc_services: {envoy_grpc: {cluster_name: local_agent}, initial_metadata: [{key: x-consul-token, value: `+token+`}]}}`),
	)), &tree); err != nil {
		t.Fatal(err)
	}
	return must(json.Marshal(tree))(t)
}

func TestLaunchedByConsulDataplane(t *testing.T) {
	t.Parallel()
	plane, u := startControlPlane(t), startUpstream(t, nil)
	plane.set("1", listener{}.resource(), u.cluster(h1).resource())
	b := plane.bootstrap(modeDeltaADS)
	b.secrets = []string{staticToken("acl", inline(newSecret()))}
	p := launchExactly(t, "--config-yaml", b.String(), "--log-format",
		`{"@timestamp":"%Y-%m-%dT%T.%fZ%z","@module":"envoy.%n","@level":"%l","@message":"%j","thread":%t}`, "--log-level", "trace", "--disable-hot-restart")
	p.waitReady()
	address := p.address("in")
	for _, page := range []string{"/config_dump?include_eds", "/server_info"} {
		wantNoSecret(t, page, p.admin(page).body)
	}
	p.adminCommand("/drain_listeners?inboundonly&graceful&skip_exit").want(t, 200, "OK\n")
	p.admin("/quitquitquit").want(t, 405, "Method GET not allowed, POST required.\n")
	p.client(h1).get("/").want(t, 200, "ok")

	// An open connection does not hold the exit up.
	defer must(net.Dial("tcp", address))(t).Close()
	p.adminCommand("/quitquitquit").want(t, 200, "OK\n")
	receive(t, "the exit", p.exited)
	for line := range strings.Lines(p.stderr.String()) {
		wantContains(t, "a line of the log", fmt.Sprint(decodePage[map[string]any](t, line)["@module"]), "envoy.")
	}
}
