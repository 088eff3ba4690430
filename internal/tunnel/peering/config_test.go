package peering

import (
	"testing"
	"time"

	hbonev1 "github.com/sendling/sendling/api/hbone/v1"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/tunnel"
)

func TestPoolOptions(t *testing.T) {
	got := Options(compiletest.NewResource(t).Scope(), compiletest.Parse(t, new(hbonev1.Pool), `max_tunnels_per_connection: 1
		stream_window: 70000 connection_window: 80000 idle_timeout {seconds: 2} ping_interval {seconds: 3} ping_timeout {seconds: 4}`))
	want := tunnel.Options{
		MaxStreams: 1, StreamWindow: 70000, ConnectionWindow: 80000,
		IdleTimeout: 2 * time.Second, PingInterval: 3 * time.Second, PingTimeout: 4 * time.Second,
	}
	if got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestBadPoolOptions(t *testing.T) {
	for text, problem := range map[string]string{
		"stream_window: 65534": "does not allow 65534", "connection_window: 2147483648": "does not allow 2147483648",
		"idle_timeout {seconds: -1}": "not positive", "ping_interval {}": "not positive", "ping_timeout {seconds: -1}": "not positive",
	} {
		t.Run(text, func(t *testing.T) {
			resource := compiletest.NewResource(t)
			Options(resource.Scope(), compiletest.Parse(t, new(hbonev1.Pool), text))
			compiletest.WantProblem(t, resource, problem)
		})
	}
}
