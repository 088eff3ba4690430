package health

import (
	"context"
	"fmt"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/transport"
)

// probe speaks a check's protocol to one endpoint. It belongs to one goroutine.
type probe interface {
	// check fails if the endpoint gave no complete answer. The caller sees that ctx ends.
	check(ctx context.Context) (result, error)
	// disconnect closes any connection that was kept, and waits for that.
	disconnect()
}

type verdict uint8

const (
	passed verdict = iota
	// refused is a wrong answer.
	refused
	// retriable is an answer among retriable_statuses.
	retriable
	unreachable
	timedOut
	// withdrawn is the endpoint's own request, made outside any check.
	withdrawn
)

// isFinal reports whether the verdict overrides unhealthy_threshold.
func (v verdict) isFinal() bool { return v == refused || v == withdrawn }

type result struct {
	verdict verdict
	// reason is logged, so it quotes no text of the endpoint's, which could echo a secret.
	reason            string
	degraded, exclude bool
	// status is that of an HTTP check's wrong answer.
	status uint32
}

func refusal(format string, args ...any) result {
	return result{verdict: refused, reason: fmt.Sprintf(format, args...)}
}

func (c *Checker) compileProbe(s compile.Scope, cfg *corev3.HealthCheck) func(Target) probe {
	var tls transport.Target
	if alpn := cfg.GetTlsOptions().GetAlpnProtocols(); len(alpn) > 0 {
		tls = transport.Target{ALPN: alpn, OverrideALPN: true}
		for i, name := range alpn {
			if len(name) == 0 || len(name) > 255 {
				s.Field("tls_options").Field("alpn_protocols").Index(i).Fail("a protocol's name has 1 to 255 bytes", `write a name such as "h2" or "http/1.1"`)
			}
		}
	}
	switch {
	case cfg.GetHttpHealthCheck() != nil:
		return c.compileHTTP(s.Field("http_health_check"), cfg.GetHttpHealthCheck(), tls).newProbe
	case cfg.GetGrpcHealthCheck() != nil:
		return c.compileGRPC(s.Field("grpc_health_check"), cfg.GetGrpcHealthCheck(), tls).newProbe
	}
	return compileTCP(s.Field("tcp_health_check"), cfg.GetTcpHealthCheck(), tls).newProbe
}
