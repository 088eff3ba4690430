package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	lrsv3 "github.com/envoyproxy/go-control-plane/envoy/service/load_stats/v3"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/durationpb"
)

// balancingManagedProxy has the given fields in its cluster_manager.
func balancingManagedProxy(t *testing.T, manager string, l listener, clusters ...string) *proxy {
	return balancingProxyWith(t, bootstrap{listeners: []listener{l}, fields: "cluster_manager: " + mapping(manager)}, clusters...)
}

// balancingAwaitEvent waits for a line of JSON that holds all of the parts once it is made compact.
func balancingAwaitEvent(t *testing.T, path string, parts ...string) {
	t.Helper()
	eventually(t, fmt.Sprint("an event with ", parts), func() bool {
		text, _ := os.ReadFile(path)
		for line := range strings.Lines(string(text)) {
			compact, err := json.Marshal(json.RawMessage(line))
			if err == nil && !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(string(compact), part) }) {
				return true
			}
		}
		return false
	})
}

func TestHealthAndOutlierEventsAreWritten(t *testing.T) {
	t.Parallel()
	checked, failing, spare := startBackend(t, "checked"), startBackend(t, "failing"), startBackend(t, "spare")
	failing.sick.Store(true)
	weary := &backend{upstream: startUpstream(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("x-envoy-degraded", "1")
		_, _ = io.WriteString(w, "weary")
	})}
	dir := t.TempDir()
	direct, sink, outliers := filepath.Join(dir, "direct"), filepath.Join(dir, "sink"), filepath.Join(dir, "outliers")
	check := mapping("http_health_check: {path: /}, timeout: 5s, interval: 0.02s, no_traffic_interval: 0.02s, healthy_threshold: 1, unhealthy_threshold: 1",
		"event_log_path: "+direct, "event_logger: "+list(extension("file", "health_check.event_sinks.file.v3.HealthCheckEventFileSink", "event_log_path: "+sink)))
	const brief = "interval: 0.05s, base_ejection_time: 0.05s, "
	p := balancingManagedProxy(t, "outlier_detection: {event_log_path: "+outliers+"}",
		listener{routes: []string{balancingRoute("ejecting"), balancingRoute("degrading"), balancingRoute("mending")}},
		balancingCluster("checked", "health_checks: "+list(check), localityOf("locality: {zone: z}", checked.entry())),
		balancingCluster("ejecting", "outlier_detection: {"+brief+"consecutive_5xx: 1, max_ejection_percent: 100}", localityOf("", failing.entry())),
		balancingCluster("mending", "outlier_detection: {"+brief+"detect_degraded_hosts: true}", localityOf("", weary.entry())),
		balancingCluster("degrading", "outlier_detection: {base_ejection_time: 300s, detect_degraded_hosts: true}", localityOf("", weary.entry()), localityOf("priority: 1", spare.entry())))
	client := p.client(h1)

	balancingAwaitEvent(t, direct, `"add_healthy_event":{"first_check":true}`, `"cluster_name":"checked"`, `"zone":"z"`, `"health_checker_type":"HTTP"`)
	checked.sick.Store(true)
	balancingAwaitEvent(t, sink, `"eject_unhealthy_event":{"failure_type":"ACTIVE","http_status_code":503}`)

	client.get("/ejecting").want(t, 503, "failing")
	balancingAwaitEvent(t, outliers, `"action":"EJECT"`, `"type":"CONSECUTIVE_5XX"`, `"enforced":true`, `"num_ejections":1`, failing.address())
	balancingAwaitEvent(t, outliers, `"action":"UNEJECT"`, `"cluster_name":"ejecting"`, `"secs_since_last_action"`)

	client.get("/degrading").want(t, 200, "weary")
	wantEqual(t, "once an endpoint is degraded", balancingReach(client, "/degrading"), "spare")
	client.get("/mending").want(t, 200, "weary")
	balancingAwaitEvent(t, outliers, `"action":"UNEJECT"`, `"type":"DEGRADED"`, `"cluster_name":"mending"`)
	p.waitStat("cluster.mending.membership_degraded", 0)
}

// balancingLoadService asks about two clusters, adds up what it is told, and ends its first stream at once.
type balancingLoadService struct {
	lrsv3.UnimplementedLoadReportingServiceServer
	streams                              atomic.Int64
	issued, failed, shed, queue, foreign atomic.Int64
}

func (s *balancingLoadService) StreamLoadStats(stream lrsv3.LoadReportingService_StreamLoadStatsServer) error {
	if first, err := stream.Recv(); err != nil || first.GetNode().GetId() != "test" || s.streams.Add(1) == 1 {
		return err
	}
	err := stream.Send(&lrsv3.LoadStatsResponse{Clusters: []string{"up", "shedding"}, LoadReportingInterval: durationpb.New(100 * time.Millisecond), ReportEndpointGranularity: true})
	for err == nil {
		var report *lrsv3.LoadStatsRequest
		report, err = stream.Recv()
		for _, cluster := range report.GetClusterStats() {
			for _, dropped := range cluster.GetDroppedRequests() {
				s.shed.Add(int64(dropped.GetDroppedCount()))
			}
			for _, locality := range cluster.GetUpstreamLocalityStats() {
				if locality.GetLocality().GetZone() != "z" {
					s.foreign.Add(1)
				}
				s.issued.Add(int64(locality.GetTotalIssuedRequests()))
				for _, endpoint := range locality.GetUpstreamEndpointStats() {
					s.failed.Add(int64(endpoint.GetTotalErrorRequests()))
				}
				for _, metric := range locality.GetLoadMetricStats() {
					if metric.GetMetricName() == "named_metrics.queue" {
						s.queue.Add(int64(metric.GetTotalMetricValue()))
					}
				}
			}
		}
	}
	return err
}

func TestLoadIsReported(t *testing.T) {
	t.Parallel()
	sick := startBackend(t, "sick")
	sick.sick.Store(true)
	busy := &backend{upstream: startUpstream(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("endpoint-load-metrics", "TEXT named_metrics.queue=5")
	})}
	service, server := new(balancingLoadService), grpc.NewServer()
	port, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	lrsv3.RegisterLoadReportingServiceServer(server, service)
	go func() { _ = server.Serve(port) }()
	t.Cleanup(server.Stop)

	p := balancingManagedProxy(t, "load_stats_config: {api_type: GRPC, grpc_services: [{envoy_grpc: {cluster_name: lrs}}]}",
		listener{routes: []string{balancingRoute("up"), balancingRoute("other"), balancingRoute("shedding")}},
		cluster{name: "lrs", endpoints: []string{port.Addr().String()}, protocol: h2}.String(),
		balancingCluster("up", `lrs_report_endpoint_metrics: ["named_metrics.*"]`, localityOf("locality: {zone: z}", busy.entry(), sick.entry())),
		balancingCluster("other", "", localityOf("", busy.entry())),
		"{name: shedding, load_assignment: {cluster_name: shedding, policy: {drop_overloads: [{category: c, drop_percentage: {numerator: 100}}]}}}")
	// Two streams have been opened, and the second has carried a report.
	eventually(t, "reports begin", func() bool { return p.stat("load_reporter.requests") == 1 && p.stat("load_reporter.responses") >= 3 })
	client := p.client(h1)
	balancingTally(client, 2, "/other")
	balancingTally(client, 3, "/shedding")
	balancingTally(client, 8, "/up")
	told := func() string {
		return fmt.Sprint(service.issued.Load(), service.failed.Load(), service.shed.Load(), service.queue.Load(), service.foreign.Load())
	}
	eventually(t, "the load is told", func() bool { return told() == "8 4 3 20 0" })
	sent := p.stat("load_reporter.responses")
	eventually(t, "more reports are sent", func() bool { return p.stat("load_reporter.responses") > sent+2 })
	wantEqual(t, "what has been told by then", told(), "8 4 3 20 0")
}

func TestBrokenReportingOnlyWarns(t *testing.T) {
	t.Parallel()
	up, nowhere := startBackend(t, "up"), filepath.Join(t.TempDir(), "absent", "events")
	check := mapping("tcp_health_check: {}, timeout: 30s, interval: 1s, healthy_threshold: 1, unhealthy_threshold: 1", "event_log_path: "+nowhere,
		"event_logger: "+list(extension("other", "filters.http.router.v3.Router")))
	for cause, service := range map[string]string{
		"there is no cluster named": "{envoy_grpc: {cluster_name: absent}}",
		"google_default":            `{google_grpc: {target_uri: "` + closedAddress(t) + `", stat_prefix: lrs, channel_credentials: {google_default: {}}}}`,
	} {
		p := balancingManagedProxy(t, "outlier_detection: {event_log_path: "+nowhere+"}, load_stats_config: {api_type: GRPC, grpc_services: ["+service+"]}",
			listener{}, balancingCluster("up", "health_checks: "+list(check), localityOf("", up.entry())))
		p.client(h1).get("/").want(t, 200, "up")
		p.waitLog("load is not reported", cause)
		p.waitLog("cannot open an event log", "outlier_detection.event_log_path")
		p.waitLog("cannot open an event log", "health_checks[0].event_log_path")
		p.waitLog("this logger gets no events")
	}
}
