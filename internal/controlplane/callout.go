package controlplane

import (
	"context"
	"log/slog"
	"time"

	"google.golang.org/grpc"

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
// Calls share connections, and follow their GrpcService's timeout and retry_policy.
func NewCalloutDialer(clusters CalloutClusters, files *filewatch.Watcher, exchanger Exchanger) *Dialer {
	d := NewDialer(Options{
		Log: slog.New(slog.DiscardHandler), Stats: new(stats.Store).Root(), Clusters: lateClusters{clusters}, Files: files, Exchanger: exchanger,
	})
	d.callouts = true
	return d
}

// CountCallsIn puts the statistics of google_grpc below root. It comes before anything is compiled.
func (d *Dialer) CountCallsIn(root stats.Scope) { d.opts.Stats = root }

// boundedConn gives a GrpcService's timeout to the unary calls that have no deadline of their own.
type boundedConn struct {
	grpc.ClientConnInterface
	timeout time.Duration
}

func (c boundedConn) Invoke(ctx context.Context, method string, args, reply any, opts ...grpc.CallOption) error {
	if _, bounded := ctx.Deadline(); !bounded {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, c.timeout)
		defer cancel()
	}
	return c.ClientConnInterface.Invoke(ctx, method, args, reply, opts...)
}

type lateClusters struct{ CalloutClusters }

func (c lateClusters) RequireStatic(s compile.Scope, name string) { c.Expect(s, name) }
