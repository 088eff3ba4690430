package health

import (
	"context"
	"crypto/tls"
	"net"
	"sync/atomic"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	"go.uber.org/goleak"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/codec/http1"
	"github.com/sendling/sendling/internal/codec/http2"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/transport"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// rig compiles the check of one cluster.
type rig struct {
	t        *testing.T
	resource *compile.Resource
	cluster  Cluster
	checker  *Checker
	// tls is nil for plaintext.
	tls   *tls.Config
	dials atomic.Int32
}

func newRig(t *testing.T) *rig {
	resource, options := compiletest.NewResource(t), codec.DefaultOptions()
	return &rig{t: t, resource: resource, cluster: Cluster{
		Name: "up", Scheme: "http", HTTP2: true, Stats: new(stats.Store).Root(), Log: resource.Scope().Log(),
		NewClient: func(conn net.Conn, useHTTP2 bool, owner codec.ConnOwner) codec.ClientConn {
			if useHTTP2 {
				return http2.NewClient(conn, &options, owner)
			}
			return http1.NewClient(conn, &options, owner)
		},
	}}
}

// compile gives a check without a timeout one that no test reaches.
func (r *rig) compile(text string) *rig {
	cfg := compiletest.Parse(r.t, &corev3.HealthCheck{}, text)
	if cfg.GetTimeout() == nil {
		cfg.Timeout = compiletest.Parse(r.t, &corev3.HealthCheck{}, "timeout { seconds: 60 }").GetTimeout()
	}
	r.checker = Compile(r.resource.Scope(), []*corev3.HealthCheck{cfg}, r.cluster)
	return r
}

func (r *rig) override(text string) Override {
	return CompileOverride(r.resource.Scope(), compiletest.Parse(r.t, &endpointv3.Endpoint_HealthCheckConfig{}, text))
}

func (r *rig) target(address net.Addr) Target {
	return Target{Addresses: func() []net.Addr { return []net.Addr{address} }, Dial: r.dial, Changed: func() {}}
}

func (r *rig) dial(ctx context.Context, addresses []net.Addr, target transport.Target) (net.Conn, error) {
	r.dials.Add(1)
	conn, err := new(net.Dialer).DialContext(ctx, addresses[0].Network(), addresses[0].String())
	if err != nil {
		return nil, err
	}
	if r.tls == nil {
		return socket.Wrap(conn), nil
	}
	cfg := r.tls.Clone()
	cfg.NextProtos = target.ALPN
	secured := tls.Client(socket.Wrap(conn), cfg)
	return secured, secured.HandshakeContext(ctx)
}

// prober returns a function that runs one check, outside any schedule.
func (r *rig) prober(target Target) func() result {
	r.t.Helper()
	if problems := r.resource.Problems(); len(problems) > 0 {
		r.t.Fatal(problems)
	}
	monitor, p := r.checker.Watch(target), r.checker.newProbe(target)
	r.t.Cleanup(p.disconnect)
	return func() result { return monitor.check(p) }
}

func (r *rig) stat(name string) int {
	scope := r.cluster.Stats.Sub("health_check")
	return int(scope.Counter(name).Value()) + int(scope.Gauge(name).Value())
}

func (r *rig) wantStats(want map[string]int) {
	r.t.Helper()
	for name, value := range want {
		wantEqual(r.t, name, r.stat(name), value)
	}
}

func listen(t *testing.T) net.Listener {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func wantEqual[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s = %+v, want %+v", what, got, want)
	}
}

var pass = result{verdict: passed}
