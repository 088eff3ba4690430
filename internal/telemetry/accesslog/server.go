package accesslog

import (
	"log/slog"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/controlplane"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Clusters carries calls to access log servers.
type Clusters interface {
	controlplane.Clusters
	// Expect is RequireStatic, except that it allows for a cluster that CDS has yet to bring.
	Expect(s compile.Scope, name string)
}

// UseGRPC says how gRPC logs reach their servers, and who they say they are. It must come
// before one is compiled.
func (ss *Sinks) UseGRPC(clusters Clusters, files *filewatch.Watcher, exchanger controlplane.Exchanger, node *corev3.Node) {
	ss.node = node
	// A log server's refusal is no lock-out of the proxy, so this dialer reports to nobody.
	ss.dialer = controlplane.NewDialer(controlplane.Options{
		Log: slog.New(slog.DiscardHandler), Stats: new(stats.Store).Root(), Clusters: logClusters{clusters}, Files: files, Exchanger: exchanger,
	})
}

// logClusters lets a log server's cluster come late.
type logClusters struct{ Clusters }

func (c logClusters) RequireStatic(s compile.Scope, name string) { c.Expect(s, name) }
