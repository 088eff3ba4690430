package protocol

import (
	"testing"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/compile/compiletest"
)

func TestCompileHTTP3(t *testing.T) {
	inQUIC := func(fields string) string { return "quic_protocol_options {" + fields + "}" }
	for text, change := range map[string]func(*codec.HTTP3Options){
		"disallow_obs_text {value: false}":                                                       func(o *codec.HTTP3Options) { o.ASCIIValues = false },
		"disable_connection_flow_control_for_streams: true":                                      func(o *codec.HTTP3Options) { o.QUIC.ConnectionWindow = 101 * 16 << 20 },
		inQUIC("initial_stream_window_size {value: 1}"):                                          func(o *codec.HTTP3Options) { o.QUIC.StreamWindow = 16 << 10 },
		inQUIC("initial_connection_window_size {value: 70000}"):                                  func(o *codec.HTTP3Options) { o.QUIC.ConnectionWindow = 70000 },
		inQUIC("idle_network_timeout {seconds: 60}"):                                             func(o *codec.HTTP3Options) { o.QUIC.IdleTimeout = time.Minute },
		inQUIC("connection_keepalive {max_interval {}}"):                                         func(o *codec.HTTP3Options) { o.QUIC.Keepalive = 0 },
		inQUIC("connection_keepalive {max_interval {seconds: 9} initial_interval {seconds: 1}}"): func(o *codec.HTTP3Options) { o.QUIC.Keepalive = time.Second },
	} {
		want := codec.DefaultOptions().HTTP3
		change(&want)
		if got := CompileHTTP3(compiletest.Parse(t, new(corev3.Http3ProtocolOptions), text)); got != want {
			t.Errorf("%s gave %+v, want %+v", text, got, want)
		}
	}
}
