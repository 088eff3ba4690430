package e2e

import (
	"fmt"
	"io"
	"net"
	"regexp"
	"strings"
	"testing"

	metricsv3 "github.com/envoyproxy/go-control-plane/envoy/service/metrics/v3"
	"google.golang.org/grpc"
)

// statsSink names a type below envoy.config.metrics.v3.
func statsSink(kind string, fields ...string) string {
	return mapping("name: sink", "typed_config: "+mapping(`"@type": type.googleapis.com/envoy.config.metrics.v3.`+kind, joinNonEmpty(fields)))
}

// statsDatagrams returns a sink's address field. Each datagram is one line, with " + " for its line breaks.
func statsDatagrams(t *testing.T, network, address string) (field string, got *output) {
	conn, got := must(net.ListenPacket(network, address))(t), new(output)
	t.Cleanup(func() { _ = conn.Close() })
	go func() {
		for buffer := make([]byte, 1<<16); ; {
			n, _, err := conn.ReadFrom(buffer)
			if err != nil {
				return
			}
			_, _ = fmt.Fprintln(got, strings.ReplaceAll(string(buffer[:n]), "\n", " + "))
		}
	}()
	return "address: " + socketAddress(conn.LocalAddr().String()), got
}

func TestStatsdSinks(t *testing.T) {
	t.Parallel()
	plainAddress, plain := statsDatagrams(t, "udp", "127.0.0.1:0")
	dogAddress, dog := statsDatagrams(t, "udp", "127.0.0.1:0")
	graphiteAddress, graphite := statsDatagrams(t, "unixgram", socketPath(t))
	u, server := startUpstream(t, nil), must(net.Listen("tcp", "127.0.0.1:0"))(t)
	t.Cleanup(func() { _ = server.Close() })
	accepted := make(chan net.Conn, 2)
	go func() {
		for range cap(accepted) {
			if conn, err := server.Accept(); err == nil {
				accepted <- conn
			}
		}
	}()
	up := u.cluster(h1)
	up.fields = `alt_stat_name: "a|b"`
	p := startProxy(t, bootstrap{
		listeners: []listener{{}}, clusters: []cluster{up, {name: "statsd", endpoints: []string{server.Addr().String()}}},
		fields: `stats_flush_interval: 0.05s, stats_config: {stats_tags: [{tag_name: dc, fixed_value: east}], stats_matcher: {inclusion_list: {patterns:
			[{suffix: b.upstream_rq_total}, {suffix: b.upstream_rq_time}, {exact: server.live}]}}}, stats_sinks: ` + list(
			statsSink("StatsdSink", plainAddress), statsSink("StatsdSink", "tcp_cluster_name: statsd", "prefix: tcp"),
			statsSink("DogStatsdSink", dogAddress, "max_bytes_per_datagram: 1000"),
			extension("graphite", "stat_sinks.graphite_statsd.v3.GraphiteStatsdSink", graphiteAddress),
			mapping("name: vendor", `typed_config: {"@type": type.googleapis.com/example.vendor.Sink, key: x}`)),
	}.String(), "--stats-tag", "pod:p1")
	p.waitLog("stats_sinks[4]", "nothing is exported")
	stream, first := new(output), receive(t, "a connection", accepted)
	go func() { _, _ = io.Copy(stream, first) }()
	p.client(h1).get("/").want(t, 200, "ok")

	plain.waitLine(t, "envoy.cluster.a|b.upstream_rq_total:1|c")
	plain.waitLine(t, "envoy.cluster.a|b.upstream_rq_total:0|c")
	plain.waitLine(t, "envoy.server.live:1|g")
	plain.waitLine(t, "envoy.cluster.a|b.upstream_rq_time:", "|ms")
	wantEqual(t, "plain lines share a datagram", strings.Contains(plain.String(), " + "), false)
	dog.waitLine(t, "envoy.cluster.upstream_rq_total:1|c|#envoy.cluster_name:a_b,pod:p1,dc:east + envoy.server.live:1|g|#pod:p1,dc:east")
	graphite.waitLine(t, "envoy.cluster.upstream_rq_total;envoy.cluster_name=a_b;pod=p1;dc=east:1|c")
	stream.waitLine(t, "tcp.cluster.a|b.upstream_rq_total:1|c")

	_ = first.Close()
	second, again := receive(t, "another connection", accepted), new(output)
	defer second.Close()
	go func() { _, _ = io.Copy(again, second) }()
	again.waitLine(t, "tcp.server.live:1|g")
	wantEqual(t, "timings sent", strings.Count(plain.String(), "|ms"), 1)
}

// statsService ends each stream at its fourth message.
type statsService struct {
	messages chan *metricsv3.StreamMetricsMessage
}

func (s statsService) StreamMetrics(stream metricsv3.MetricsService_StreamMetricsServer) error {
	for range 4 {
		msg, err := stream.Recv()
		if err != nil {
			return err
		}
		select {
		case s.messages <- msg:
		default:
		}
	}
	return stream.SendAndClose(new(metricsv3.StreamMetricsResponse))
}

func TestStatsMetricsServiceFlushedByTheAdminPort(t *testing.T) {
	t.Parallel()
	u, address, service := startUpstream(t, nil), socketPath(t), statsService{make(chan *metricsv3.StreamMetricsMessage, 100)}
	server := grpc.NewServer()
	metricsv3.RegisterMetricsServiceServer(server, service)
	serveGRPC(server, must(net.Listen("unix", address))(t))
	t.Cleanup(server.Stop)
	p := startProxy(t, bootstrap{
		listeners: []listener{{}}, clusters: []cluster{u.cluster(h1), {name: "metrics", endpoints: []string{address}, protocol: h2}},
		fields: `stats_flush_on_admin: true, stats_config: {stats_matcher: {inclusion_list: {patterns: [{prefix: cluster.up.upstream_rq_t}]}},
			allow_default_tag_overrides: true, stats_tags: [{tag_name: envoy.cluster_name, regex: '^cluster\.((u)p\.)'}]}, stats_sinks: ` +
			list(statsSink("MetricsServiceConfig", "grpc_service: {envoy_grpc: {cluster_name: metrics}}", "emit_tags_as_labels: true",
				"report_counters_as_deltas: true", "histogram_emit_mode: HISTOGRAM", "batch_size: 1")),
	}.String())
	flush := func() (node, families string) {
		p.admin("/stats")
		msg := receive(t, "a message", service.messages)
		for _, family := range append(msg.GetEnvoyMetrics(), receive(t, "the second batch", service.messages).GetEnvoyMetrics()...) {
			m := family.GetMetric()[0]
			families += fmt.Sprintf("%s{%s=%s} %v %v; ", family.GetName(), m.GetLabel()[0].GetName(), m.GetLabel()[0].GetValue(),
				m.GetCounter().GetValue(), m.GetHistogram().GetSampleCount())
		}
		return msg.GetIdentifier().GetNode().GetId(), families
	}
	const want = "cluster.upstream_rq_total{envoy.cluster_name=u} 1 0; cluster.upstream_rq_time{envoy.cluster_name=u} 0 1; "
	for _, wantNode := range []string{"test", ""} {
		p.client(h1).get("/").want(t, 200, "ok")
		node, families := flush()
		wantEqual(t, "the node", node, wantNode)
		wantEqual(t, "the metrics", families, want)
	}
	eventually(t, "a new stream names the node", func() bool {
		p.admin("/stats")
		return len(service.messages) > 0 && (<-service.messages).GetIdentifier().GetNode().GetId() == "test"
	})
}

func TestStatsMetricsServiceSendsSummaries(t *testing.T) {
	t.Parallel()
	address, service := socketPath(t), statsService{make(chan *metricsv3.StreamMetricsMessage, 100)}
	server := grpc.NewServer()
	metricsv3.RegisterMetricsServiceServer(server, service)
	serveGRPC(server, must(net.Listen("unix", address))(t))
	t.Cleanup(server.Stop)
	p := startProxy(t, bootstrap{
		listeners: []listener{{}}, clusters: []cluster{startUpstream(t, nil).cluster(h1), {name: "metrics", endpoints: []string{address}, protocol: h2}},
		fields: `stats_flush_on_admin: true, stats_config: {stats_matcher: {inclusion_list: {patterns: [{exact: cluster.up.upstream_rq_time}]}},
			histogram_bucket_settings: [{match: {suffix: rq_time}, buckets: [3600000]}]}, stats_sinks: ` +
			list(statsSink("MetricsServiceConfig", "grpc_service: {envoy_grpc: {cluster_name: metrics}}", "histogram_emit_mode: SUMMARY")),
	}.String())
	p.client(h1).get("/").want(t, 200, "ok")
	eventually(t, "a flush has the timing", func() bool { p.admin("/stats"); return len(service.messages) > 0 })
	families := (<-service.messages).GetEnvoyMetrics()
	summary := families[0].GetMetric()[0].GetSummary()
	median := summary.GetQuantile()[2]
	wantEqual(t, "the summary", fmt.Sprintln(len(families), families[0].GetName(), summary.GetSampleCount(), median.GetQuantile(), median.GetValue()),
		"1 cluster.up.upstream_rq_time 1 0.5 1.8e+06\n")
}

func TestStatsConfigShapesThePages(t *testing.T) {
	t.Parallel()
	up := startUpstream(t, nil).cluster(h1)
	up.fields = `alt_stat_name: "outbound|80||shop.test;"`
	p := startProxy(t, bootstrap{listeners: []listener{{}}, clusters: []cluster{up}, fields: `stats_config: {use_all_default_tags: false,
		stats_tags: [{tag_name: cluster_name, regex: '^cluster(\.(.+);)'}, {tag_name: response_code, regex: '_rq(_(\d{3}))$'},
			{tag_name: manager, regex: '^listener(?=\.).*?\.http\.((\w+)\.)'}, {tag_name: envoy.listener_address}, {tag_name: odd, regex: '(a)(?!b)'}],
		stats_matcher: {exclusion_list: {patterns: [{suffix: upstream_rq_total}, {contains: membership}]}},
		histogram_bucket_settings: [{match: {prefix: cluster.}, buckets: [3600000]}]}`}.String())
	p.client(h1).get("/").want(t, 200, "ok")
	p.waitStat("listener.127.0.0.1_0.http.in.downstream_rq_2xx", 1)
	page := p.admin("/stats/prometheus").body
	wantContains(t, "the page", page,
		`envoy_cluster_upstream_rq{cluster_name="outbound|80||shop.test",response_code="200"} 1`,
		`envoy_listener_http_downstream_rq_2xx{envoy_listener_address="127.0.0.1_0",manager="in"} 1`,
		"envoy_http_in_downstream_rq_total 1", `envoy_http_in_downstream_rq_time_bucket{le="0.5"}`)
	wantEqual(t, "the cluster's buckets", len(regexp.MustCompile(`upstream_rq_time_bucket`).FindAllString(page, -1)), 2)
	wantEqual(t, "an excluded statistic is shown", strings.Contains(page+p.admin("/stats").body, "upstream_rq_total"), false)
	wantContains(t, "the notes", p.admin("/config_notes").body, "stats_tags[4].regex: left out: RE2 has no (?!")
}
