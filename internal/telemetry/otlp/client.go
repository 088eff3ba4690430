// Package otlp sends logs, metrics and traces to an OpenTelemetry collector, over the proxy's own clusters.
package otlp

import (
	"cmp"
	"context"
	"fmt"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/controlplane"
)

// Signal is a kind of telemetry, named by its gRPC method.
type Signal string

// The signals.
const (
	Logs    Signal = "/opentelemetry.proto.collector.logs.v1.LogsService/Export"
	Metrics Signal = "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export"
	Traces  Signal = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
)

const defaultTimeout = 10 * time.Second

// Client exports one signal to one collector. It holds nothing that needs closing.
type Client struct {
	signal Signal
	// Either grpc or http is set.
	grpc    *controlplane.Service
	http    *HTTPService
	timeout time.Duration
}

// Compile takes the grpc_service or the http_service of the message at s. It returns nil
// if neither can be used, which it reports.
func Compile(s compile.Scope, dialer *controlplane.Dialer, signal Signal, grpc *corev3.GrpcService, http *corev3.HttpService) *Client {
	c := &Client{signal: signal, timeout: cmp.Or(grpc.GetTimeout().AsDuration(), defaultTimeout)}
	switch {
	case grpc != nil && http != nil:
		s.Field("http_service").Fail("grpc_service is set too", "keep one of the two")
	case grpc != nil:
		c.grpc = dialer.GRPC(s.Field("grpc_service"), grpc)
	case http != nil:
		c.http = CompileHTTP(s.Field("http_service"), dialer, http)
	default:
		s.Fail("no collector is given", "set grpc_service or http_service")
	}
	if c.grpc == nil && c.http == nil {
		return nil
	}
	return c
}

// String says where the collector is.
func (c *Client) String() string {
	if c.http != nil {
		return c.http.String()
	}
	return c.grpc.String()
}

// Export sends a LogsData, MetricsData or TracesData, each of which has the wire form of its
// signal's request, and returns how many items the collector rejected. It gives up at the
// service's timeout. An error holds none of the collector's words, which may repeat a credential.
func (c *Client) Export(ctx context.Context, data proto.Message) (rejected int64, err error) {
	if c.http != nil {
		return c.post(ctx, data)
	}
	ctx, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
	var reply emptypb.Empty
	if err := c.grpc.Conn().Invoke(ctx, string(c.signal), data, &reply); err != nil {
		return 0, fmt.Errorf("the call ended with gRPC status %s", status.Code(err))
	}
	return rejectedIn(reply.ProtoReflect().GetUnknown()), nil
}

func (c *Client) post(ctx context.Context, data proto.Message) (rejected int64, err error) {
	body, err := proto.Marshal(data)
	if err != nil {
		return 0, err
	}
	reply, err := c.http.Post(ctx, "application/x-protobuf", body)
	return rejectedIn(reply), err
}

// rejectedIn reads the count in partial_success. Both are field 1 in the reply of every signal.
func rejectedIn(reply []byte) int64 {
	partial, _ := protowire.ConsumeBytes(firstField(reply, protowire.BytesType))
	count, _ := protowire.ConsumeVarint(firstField(partial, protowire.VarintType))
	return max(int64(count), 0)
}

func firstField(wire []byte, wanted protowire.Type) []byte {
	for len(wire) > 0 {
		number, kind, size := protowire.ConsumeField(wire)
		if size < 0 {
			break
		}
		if number == 1 && kind == wanted {
			return wire[protowire.SizeTag(number):size]
		}
		wire = wire[size:]
	}
	return nil
}
