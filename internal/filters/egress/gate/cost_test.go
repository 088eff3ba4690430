//go:build !race

package gate

import (
	"crypto/tls"
	"net"
	"testing"
	"time"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/egress/destination"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/accesslog"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

type fixedRoute struct{ oneRoute }

func (r *fixedRoute) Match(*message.Request) message.Route { return r }

// interceptedRequest returns a function that sends one request of a tunnel through a gate that audits.
func interceptedRequest(tb testing.TB) func() {
	scope := new(stats.Store).Root()
	lines := accesslog.NewSinks(nil, nil, nil, scope).Lines(compiletest.NewResource(tb).Scope(), "stdout")
	g := &gate{entrance: intercepted{}, auditor: auditor{lines: lines, allowed: scope.Counter("a"), denied: scope.Counter("d")}}
	opened := visit{to: destination.Destination{Host: "api.test", Port: 8443}, client: "127.0.0.1:50000", caller: caller{name: "ci"}}
	conn := &message.Conn{
		Remote: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: 50000}, TLS: new(tls.ConnectionState), ServerName: "api.test",
		State: opened.addTo(nil, message.SharedOnce).Shared(),
	}
	routes := &fixedRoute{oneRoute{entry: &entry{upstream: "api.test:8443", credentials: []string{"api"}}}}
	req := &message.Request{Method: "GET", Path: "/repos/acme/site?page=2", Info: &message.Info{Conn: conn, Routes: routes, Start: time.Now()}}
	reply := &message.Response{Status: 200}
	var next message.Handler = message.HandlerFunc(func(*message.Request) (*message.Response, error) { return reply, nil })
	return func() {
		req.Authority, req.Info.State = "api.test:8443", conn.State
		if resp, err := g.RoundTrip(req, next); resp != reply {
			tb.Fatalf("the gate answered %+v, %v", resp, err)
		}
	}
}

func TestAnInterceptedRequestAllocatesOnlyItsState(t *testing.T) {
	if n := testing.AllocsPerRun(100, interceptedRequest(t)); n > 1 {
		t.Errorf("%v allocations, want 1", n)
	}
}

func BenchmarkInterceptedRequest(b *testing.B) {
	once := interceptedRequest(b)
	b.ReportAllocs()
	for b.Loop() {
		once()
	}
}
