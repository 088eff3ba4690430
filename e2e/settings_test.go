//go:build unix

package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestSettingsAllowOnlySomeAdminPaths(t *testing.T) {
	t.Parallel()
	p := launchExactly(t, "--config-yaml", "admin: {allow_paths: [{exact: /ready}, {prefix: /stats}], address: "+socketAddress("127.0.0.1:0")+"}")
	p.waitReady()
	wantEqual(t, "an allowed page", p.admin("/stats/prometheus?usedonly").status, 200)
	for _, path := range []string{"/", "/config_dump", "/ready/waiting", "/stats/../config_dump", "/stats/%2e%2e/config_dump"} {
		wantEqual(t, path, p.admin(path).status, 403)
	}
	wantEqual(t, "a command", p.adminCommand("/quitquitquit").status, 403)
}

func TestSettingsChooseTheLogsFormat(t *testing.T) {
	t.Parallel()
	p := startProxy(t, bootstrap{fields: `application_log_config: {log_format: {json_format: {level: "%l", message: "%j"}}}`}.String())
	p.waitLog(`{"level":"info","message":"starting main dispatch loop"}`)
	p = startProxy(t, bootstrap{fields: `application_log_config: {log_format: {text_format: "<%l> %v"}}`}.String())
	p.waitLog("<info> starting main dispatch loop")
	output, code := validate(t, "envoy.yaml", `application_log_config: {log_format: {json_format: {message: "%v"}}}`)
	wantEqual(t, "exit code", code, 0)
	wantContains(t, "the warning", output, "left out", "application_log_config.log_format", "write %j")
}

func TestSettingsFollowADiskLayer(t *testing.T) {
	t.Parallel()
	folder := t.TempDir()
	publish := func(version, share string) {
		file, link := filepath.Join(folder, version, "envoy", "test", "routing", "canary"), filepath.Join(folder, "new")
		for _, err := range []error{
			os.MkdirAll(filepath.Dir(file), 0o700), os.WriteFile(file, []byte("# a comment\n"+share+"\n"), 0o600),
			os.Symlink(version, link), os.Rename(link, filepath.Join(folder, "current")),
		} {
			wantEqual(t, "publishing", err, nil)
		}
	}
	publish("v1", "100")
	p := startProxy(t, bootstrap{
		listeners: []listener{{routes: []string{
			"{match: {prefix: /, runtime_fraction: {runtime_key: routing.canary, default_value: {numerator: 0}}}, direct_response: {status: 201}}",
			"{match: {prefix: /}, direct_response: {status: 200}}",
		}}},
		fields: "layered_runtime: {layers: [{name: disk, disk_layer: {subdirectory: envoy, append_service_cluster: true, symlink_root: " +
			filepath.Join(folder, "current") + "}}]}",
	}.String())
	c := p.client(h1)
	wantEqual(t, "status", c.get("/").status, 201)

	publish("v2", "{broken")
	p.waitLog("keeps its last values", "routing.canary")
	wantEqual(t, "status after a bad tree", c.get("/").status, 201)

	publish("v2", "0")
	eventually(t, "the new tree applies", func() bool { return c.get("/").status == 200 })
}

func TestSettingsValidationListsRefusalsAndOmissionsTogether(t *testing.T) {
	t.Parallel()
	output, code := validate(t, "envoy.yaml", bootstrap{
		listeners: []listener{{
			filters: []string{extension("lua", "filters.http.lua.v3.Lua")},
			manager: stdoutLog("%NO_SUCH_COMMAND% %UPSTREAM_WIRE_BYTES_SENT%"),
		}},
		clusters: []cluster{{endpoints: []string{"127.0.0.1:1"}, fields: "conect_timeout: 1s"}},
		fields: `watchdogs: {}, header_prefix: x-other, stats_config: {stats_tags: [{tag_name: a, regex: "("}, {tag_name: b}]}, stats_sinks: ` + list(
			extension("wasm", "stat_sinks.wasm.v3.Wasm"), mapping("name: untyped"),
			extension("otel", "stat_sinks.open_telemetry.v3.SinkConfig", "grpc_service: {envoy_grpc: {cluster_name: nowhere}}")),
	}.String())
	wantEqual(t, "exit code", code, 1)
	wantContains(t, "the report", output,
		"lua.v3.Lua is not supported", "%NO_SUCH_COMMAND% is unknown", "conect_timeout", "header_prefix: this field is not supported",
		"stats_tags[0].regex: stats_config is left out: this is not a regular expression", "the tag has no value", "wasm.v3.Wasm is not supported",
		"stats_sinks[1].typed_config: nothing is exported to this sink: this is not a statistics sink", "nowhere",
		"watchdogs: left out", "left out: format command %UPSTREAM_WIRE_BYTES_SENT%")
	wantEqual(t, "it claims success", strings.Contains(output, "' OK"), false)
}
