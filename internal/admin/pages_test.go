package admin_test

import (
	"errors"
	"strings"
	"testing"
	"time"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/admin"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/xds"
)

func wantPage(t *testing.T, source admin.Source, target string, parts ...string) {
	t.Helper()
	status, page := get(source, target)
	if status != 200 || strings.Contains(page, "hunter2") {
		t.Errorf("%s = %d:\n%s", target, status, page)
	}
	for _, part := range parts {
		if !strings.Contains(page, part) {
			t.Errorf("%s lacks %q:\n%s", target, part, page)
		}
	}
}

func TestTextReadoutsTypesAndTags(t *testing.T) {
	source := newSource(admin.Live)
	source.Stats.Root().Text("lds.version_text").Set("a\nb")
	source.CommandLine = &adminv3.CommandLineOptions{StatsTag: []string{"pod:a:b"}}
	for target, want := range map[string]string{
		"/stats?filter=version|total":                    "lds.version_text: \"a\\nb\"\ncluster.a.rq_total: 3\n",
		"/stats?type=Gauges":                             "server.state: 0\n",
		"/stats?type=TextReadouts&format=json":           `{"stats":[{"name":"lds.version_text","value":"a\nb"}]}` + "\n",
		"/stats?type=gauge":                              "invalid &type= param; use All, Counters, Gauges, Histograms or TextReadouts\n",
		"/stats/prometheus?filter=version":               "",
		"/stats/prometheus?filter=version&text_readouts": "# TYPE envoy_lds_version_text gauge\n" + `envoy_lds_version_text{pod="a:b",text_value="a\nb"} 0` + "\n",
	} {
		if _, page := get(source, target); page != want {
			t.Errorf("%s = %q, want %q", target, page, want)
		}
	}
}

func TestServerInfo(t *testing.T) {
	source := newSource(admin.Live)
	source.Started = time.Now()
	wantPage(t, source, "/server_info", `"state": "LIVE"`, "/1.36.5/", `"uptime_current_epoch": "`)

	source.State = func() admin.State { return admin.PreInitializing }
	source.CommandLine = &adminv3.CommandLineOptions{ConfigYaml: "hunter2"}
	source.Node = compiletest.Parse(t, &corev3.Node{}, `id: "a" metadata {fields {key: "token" value {string_value: "hunter2"}}}`)
	wantPage(t, source, "/server_info", `"state": "PRE_INITIALIZING"`, `"id": "a"`, `"config_yaml": "[redacted]"`, `"restart_epoch": 0`)
	if source.CommandLine.GetConfigYaml() != "hunter2" {
		t.Error("the original was changed")
	}
}

func TestMemory(t *testing.T) {
	if m := admin.Memory(); m.GetAllocated() == 0 || m.GetHeapSize() < m.GetAllocated() || m.GetTotalPhysicalBytes() < m.GetAllocated() {
		t.Errorf("memory = %v", m)
	}
	wantPage(t, admin.Source{}, "/memory", `"allocated": "`, `"total_thread_cache": "0"`)
}

func TestClusters(t *testing.T) {
	status := compiletest.Parse(t, &adminv3.Clusters{}, `cluster_statuses {
		name: "a\nb" added_via_api: true eds_service_name: "c"
		circuit_breakers {thresholds {priority: HIGH max_retries {value: 3}}}
		host_statuses {address {socket_address {address: "::1" port_value: 80}} weight: 2 stats {name: "rq_total" value: 7}}
		host_statuses {address {pipe {path: "/s"}} success_rate {value: 99.5} health_status {failed_outlier_check: true eds_health_status: DEGRADED}}}`)
	source := admin.Source{Clusters: func() *adminv3.Clusters { return status }}
	wantPage(t, source, "/clusters",
		"a b::high_priority::max_retries::3\na b::added_via_api::true\na b::eds_service_name::c\na b::[::1]:80::rq_total::7\n",
		"a b::[::1]:80::health_flags::healthy\na b::[::1]:80::weight::2\n", "a b::[::1]:80::success_rate::-1\n",
		"a b::/s::health_flags::/failed_outlier_check/degraded_eds_health\n", "a b::/s::success_rate::99.5\n")
	wantPage(t, source, "/clusters?format=json", `"cluster_statuses": [`, `"added_via_api": true`)
}

func TestRuntime(t *testing.T) {
	entry := func(value string) runtimekeys.PageEntry {
		return runtimekeys.PageEntry{LayerValues: []string{value, ""}, FinalValue: value}
	}
	source := admin.Source{Runtime: func() runtimekeys.Page {
		return runtimekeys.Page{Layers: []string{"static", "admin"}, Entries: map[string]runtimekeys.PageEntry{
			"colour": entry("red"), "jwt.enabled": entry("50"), "api_token": entry("hunter2"),
		}}
	}}
	wantPage(t, source, "/runtime", `"static"`, `"final_value": "red"`, `"final_value": "50"`, `"final_value": "[redacted]"`)
}

func TestProseIsRedacted(t *testing.T) {
	source := admin.Source{
		State:   func() admin.State { return admin.Live },
		Waiting: func() []string { return []string{"the server said: bad Bearer hunter2"} },
		Runtime: func() runtimekeys.Page {
			return runtimekeys.Page{Entries: map[string]runtimekeys.PageEntry{"who": {FinalValue: "bearer hunter2"}}}
		},
	}
	wantPage(t, source, "/ready/waiting", "bad Bearer [redacted]")
	wantPage(t, source, "/runtime", `"final_value": "[redacted]"`)
}

func TestControlPlane(t *testing.T) {
	source := admin.Source{
		Lockouts: func() []string { return []string{`token "a" was rejected`} },
		Subscriptions: func() []xds.Status {
			return []xds.Status{
				{
					TypeURL: "x/a.v3.Listener", Source: "ADS", Connected: true, Accepted: true, Version: "1",
					Rejection: &xds.Rejection{Version: "2", Err: errors.New("one\ntwo")},
				},
				{TypeURL: "x/a.v3.Secret", Names: []string{"a", "b\nc"}, Source: "sds", Obstacle: "bad Bearer hunter2"},
			}
		},
	}
	wantPage(t, source, "/control_plane", `locked out: token "a" was rejected
Listener *
  source: ADS
  state: connected
  version: "1"
  rejected "2": one
  rejected "2": two
Secret a, b c
  source: sds
  state: not connected: bad Bearer [redacted]
  version: none accepted yet
`)
}
