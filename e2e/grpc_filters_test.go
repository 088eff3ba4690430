package e2e

import (
	"encoding/base64"
	"encoding/binary"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
)

const healthCheckPath = "/grpc.health.v1.Health/Check"

// startHealthServer is a grpc-go server that knows one service, by the name "known".
func startHealthServer(t *testing.T) cluster {
	l, server, statuses := must(net.Listen("tcp4", "127.0.0.1:0"))(t), grpc.NewServer(), health.NewServer()
	statuses.SetServingStatus("known", healthpb.HealthCheckResponse_SERVING)
	healthpb.RegisterHealthServer(server, statuses)
	serveGRPC(server, l)
	t.Cleanup(server.Stop)
	return cluster{endpoints: []string{l.Addr().String()}, protocol: h2}
}

func grpcFramed(flags byte, payload string) string {
	return string(binary.BigEndian.AppendUint32([]byte{flags}, uint32(len(payload)))) + payload
}

// The messages of a check of "known" and of "other", and the answer to the first.
const healthOfKnown, healthOfOther, healthServing = "\n\x05known", "\n\x05other", "\x08\x01"

func TestGRPCWeb(t *testing.T) {
	t.Parallel()
	plain := startUpstream(t, func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "100% wrong", http.StatusForbidden) })
	p := startProxy(t, gateway(listener{
		filters: []string{
			extension("web", "filters.http.grpc_web.v3.GrpcWeb"),
			extension("stats", "filters.http.grpc_stats.v3.FilterConfig",
				"stats_for_all_methods: true, replace_dots_in_grpc_service_name: true, enable_upstream_stats: true"),
		},
		routes: []string{"{match: {prefix: /plain}, route: {cluster: plain}}", otherRoutes},
	}, startHealthServer(t), cluster{name: "plain", endpoints: []string{plain.address()}}))
	c := p.client(h1)
	const binaryType, textType = "application/grpc-web", "application/grpc-web-text"
	encode := func(text string) string { return base64.StdEncoding.EncodeToString([]byte(text)) }

	got := c.postText(healthCheckPath, grpcFramed(0, healthOfKnown), "content-type", binaryType)
	answer, trailers, _ := strings.Cut(got.body, "\x80")
	wantEqual(t, "answer", answer, grpcFramed(0, healthServing))
	wantContains(t, "trailers", trailers, "grpc-status:0\r\n")
	wantHeaders(t, got.header, "content-type", binaryType+"+proto")
	wantEqual(t, "HTTP trailers", len(got.trailer), 0)

	// A client may pad each piece.
	call := grpcFramed(0, healthOfKnown)
	text := c.postText(healthCheckPath, encode(call[:4])+encode(call[4:]), "content-type", textType, "accept", textType)
	var decoded []byte
	for quantum := range slices.Chunk([]byte(text.body), 4) {
		decoded = must(base64.StdEncoding.AppendDecode(decoded, quantum))(t)
	}
	wantEqual(t, "text's bytes", string(decoded), got.body)
	wantHeaders(t, text.header, "content-type", textType+"+proto")

	wantHeaders(t, c.postText(healthCheckPath, grpcFramed(0, healthOfOther), "content-type", binaryType).header, "grpc-status", "5")
	for name, want := range map[string]int{
		"grpc-web.grpc.health.v1.Health.Check.success": 2, "grpc.grpc_health_v1_Health.Check.5": 1, "grpc.grpc_health_v1_Health.Check.total": 3,
		"grpc.grpc_health_v1_Health.Check.request_message_count": 3, "grpc.grpc_health_v1_Health.Check.response_message_count": 2,
	} {
		p.waitStat("cluster.up."+name, want)
	}
	wantContains(t, "statistics", p.admin("/stats").body, "cluster.up.grpc.grpc_health_v1_Health.Check.upstream_rq_time")
	wantHeaders(t, c.postText(healthCheckPath, "%%%%", "content-type", textType).header, "grpc-message", "Bad gRPC-web request, invalid base64 data.")
	refused := c.postText("/plain/Call", call, "content-type", binaryType)
	refused.want(t, 403, "")
	wantHeaders(t, refused.header, "grpc-status", "7", "grpc-message", "100%25 wrong%0A")

	// A stream's first message does not wait for its end.
	watch := must(c.http.Do(c.request("POST", "/grpc.health.v1.Health/Watch", strings.NewReader(encode(call)), "content-type", textType, "accept", textType)))(t)
	defer watch.Body.Close()
	first := make([]byte, len(encode(answer)))
	must(io.ReadFull(watch.Body, first))(t)
	wantEqual(t, "first message", string(first), encode(answer))
}

func TestGRPCBridgeForHTTP1(t *testing.T) {
	t.Parallel()
	failing := startUpstream(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("content-type", "application/grpc")
		_, _ = io.WriteString(w, grpcFramed(0, "part"))
		w.Header().Set(http.TrailerPrefix+"grpc-status", "13")
	})
	p := startProxy(t, gateway(listener{
		filters: []string{
			extension("bridge", "filters.http.grpc_http1_bridge.v3.Config", "upgrade_protobuf_to_grpc: true, ignore_query_parameters: true"),
			extension("stats", "filters.http.grpc_stats.v3.FilterConfig",
				"individual_method_stats_allowlist: {services: [{name: grpc.health.v1.Health, method_names: [Check]}]}"),
		},
		routes: []string{"{match: {prefix: /failing}, route: {cluster: failing}}", otherRoutes},
	}, startHealthServer(t), cluster{name: "failing", endpoints: []string{failing.address()}, protocol: h2}))
	c := p.client(h1)
	got := c.postText(healthCheckPath+"?cache=no", grpcFramed(0, healthOfKnown), "content-type", "application/grpc")
	got.want(t, 200, grpcFramed(0, healthServing))
	wantHeaders(t, got.header, "grpc-status", "0", "content-length", "7")
	c.postText(healthCheckPath, healthOfKnown, "content-type", "application/x-protobuf").want(t, 200, healthServing)
	failed := c.postText("/failing/Call", grpcFramed(0, ""), "content-type", "application/grpc")
	wantEqual(t, "status", failed.status, 503)
	wantHeaders(t, failed.header, "grpc-status", "13")
	p.waitStat("cluster.up.grpc.grpc.health.v1.Health.Check.success", 2)
	p.waitStat("cluster.failing.grpc.failure", 1)
}
