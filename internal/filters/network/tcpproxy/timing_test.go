package tcpproxy

import (
	"context"
	"net"
	"testing"
	"testing/synctest"
	"time"

	tcpproxyv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/tcp_proxy/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// unreachable is a cluster that refuses every connection at once.
type unreachable struct{ extension.Cluster }

func (unreachable) Count(extension.RouterEvent) {}

func (unreachable) Dial(context.Context, *message.Info, extension.Selection) (net.Conn, error) {
	return nil, &message.UpstreamError{Reason: message.ConnectFailure}
}

type allUnreachable struct{ extension.Clusters }

func (allUnreachable) Expect(compile.Scope, string)         {}
func (allUnreachable) Get(string) (extension.Cluster, bool) { return unreachable{}, true }

func TestWaits(t *testing.T) {
	tests := []struct {
		name, config string
		// Every connection lasts from least to most, and some last beyond the middle.
		least, most time.Duration
	}{
		{"back-off", `max_connect_attempts { value: 2 } backoff_options { base_interval { seconds: 4 } }`, 0, 4 * time.Second},
		{"its limit", `max_connect_attempts { value: 3 } backoff_options { base_interval { seconds: 4 } max_interval { seconds: 4 } }`, 0, 8 * time.Second},
		{"jitter", `max_connect_attempts { value: 9999 } backoff_options { base_interval { seconds: 4 } }
			max_downstream_connection_duration { seconds: 10 } max_downstream_connection_duration_jitter_percentage { value: 50 }`, 10 * time.Second, 15 * time.Second},
	}
	for _, tt := range tests {
		synctest.Test(t, func(t *testing.T) {
			services := &extension.Services{Clusters: allUnreachable{}, RootStats: new(stats.Store).Root()}
			ctx := extension.Context{Scope: compiletest.NewResource(t).Scope(), Services: services}
			proxy := build(ctx, compiletest.Parse(t, &tcpproxyv3.TcpProxy{}, `stat_prefix: "t" cluster: "c" `+tt.config))
			var longest time.Duration
			for range 100 {
				start := time.Now()
				proxy.Serve(&message.Conn{Remote: &net.TCPAddr{}, Closing: t.Context()}, nil)
				took := time.Since(start)
				if longest = max(longest, took); took < tt.least || took > tt.most {
					t.Fatalf("%s: a connection lasted %v", tt.name, took)
				}
			}
			if longest < (tt.least+tt.most)/2 {
				t.Errorf("%s: no connection lasted more than %v", tt.name, longest)
			}
		})
	}
}
