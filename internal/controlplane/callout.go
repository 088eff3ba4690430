package controlplane

import (
	"log/slog"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// CalloutClusters carries calls to servers that are not control planes.
type CalloutClusters interface {
	Clusters
	// Expect is RequireStatic, except that it allows for a cluster that CDS has yet to bring.
	Expect(s compile.Scope, name string)
}

// NewCalloutDialer returns a dialer for the servers that filters and telemetry call. Their
// clusters may come late, and their refusal is no lock-out of the proxy, so it reports to nobody.
func NewCalloutDialer(clusters CalloutClusters, files *filewatch.Watcher, exchanger Exchanger) *Dialer {
	return NewDialer(Options{
		Log: slog.New(slog.DiscardHandler), Stats: new(stats.Store).Root(), Clusters: lateClusters{clusters}, Files: files, Exchanger: exchanger,
	})
}

type lateClusters struct{ CalloutClusters }

func (c lateClusters) RequireStatic(s compile.Scope, name string) { c.Expect(s, name) }
