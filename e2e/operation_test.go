package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
)

// stdoutLog returns the field for an access log on standard output.
func stdoutLog(format string) string {
	return "access_log: " + list(extension("log", "access_loggers.stream.v3.StdoutAccessLog",
		"log_format: {text_format_source: "+inline(format+"\n")+"}"))
}

// run returns what the binary printed, and its exit code.
func run(t *testing.T, args ...string) (string, int) {
	t.Helper()
	cmd := sendling(t, args...)
	output, _ := cmd.CombinedOutput()
	return string(output), cmd.ProcessState.ExitCode()
}

func validate(t *testing.T, name, bootstrap string) (string, int) {
	t.Helper()
	return run(t, "--mode", "validate", "-c", writeFile(t, name, bootstrap))
}

func TestTheDemosCurlLineWorks(t *testing.T) {
	t.Parallel()
	var stdout output
	cmd := sendling(t, "demo")
	cmd.Stdout = &stdout
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	defer func() {
		_ = cmd.Process.Signal(os.Interrupt)
		wantEqual(t, "exit", cmd.Wait(), nil)
	}()
	curl := regexp.MustCompile(`curl http://(\S+)(/\S+) -H 'Authorization: (.*)'`).FindStringSubmatch(stdout.waitLine(t, "curl", "Bearer"))
	wantContains(t, "the reply", newClient(t, curl[1], h1, nil).get(curl[2], "Authorization", curl[3]).body, `"upstream":"billing"`)
}

func TestOneRunShowsEveryError(t *testing.T) {
	t.Parallel()
	output, code := validate(t, "envoy.yaml", `static_resources:
  listeners:
  - name: egress
    address: {socket_address: {address: 127.0.0.1, port_value: 0}}
    filter_chains:
    - filters:
      - name: http
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: in
          route_config:
            virtual_hosts:
            - name: all
              domains: "*"
              routes:
              - match: {prefix: /}
                route: {cluster: biling}
          http_filters:
          - name: lua
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
          - name: router
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
  - name: billing
    conect_timeout: 1s
    dns_refresh_rate: 250ms
    lb_policy: cluster_provided
`)
	wantEqual(t, "exit code", code, 1)
	want := [][]string{
		{`envoy.yaml:17: listener "egress": filter_chains[0].filters[0].typed_config.route_config.virtual_hosts[0].routes[0].route.cluster: `, "biling"},
		{`envoy.yaml:20: listener "egress": filter_chains[0].filters[0].typed_config.http_filters[0].typed_config: `, "Lua", "is_optional"},
		{`envoy.yaml:27: cluster "billing": conect_timeout: `, "connect_timeout"},
		{`envoy.yaml:28: cluster "billing": dns_refresh_rate: `, "0.25s"},
		{`envoy.yaml:29: cluster "billing": lb_policy: `, "ORIGINAL_DST", "ROUND_ROBIN"},
	}
	lines := strings.Split(strings.TrimSpace(output), "\n")
	if len(lines) != len(want) {
		t.Fatalf("got %d lines, want %d:\n%s", len(lines), len(want), output)
	}
	for i, parts := range want {
		wantContains(t, fmt.Sprint("error ", i+1), lines[i], parts...)
	}
}

func TestValidateBindsNothingButServeReportsATakenPort(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, nil)
	config := writeFile(t, "envoy.yaml", gateway(listener{address: u.address()}, u.cluster(h1)))

	output, code := run(t, "-c", config, "--mode", "validate")
	wantEqual(t, "validate", fmt.Sprint(code, " ", output), "0 configuration '"+config+"' OK\n")

	output, code = run(t, "-c", config)
	wantEqual(t, "exit code", code, 1)
	wantContains(t, "the error", output, `listener "in"`, "cannot listen on "+u.address(), "choose another address")
}

func TestCommandLineMistakes(t *testing.T) {
	t.Parallel()
	for want, args := range map[string][]string{
		"pass -c FILE":           nil,
		"unknown flag: --config": {"--config", "x"},
		"missing.yaml":           {"-c", "missing.yaml"},
		"use serve or validate":  {"--config-yaml", "{}", "--mode", "check"},
		"warning":                {"--config-yaml", "{}", "-l", "loud"},
	} {
		output, code := run(t, args...)
		wantEqual(t, fmt.Sprint("exit code of ", args), code, 1)
		wantContains(t, fmt.Sprint("output of ", args), output, want)
	}
}

func TestFlagsAndAdminPages(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, nil)
	p := startProxy(t, gateway(listener{manager: "record_route_resolution_stats: true"}), "--concurrency", "1",
		"--config-yaml", "static_resources: {clusters: "+list(u.cluster(h1).String())+"}")
	p.client(h1).get("/").want(t, 200, "ok")

	p.admin("/ready").want(t, 200, "LIVE\n")
	wantEqual(t, "concurrency", p.stat("server.concurrency"), 1)
	wantContains(t, "/stats/prometheus", p.admin("/stats/prometheus").body,
		"# TYPE envoy_cluster_upstream_rq_total counter", `envoy_cluster_upstream_rq_total{envoy_cluster_name="up"} 1`)
	wantContains(t, "/config_notes", p.admin("/config_notes").body, "record_route_resolution_stats: left out")

	var dump struct {
		Configs []struct {
			Type string `json:"@type"`
		}
	}
	if err := json.Unmarshal([]byte(p.admin("/config_dump").body), &dump); err != nil {
		t.Fatal(err)
	}
	wantEqual(t, "sections", strings.ReplaceAll(fmt.Sprint(dump.Configs), "type.googleapis.com/envoy.admin.v3.", ""),
		"[{BootstrapConfigDump} {ClustersConfigDump} {ListenersConfigDump} {ScopedRoutesConfigDump} {RoutesConfigDump} {SecretsConfigDump}]")
}

func TestFileAccessLogIsReopenedOnSIGUSR1(t *testing.T) {
	t.Parallel()
	u, file := startUpstream(t, nil), filepath.Join(t.TempDir(), "access.log")
	p := startProxy(t, gateway(listener{
		manager: "access_log: " + list(extension("log", "access_loggers.file.v3.FileAccessLog", "path: "+strconv.Quote(file))),
	}, u.cluster(h1)))
	c := p.client(h1)
	logged := func(pattern string) bool {
		text, _ := os.ReadFile(file)
		return regexp.MustCompile(pattern).Match(text)
	}

	c.get("/first", "User-Agent", "test", "X-Request-Id", "id", "Host", "a")
	eventually(t, "the request is logged in Envoy's default format", func() bool {
		return logged(`^\[[-\d]{10}T[:\d]{8}\.\d{3}Z\] "GET /first HTTP/1.1" 200 - 0 2 \d+ \d+ "-" "test" "id" "a" "` + u.address() + `"\n$`)
	})

	if err := os.Rename(file, file+".1"); err != nil {
		t.Fatal(err)
	}
	_ = p.cmd.Process.Signal(syscall.SIGUSR1)
	eventually(t, "a new file is written", func() bool {
		c.get("/second")
		return logged("/second")
	})
}

func TestSIGTERMLetsRequestsFinish(t *testing.T) {
	forEachPairing(t, func(t *testing.T, down, up protocol) {
		release := make(chan struct{})
		u := startUpstream(t, finishOn(release))
		p := startProxy(t, gateway(listener{}, u.cluster(up)), "--drain-time-s", "600")
		c, address := p.client(down), p.address("in")
		resp := must(c.http.Do(c.request(http.MethodGet, "/", nil)))(t)
		defer resp.Body.Close()

		_ = p.cmd.Process.Signal(syscall.SIGTERM)
		eventually(t, "new connections are refused", func() bool {
			conn, err := net.Dial("tcp", address)
			return err != nil || conn.Close() != nil
		})
		p.admin("/ready").want(t, 503, "DRAINING\n")
		close(release)
		wantEqual(t, "body", string(must(io.ReadAll(resp.Body))(t)), "finished")
		receive(t, "the exit", p.exited)
	})
}
