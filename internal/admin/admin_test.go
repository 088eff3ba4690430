package admin_test

import (
	"encoding/json"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/sendling/sendling/internal/admin"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

func get(source admin.Source, target string) (status int, body string) {
	reply := httptest.NewRecorder()
	admin.NewHandler(source).ServeHTTP(reply, httptest.NewRequest(http.MethodGet, "http://admin"+target, nil))
	return reply.Code, reply.Body.String()
}

func newSource(state admin.State) admin.Source {
	store := new(stats.Store)
	cluster := store.Root().Sub("cluster").Labelled("envoy_cluster_name", "a")
	cluster.Counter("rq_total").Add(3)
	cluster.Counter("unused")
	cluster.Histogram("rq_time").Observe(7 * time.Millisecond)
	store.Root().Gauge("server.state").Set(0)
	return admin.Source{
		Stats:   store,
		State:   func() admin.State { return state },
		Waiting: func() []string { return []string{"secret\na"} },
		Notes:   func() []string { return []string{"one", "two"} },
		Listeners: func() []admin.Listener {
			return []admin.Listener{{Name: "in", Bound: []net.Addr{&net.TCPAddr{IP: net.IPv6loopback, Port: 80}, &net.UnixAddr{Name: "@in"}}}}
		},
	}
}

func TestPages(t *testing.T) {
	tests := []struct {
		state  admin.State
		target string
		status int
		body   string // ending in "…" if it is only the start
	}{
		{admin.PreInitializing, "/ready", 503, "PRE_INITIALIZING\n"},
		{admin.Initializing, "/ready", 503, "INITIALIZING\n"},
		{admin.Draining, "/ready", 503, "DRAINING\n"},
		{admin.Live, "//ready", 200, "LIVE\n"},
		{admin.Initializing, "/ready/waiting", 200, "INITIALIZING\nwaiting for: secret a\n"},
		{admin.Live, "/ready//waiting", 200, "LIVE\nstill missing: secret a\n"},
		{admin.Live, "/config_notes", 200, "one\ntwo\n"},
		{admin.Live, "/listeners", 200, "in::[::1]:80\nin::@in\n"},
		{admin.Live, "/listeners?format=json", 200, "{\n \"listener_statuses\": [\n  {\n   \"name\": \"in\",\n   \"local_address\"…"},
		{admin.Live, "/", 200, "admin commands are:\n…"},
		{admin.Live, "/nothing", 404, "invalid path. admin commands are:\n…"},
		{admin.Live, "/stats", 200, "cluster.a.rq_total: 3\ncluster.a.unused: 0\nserver.state: 0\ncluster.a.rq_time: P0(nan,5) P25(nan,6.25) P50(nan,7.5)…"},
		{admin.Live, `/stats?usedonly&filter=^.+\.(state|unused|rq%5Ftotal)$`, 200, "cluster.a.rq_total: 3\nserver.state: 0\n"},
		{admin.Live, "/stats?format=json&filter=state", 200, `{"stats":[{"name":"server.state","value":0}]}` + "\n"},
		{admin.Live, "/stats?format=json&filter=none", 200, `{"stats":[]}` + "\n"},
		{admin.Live, "/stats?format=json&filter=time", 200, `{"stats":[{"histograms":{"supported_quantiles":[0,25,…`},
		{admin.Live, "/stats/prometheus?filter=total", 200, "# TYPE envoy_cluster_rq_total counter\nenvoy_cluster_rq_total{envoy_cluster_name=\"a\"} 3\n"},
		{admin.Live, "/stats?filter=(", 400, "Invalid re2 regex…"},
		{admin.Live, "/stats?format=html", 400, "usage: …"},
		{admin.Live, "/stats?hidden=only", 400, `parameter "hidden" is not supported…`},
		{admin.Live, "/config_dump?masks=a", 400, `parameter "masks" is not supported…`},
	}
	for _, tt := range tests {
		status, body := get(newSource(tt.state), tt.target)
		start, partial := strings.CutSuffix(tt.body, "…")
		if status != tt.status || body != tt.body && (!partial || !strings.HasPrefix(body, start)) {
			t.Errorf("%s = %d %q, want %d %q", tt.target, status, body, tt.status, tt.body)
		}
	}
}

func TestOddNamesBreakNoFormat(t *testing.T) {
	source := newSource(admin.Live)
	cluster := source.Stats.Root().Sub("cluster")
	cluster.Labelled("envoy_cluster_name", "\xff\"\\é").Counter("rq_total").Inc()
	cluster.Counter("rq_total").Inc()
	cluster.Counter("rq-total").Inc()
	cluster.Gauge("rq.total").Set(1)
	cluster.Counter("rq_time_count").Inc()

	_, page := get(source, "/stats?format=prometheus")
	parser := expfmt.NewTextParser(model.LegacyValidation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(page))
	if err != nil {
		t.Fatalf("%v in:\n%s", err, page)
	}
	for name, want := range map[string]int{
		"envoy_cluster_rq_total": 4, "envoy_cluster_rq_total_gauge": 1, "envoy_cluster_rq_time": 1, "envoy_cluster_rq_time_count_counter": 1,
	} {
		if got := len(families[name].GetMetric()); got != want {
			t.Errorf("%s has %d series, want %d, in:\n%s", name, got, want, page)
		}
	}
	if strings.Count(page, "\nenvoy_cluster_rq_total 1\n") != 1 {
		t.Errorf("want no series twice in:\n%s", page)
	}
	if _, page := get(source, "/stats?format=json"); !json.Valid([]byte(page)) {
		t.Errorf("invalid JSON: %s", page)
	}
}
