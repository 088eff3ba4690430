package e2e

import (
	"context"
	"io"
	"net"
	"net/http"
	"slices"
	"sync"
	"testing"

	commonpb "go.opentelemetry.io/proto/otlp/common/v1"
	logspb "go.opentelemetry.io/proto/otlp/logs/v1"
	metricspb "go.opentelemetry.io/proto/otlp/metrics/v1"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
)

// otelCollector takes logs and metrics by grpc-go and by net/http. LogsData and MetricsData
// are the wire form of OTLP's requests.
type otelCollector struct {
	t       *testing.T
	address string
	web     *upstream

	mu      sync.Mutex
	logs    []*logspb.ResourceLogs
	metrics []*metricspb.ResourceMetrics
}

func startOtelCollector(t *testing.T) *otelCollector {
	l := must(net.Listen("tcp", "127.0.0.1:0"))(t)
	c := &otelCollector{t: t, address: l.Addr().String()}
	server := grpc.NewServer()
	for name, path := range map[string]string{"logs.v1.LogsService": "/v1/logs", "metrics.v1.MetricsService": "/v1/metrics"} {
		server.RegisterService(&grpc.ServiceDesc{ServiceName: "opentelemetry.proto.collector." + name, Methods: []grpc.MethodDesc{{
			MethodName: "Export",
			Handler: func(_ any, _ context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
				return new(emptypb.Empty), c.take(path, func(into proto.Message) error { return decode(into) })
			},
		}}}, nil)
	}
	serveGRPC(server, l)
	t.Cleanup(server.Stop)
	c.web = startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		if c.take(r.URL.Path, func(into proto.Message) error { return proto.Unmarshal(body, into) }) != nil {
			w.WriteHeader(http.StatusBadRequest)
		}
	})
	return c
}

func (c *otelCollector) take(path string, decode func(proto.Message) error) (err error) {
	var logs logspb.LogsData
	var metrics metricspb.MetricsData
	if path == "/v1/logs" {
		err = decode(&logs)
	} else {
		err = decode(&metrics)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.logs, c.metrics = append(c.logs, logs.GetResourceLogs()...), append(c.metrics, metrics.GetResourceMetrics()...)
	return err
}

// clusters returns "otlp", for gRPC, and "otlp_http".
func (c *otelCollector) clusters() []cluster {
	return []cluster{{name: "otlp", endpoints: []string{c.address}, protocol: h2}, {name: "otlp_http", endpoints: []string{c.web.address()}}}
}

// waitRecord returns the first record of a resource that has the attribute.
func (c *otelCollector) waitRecord(key, value string) (resource map[string]string, record *logspb.LogRecord) {
	c.t.Helper()
	eventually(c.t, "the collector has a record with "+key+"="+value, func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		for _, logs := range c.logs {
			if resource = otelTexts(logs.GetResource().GetAttributes()); resource[key] == value {
				wantNoSecret(c.t, "a log record", logs.String())
				record = logs.GetScopeLogs()[0].GetLogRecords()[0]
				return true
			}
		}
		return false
	})
	return resource, record
}

// exports returns the requests with metrics so far.
func (c *otelCollector) exports() []*metricspb.ResourceMetrics {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.metrics)
}

// reports returns each time that the named metric was sent.
func (c *otelCollector) reports(name string) (found []*metricspb.Metric) {
	for _, export := range c.exports() {
		for _, metric := range export.GetScopeMetrics()[0].GetMetrics() {
			if metric.GetName() == name {
				found = append(found, metric)
			}
		}
	}
	return found
}

func otelTexts(attributes []*commonpb.KeyValue) map[string]string {
	texts := make(map[string]string)
	for _, attribute := range attributes {
		texts[attribute.GetKey()] = attribute.GetValue().GetStringValue()
	}
	return texts
}
