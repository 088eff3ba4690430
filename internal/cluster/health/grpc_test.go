package health

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
)

func TestGRPC(t *testing.T) {
	seen := make(chan string, 10)
	server := grpc.NewServer(grpc.UnaryInterceptor(func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		md, _ := metadata.FromIncomingContext(ctx)
		_, hasDeadline := ctx.Deadline()
		seen <- fmt.Sprint(md[":authority"], md["user-agent"], md["x-a"], hasDeadline)
		return next(ctx, req)
	}))
	service, listener := health.NewServer(), listen(t)
	grpc_health_v1.RegisterHealthServer(server, service)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)

	whole := newRig(t).compile("grpc_health_check {}")
	wantEqual(t, "the whole server", whole.prober(whole.target(listener.Addr()))(), pass)
	wantEqual(t, "request", <-seen, "[up] [Envoy/HC] [] true")

	r := newRig(t).compile(`grpc_health_check { service_name: "api" authority: "api.test" initial_metadata { header { key: "x-a" value: "1" } } }`)
	check := r.prober(r.target(listener.Addr()))
	wantEqual(t, "an unknown service", check(), refusal("gRPC status NotFound"))
	wantEqual(t, "request", <-seen, "[api.test] [Envoy/HC] [1] true")
	for status, want := range map[grpc_health_v1.HealthCheckResponse_ServingStatus]result{
		grpc_health_v1.HealthCheckResponse_SERVING:     pass,
		grpc_health_v1.HealthCheckResponse_NOT_SERVING: refusal("the service is NOT_SERVING"),
		grpc_health_v1.HealthCheckResponse_UNKNOWN:     refusal("the service is UNKNOWN"),
	} {
		service.SetServingStatus("api", status)
		wantEqual(t, status.String(), check(), want)
	}
	wantEqual(t, "connections", r.dials.Load(), 1)
}

func TestGRPCAnswersThatBreakTheProtocol(t *testing.T) {
	const serving, malformed = "\x00\x00\x00\x00\x02\x08\x01", "the answer is not one uncompressed HealthCheckResponse"
	for name, c := range map[string]struct {
		status                int
		body, trailer, reason string
	}{
		"a sound one":       {200, serving, "0", ""},
		"an HTTP error":     {503, serving, "0", "HTTP status 503"},
		"no status":         {200, serving, "", "the answer has no gRPC status"},
		"an error after it": {200, serving, "14", "gRPC status Unavailable"},
		"no message":        {200, "", "0", malformed},
		"two messages":      {200, serving + serving, "0", malformed},
		"half a message":    {200, serving[:6], "0", malformed},
		"compressed":        {200, "\x01" + serving[1:], "0", malformed},
		"not protobuf":      {200, serving[:5] + "\xff\xff", "0", malformed},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t).compile("grpc_health_check {}")
			got := r.prober(r.target(serveHTTP(t, func(w http.ResponseWriter, req *http.Request) {
				_, _ = io.Copy(io.Discard, req.Body)
				w.Header().Set("Content-Type", "application/grpc")
				if c.trailer != "" {
					w.Header().Set(http.TrailerPrefix+"Grpc-Status", c.trailer)
				}
				w.WriteHeader(c.status)
				_, _ = io.WriteString(w, c.body)
			})))()
			wantEqual(t, "reason", got.reason, c.reason)
			wantEqual(t, "refused", got.verdict == refused, c.reason != "")
		})
	}
}
