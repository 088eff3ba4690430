// Package workloaddiscovery is Istio's metadata_discovery bootstrap extension, which fetches
// the workloads that its other filters name peers by.
package workloaddiscovery

import (
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/istio/istiopb"
	"github.com/sendling/sendling/internal/istio/workloads"
	"github.com/sendling/sendling/internal/mesh/workloadpb"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/xds"
)

// Extension registers envoy.bootstrap.workload_discovery.
func Extension() extension.Extension {
	return extension.Extension{
		Tables:    []support.Table{support.Honour(&istiopb.BootstrapExtension{}, "config_source")},
		Bootstrap: extension.NewFactory(build),
	}
}

// build awaits nothing, since a proxy that cannot name its peers can still serve them.
func build(ctx extension.Context, cfg *istiopb.BootstrapExtension) extension.Facility {
	if _, twice := extension.Find[*workloads.Index](ctx.Services); twice {
		ctx.Fail("this extension is configured twice", "remove one of the two")
	}
	scope := ctx.RootStats.Sub("workload_discovery")
	index := workloads.NewIndex(ctx.Node.GetMetadata().GetFields()["NETWORK"].GetStringValue(), scope.Gauge("total"))
	at := ctx.Scope.Field("config_source")
	at.Tolerate("no peer is named by its address", func() {
		if cfg.GetConfigSource() == nil {
			at.Fail("no source is given for the workloads", "write {ads: {}}")
		} else if source := ctx.Discovery.Compile(at, cfg.GetConfigSource()); source != nil {
			kind := xds.ForeignType(workloadpb.WorkloadURL, "workload", (*workloadpb.Workload)(nil))
			source.Subscribe(at, xds.Watch{Type: kind, Consumer: index, Stats: scope})
		}
	})
	return index
}
