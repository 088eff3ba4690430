package proxy

import (
	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sendling/sendling/internal/cluster"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/staging"
	"github.com/sendling/sendling/internal/xds"
)

type (
	clusterSet     = staging.Set[*clusterv3.Cluster, *cluster.Cluster]
	clusterVersion = staging.Version[*clusterv3.Cluster, *cluster.Cluster]
)

func newClusterSet(services *extension.Services, clusters *cluster.Manager) *clusterSet {
	scope := services.RootStats.Sub("cluster_manager")
	kind := &clusterKind{clusters: clusters, discovery: services.Discovery}
	return staging.NewSet[*clusterv3.Cluster, *cluster.Cluster]("cluster", kind, services, staging.Stats{
		Added:    scope.Counter("cluster_added"),
		Modified: scope.Counter("cluster_modified"),
		Removed:  scope.Counter("cluster_removed"),
		Accepted: scope.Counter("cluster_create_success"),
		Refused:  scope.Counter("cluster_create_failure"),
		Active:   scope.Gauge("active_clusters"),
		Warming:  scope.Gauge("warming_clusters"),
	})
}

// clusterKind puts the clusters of the bootstrap and of CDS into service.
type clusterKind struct {
	clusters  *cluster.Manager
	discovery *xds.Client
	resumeCDS func()
}

func (k *clusterKind) Compile(ctx extension.Context, _ string, cfg *clusterv3.Cluster) *cluster.Cluster {
	return k.clusters.Compile(ctx, cfg)
}

func (k *clusterKind) Accepted(name string, v *clusterVersion) {
	if !v.Static {
		v.Compiled.MarkDiscovered()
	}
	k.clusters.Declare(name)
}

func (k *clusterKind) Activate(v *clusterVersion) { k.clusters.Add(v.Compiled, v.Resource) }

func (k *clusterKind) Removed(name string) { k.clusters.Remove(name) }

// Warming holds back the acknowledgement of CDS, as Envoy does. A control plane that
// waits for it then sends no route to a cluster that cannot serve yet.
func (k *clusterKind) Warming(warming bool) {
	if warming {
		k.resumeCDS = k.discovery.Pause(xds.ClusterType())
	} else {
		k.resumeCDS()
	}
}

// clustersToCome takes any name on trust, since CDS has yet to answer.
type clustersToCome struct{ *cluster.Manager }

func (c clustersToCome) Require(s compile.Scope, name string) { c.Expect(s, name) }

// clustersDump returns the clusters' part of /config_dump, not yet redacted.
func (p *Proxy) clustersDump() *adminv3.ClustersConfigDump {
	dump := &adminv3.ClustersConfigDump{}
	dynamic := func(v *clusterVersion) *adminv3.ClustersConfigDump_DynamicCluster {
		return &adminv3.ClustersConfigDump_DynamicCluster{VersionInfo: v.Info, Cluster: compile.Pack(v.Config), LastUpdated: timestamppb.New(v.Updated)}
	}
	p.services.Discovery.Update(func() {
		dump.VersionInfo = p.clusterSet.Version()
		for _, e := range p.clusterSet.Entries() {
			switch {
			case e.Static && e.Active != nil:
				dump.StaticClusters = append(dump.StaticClusters, &adminv3.ClustersConfigDump_StaticCluster{
					Cluster: compile.Pack(e.Active.Config), LastUpdated: timestamppb.New(e.Active.Updated),
				})
			case e.Active != nil:
				active := dynamic(e.Active)
				active.ErrorState = e.Failure.Dump()
				dump.DynamicActiveClusters = append(dump.DynamicActiveClusters, active)
			}
			if e.Warming != nil {
				dump.DynamicWarmingClusters = append(dump.DynamicWarmingClusters, dynamic(e.Warming))
			}
		}
	})
	return dump
}
