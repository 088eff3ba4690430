package health

import (
	"encoding/binary"
	"strconv"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/transport"
)

const (
	// framePrefix is a flag for compression and four bytes of length.
	framePrefix = 5
	// maxGRPCAnswer leaves room for fields that the protocol may gain.
	maxGRPCAnswer = 64 << 10
)

func (c *Checker) compileGRPC(s compile.Scope, cfg *corev3.HealthCheck_GrpcHealthCheck, tls transport.Target) *exchange {
	if !c.cluster.HTTP2 {
		s.Fail("a gRPC check needs a cluster that speaks HTTP/2", "set explicit_http_config.http2_protocol_options in the cluster's HttpProtocolOptions")
	}
	question, err := proto.Marshal(&grpc_health_v1.HealthCheckRequest{Service: cfg.GetServiceName()})
	if err != nil {
		s.Field("service_name").Fail("the name is not valid UTF-8", "write the service's full name")
	}
	e := &exchange{
		cluster:   &c.cluster,
		tls:       tls,
		http2:     true,
		method:    "POST",
		authority: c.compileAuthority(s.Field("authority"), cfg.GetAuthority()),
		path:      grpc_health_v1.Health_Check_FullMethodName,
		body:      append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(question))), question...),
		judge:     judgeGRPC,
	}
	e.edits.Add(s.Field("initial_metadata"), cfg.GetInitialMetadata(), headerAdvice())
	e.header.Add("te", "trailers")
	e.header.Add("content-type", "application/grpc")
	e.header.Add("user-agent", userAgent)
	e.header.Add("grpc-timeout", grpcTimeout(c.timeout))
	return e
}

// grpcTimeout rounds up, and keeps to the eight digits that the header may have.
func grpcTimeout(d time.Duration) string {
	return strconv.FormatInt(min(int64((d-1)/time.Millisecond)+1, 99_999_999), 10) + "m"
}

func judgeGRPC(resp *message.Response) (result, error) {
	if resp.Status != 200 {
		return refusal("HTTP status %d", resp.Status), nil
	}
	var frame []byte
	if err := consume(resp.Body, maxGRPCAnswer, func(chunk []byte) { frame = append(frame, chunk...) }); err != nil {
		return result{}, err
	}
	status := resp.Header.Get("grpc-status")
	if resp.Body != nil && resp.Body.Trailer() != nil {
		status = resp.Body.Trailer().Get("grpc-status")
	}
	code, err := strconv.ParseUint(status, 10, 32)
	var answer grpc_health_v1.HealthCheckResponse
	switch {
	case err != nil:
		return refusal("the answer has no gRPC status"), nil
	case codes.Code(code) != codes.OK:
		return refusal("gRPC status %v", codes.Code(code)), nil
	case !isOneFrame(frame) || proto.Unmarshal(frame[framePrefix:], &answer) != nil:
		return refusal("the answer is not one uncompressed HealthCheckResponse"), nil
	case answer.GetStatus() != grpc_health_v1.HealthCheckResponse_SERVING:
		return refusal("the service is %v", answer.GetStatus()), nil
	}
	return result{verdict: passed}, nil
}

func isOneFrame(data []byte) bool {
	return len(data) >= framePrefix && data[0] == 0 && int64(binary.BigEndian.Uint32(data[1:])) == int64(len(data)-framePrefix)
}
