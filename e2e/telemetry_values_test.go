package e2e

import (
	"net/http"
	"regexp"
	"strconv"
	"testing"
	"time"

	commonpb "go.opentelemetry.io/proto/otlp/common/v1"
)

func TestTelemetryValuesKeepTheirKindsAndUnits(t *testing.T) {
	t.Parallel()
	const scaled = "scale_histogram_units_to_milliseconds: true"
	plainAddress, plain := statsDatagrams(t, "udp", "127.0.0.1:0")
	dogAddress, dog := statsDatagrams(t, "udp", "127.0.0.1:0")
	graphiteAddress, graphite := statsDatagrams(t, "udp", "127.0.0.1:0")
	c, stalling := startOtelCollector(t), startUpstream(t, func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
	p := startProxy(t, bootstrap{
		listeners: []listener{{
			routes: []string{"{match: {prefix: /}, route: {cluster: up, timeout: 0.05s}}"},
			manager: "access_log: " + list(otelLog(otelViaGRPC, "log_name: kinds, buffer_flush_interval: 0.01s", `resource_attributes: {values: [
				{key: bool, value: {bool_value: true}}, {key: int, value: {int_value: -7}},
				{key: double, value: {double_value: 7.5}}, {key: bytes, value: {bytes_value: AP8=}}]}`)),
		}},
		clusters: append(c.clusters(), stalling.cluster(h1)),
		fields: "stats_flush_interval: 0.05s, stats_config: {stats_matcher: {inclusion_list: {patterns: [{exact: http.in.downstream_rq_time}]}}}, stats_sinks: " +
			list(statsSink("StatsdSink", plainAddress, scaled), statsSink("DogStatsdSink", dogAddress, scaled),
				extension("graphite", "stat_sinks.graphite_statsd.v3.GraphiteStatsdSink", graphiteAddress, scaled)),
	}.String())
	began := time.Now()
	wantEqual(t, "the status", p.client(h1).get("/").status, 504)

	timing := regexp.MustCompile(`:([\d.]+)\|ms`)
	for name, sink := range map[string]*output{"statsd": plain, "DogStatsD": dog, "Graphite": graphite} {
		sent := must(strconv.ParseFloat(timing.FindStringSubmatch(sink.waitLine(t, "downstream_rq_time", "|ms"))[1], 64))(t)
		if most := time.Since(began).Seconds() * 1000; sent < 49 || sent > most {
			t.Errorf("%s got a timing of %v, want from the route's timeout to %v ms", name, sent, most)
		}
	}

	c.waitRecord("log_name", "kinds")
	c.mu.Lock()
	defer c.mu.Unlock()
	resource := make(map[string]*commonpb.AnyValue)
	for _, pair := range c.logs[0].GetResource().GetAttributes() {
		resource[pair.GetKey()] = pair.GetValue()
	}
	wantEqual(t, "the bool", resource["bool"].GetBoolValue(), true)
	wantEqual(t, "the int", resource["int"].GetIntValue(), -7)
	wantEqual(t, "the double", resource["double"].GetDoubleValue(), 7.5)
	wantEqual(t, "the bytes", string(resource["bytes"].GetBytesValue()), "\x00\xff")
}
