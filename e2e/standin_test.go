//go:build unix

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"
)

func TestFlagsThatAreRefused(t *testing.T) {
	t.Parallel()
	missing := filepath.Join(t.TempDir(), "missing", "file")
	for flag, want := range map[string]string{
		"--restart-epoch 1":               "hot restart",
		"--disable-extensions a/b":        "remove it",
		"--drain-strategy slow":           "use gradual or immediate",
		"--local-address-ip-version v5":   "use v4 or v6",
		"--socket-mode 9":                 "octal",
		"--stats-tag a.b":                 "name:value",
		"--stats-tag le:1":                "clash",
		"--log-format %q":                 `"%q" is not a flag`,
		"--component-log-level http":      "upstream:debug",
		"--log-path " + missing:           "--log-path",
		"--base-id-path " + missing:       "--base-id-path",
		"--admin-address-path " + missing: "--admin-address-path",
	} {
		output, code := run(t, "--mode", "init_only", "--config-yaml", bootstrap{}.String(), flag)
		wantEqual(t, "exit code with "+flag, code, 1)
		wantContains(t, "output with "+flag, output, want)
	}
}

func TestInitOnlyBindsAndExits(t *testing.T) {
	t.Parallel()
	plane, idFile := startControlPlane(t), filepath.Join(t.TempDir(), "base-id")
	output, code := run(t, "--mode", "init_only", "--config-yaml", plane.bootstrap(modeADS).String(), "--base-id", "7", "--base-id-path", idFile,
		"--restart-epoch", "0", "--parent-shutdown-time-s", "60", "--socket-path", "@a", "--socket-mode", "600", "--use-dynamic-base-id",
		"--skip-hot-restart-on-no-parent", "--skip-hot-restart-parent-stats", "--log-format-escaped", "--enable-fine-grain-logging",
		"--enable-mutex-tracing", "--enable-core-dump", "--allow-unknown-fields", "--reject-unknown-dynamic-fields", "--ignore-unknown-dynamic-fields")
	wantEqual(t, "exit code", code, 0)
	wantContains(t, "the log", output, "admin address: 127.0.0.1:")
	wantEqual(t, "the base ID", string(must(os.ReadFile(idFile))(t)), "7")

	_, code = run(t, "--mode", "init_only", "--config-yaml", bootstrap{listeners: []listener{{
		address: startUpstream(t, nil).address(), routes: []string{"{match: {prefix: /}, direct_response: {status: 200}}"},
	}}}.String())
	wantEqual(t, "exit code with a taken port", code, 1)

	output, code = run(t, "--hot-restart-version")
	wantEqual(t, "--hot-restart-version", fmt.Sprint(code, " ", output), "0 disabled\n")
}

func TestLogFileAndLevels(t *testing.T) {
	t.Parallel()
	file := filepath.Join(t.TempDir(), "log")
	p := startProxy(t, bootstrap{}.String(), "--log-path", file, "--log-format", "%n: %v")
	logged := func(text string) bool {
		content, _ := os.ReadFile(file)
		return strings.Contains(string(content), text)
	}
	eventually(t, "the admin address is in the file", func() bool { return logged("admin: admin address: ") })

	p.adminCommand("/logging?admin=off")
	p.adminCommand("/healthcheck/fail")
	wantContains(t, "/logging", p.adminCommand("/logging?admin=info").body, "  admin: info\n", "  main: trace\n")
	p.adminCommand("/healthcheck/ok")
	eventually(t, "what was logged while on is in the file", func() bool { return logged("failed=false") })
	wantEqual(t, "logged while off", logged("failed=true"), false)

	for _, reopen := range []func(){
		func() { p.adminCommand("/reopen_logs").want(t, 200, "OK\n") },
		func() { _ = p.cmd.Process.Signal(syscall.SIGUSR1) },
	} {
		if err := os.Remove(file); err != nil {
			t.Fatal(err)
		}
		reopen()
		eventually(t, "a new file is written", func() bool {
			p.adminCommand("/healthcheck/ok")
			return logged("failed=false")
		})
	}
	wantEqual(t, "standard error", p.stderr.String(), "")
}

func TestAdminPagesOfAStaticProxy(t *testing.T) {
	t.Parallel()
	u, ca := startUpstream(t, nil), newCA(t, "ca")
	p := startProxy(t, bootstrap{
		listeners: []listener{{}, {name: "tls", tls: "common_tls_context: " + mapping(
			inlineCertificate(issue(t, ca, "gateway", "spiffe://example.org/gateway")), "validation_context: {trusted_ca: "+inline(ca.PEM())+"}")}},
		clusters: []cluster{u.cluster(h1)},
		fields:   "layered_runtime: {layers: [{name: base, static_layer: {colour: red}}, {name: admin, admin_layer: {}}]}",
	}.String(), "--stats-tag", "pod:a", "--service-zone", "west")
	p.client(h1).get("/").want(t, 200, "ok")

	wantContains(t, "/server_info", p.admin("/server_info").body, `"id": "test"`, `"zone": "west"`, `"implementation": "Sendling"`)
	wantContains(t, "/certs", p.admin("/certs").body, `"ca_cert": [`+"\n", `"uri": "spiffe://example.org/gateway"`, `"path": "<inline>"`)
	wantContains(t, "/clusters", p.admin("/clusters").body, "up::added_via_api::false\n", "up::"+u.address()+"::health_flags::healthy\n")
	wantContains(t, "/stats/prometheus", p.admin("/stats/prometheus").body, `envoy_server_live{pod="a"} 1`)
	for prefix, names := range map[string][]string{
		"listener.127.0.0.1_0.": {"downstream_cx_total", "downstream_cx_active", "no_filter_chain_match", "ssl.handshake", "ssl.fail_verify_san"},
		"http.in.":              {"downstream_rq_total", "downstream_rq_2xx", "downstream_cx_active", "rq_total", "no_route", "no_cluster"},
		"cluster.up.": {
			"upstream_rq_200", "upstream_rq_2xx", "upstream_rq_retry", "upstream_rq_timeout", "upstream_cx_total", "upstream_cx_connect_fail",
		},
	} {
		for _, name := range names {
			wantEqual(t, prefix+name+" exists", p.stat(prefix+name) >= 0, true)
		}
	}
	p.admin("/control_plane").want(t, 200, "no subscriptions\n")

	p.adminCommand("/runtime_modify?colour=blue").want(t, 200, "OK\n")
	wantContains(t, "/runtime", p.admin("/runtime").body, `"red",`, `"final_value": "blue"`)

	wantEqual(t, "requests", p.stat("cluster.up.upstream_rq_total"), 1)
	p.adminCommand("/reset_counters").want(t, 200, "OK\n")
	wantEqual(t, "requests after the reset", p.stat("cluster.up.upstream_rq_total"), 0)

	c := p.client(h1)
	p.adminCommand("/drain_listeners").want(t, 200, "OK\n")
	if _, err := c.try(c.request("GET", "/", nil)); err == nil {
		t.Error("a drained listener took a new connection")
	}
	p.admin("/ready").want(t, 200, "LIVE\n")
}

func TestAdminPagesOfADiscoveringProxy(t *testing.T) {
	t.Parallel()
	plane, u, source := startControlPlane(t), startUpstream(t, nil), modeADS.source()
	good := []string{
		xdsResource(sdsType, staticToken("token", inline(newSecret()))),
		listener{filters: []string{injectorOf("", extension("generic", "http.injected_credentials.generic.v3.Generic",
			"credential: {name: token, sds_config: "+source+"}"))}}.withRDS("routes", source).resource(),
		routesResource("routes", "{match: {prefix: /}, route: {cluster: up}}"),
		u.cluster(h1).withEDS(source).resource(), endpointsResource("up", u.address()),
	}
	plane.set("first", good...)
	p := startProxy(t, plane.bootstrap(modeADS).String())
	p.client(h1).get("/").want(t, 200, "ok")

	for resource, want := range map[string]string{
		"dynamic_listeners": `"version_info": "first"`, "dynamic_active_clusters": `"version_info": "first"`,
		"dynamic_active_secrets": `"inline_string": "[redacted]"`,
		"dynamic_route_configs":  `"version_info": "first"`, "dynamic_endpoint_configs": `"cluster_name": "up"`,
	} {
		wantContains(t, resource, p.admin("/config_dump?include_eds&resource="+resource).body, want)
	}
	wantContains(t, "/clusters", p.admin("/clusters").body, "up::added_via_api::true\n")
	wantContains(t, "/stats", p.admin("/stats").body,
		"server.uptime: ", "server.concurrency: ", "server.total_connections: 1\n", "control_plane.connected_state: 1\n",
		"listener_manager.listener_added: 1\n", "listener_manager.listener_create_success: 1\n", "listener_manager.listener_create_failure: 0\n",
		"listener_manager.total_listeners_active: 1\n", "listener_manager.total_listeners_warming: 0\n", "listener_manager.total_listeners_draining: 0\n",
		"cluster_manager.cluster_added: 2\n", "cluster_manager.cluster_modified: 0\n", "cluster_manager.cluster_removed: 0\n",
		"cluster_manager.active_clusters: 2\n", "cluster_manager.warming_clusters: 0\n", "cluster.up.membership_healthy: 1\n")
	for _, prefix := range []string{"listener_manager.lds.", "cluster_manager.cds.", "cluster.up.", "http.in.rds.routes.", "sds.token."} {
		wantContains(t, "/stats", p.admin("/stats?filter=^"+prefix).body, prefix+"update_attempt: ", prefix+"update_success: ",
			prefix+"update_rejected: 0\n", prefix+"update_failure: 0\n", prefix+"init_fetch_timeout: 0\n", prefix+`version_text: "first"`)
	}
	wantContains(t, "/stats/prometheus", p.admin("/stats/prometheus").body,
		`envoy_http_rds_update_success{envoy_http_conn_manager_prefix="in",envoy_rds_route_config="routes"} `,
		`envoy_http_downstream_rq_xx{envoy_http_conn_manager_prefix="in",envoy_response_code_class="2"} 1`,
		`envoy_cluster_upstream_rq{envoy_cluster_name="up",envoy_response_code="200"} 1`,
		`envoy_listener_downstream_cx_total{envoy_listener_address="127.0.0.1_0"} 1`)

	bad := listener{name: "bad", address: "nowhere:0", routes: []string{
		`{match: {prefix: /}, route: {cluster: up}, request_headers_to_add: [{header: {key: x-api-key, value: ` + newSecret() + `}}]}`,
	}}
	plane.set("second", append(good, bad.resource())...)
	plane.waitNack(ldsType, "second")
	wantContains(t, "the dump", p.admin("/config_dump?resource=dynamic_listeners&name_regex=bad&mask=error_state").body,
		`"failed_configuration"`, `"value": "[redacted]"`, "is not an IP address")
	wantContains(t, "/control_plane", p.admin("/control_plane").body, "Listener *\n", "  state: connected\n", `  rejected "second": `, `listener "bad"`)
}

func TestFlagsForUnknownDynamicFields(t *testing.T) {
	t.Parallel()
	plane, newer := startControlPlane(t), decodeResource(t, startUpstream(t, nil).cluster(h1).resource())
	newer.ProtoReflect().SetUnknown(protowire.AppendVarint(protowire.AppendTag(nil, 9999, protowire.VarintType), 1))
	plane.setMessages("1", newer)
	for flag, want := range map[string]string{
		"--disable-hot-restart":           "rejected false, noted true",
		"--ignore-unknown-dynamic-fields": "rejected false, noted false",
		"--reject-unknown-dynamic-fields": "rejected true, noted false",
	} {
		p := startProxy(t, plane.bootstrap(modeADS).String(), flag)
		rejected, noted := p.stat("cluster_manager.cds.update_rejected") > 0, strings.Contains(p.admin("/config_notes").body, "9999")
		wantEqual(t, "with "+flag, fmt.Sprintf("rejected %t, noted %t", rejected, noted), want)
	}
}
