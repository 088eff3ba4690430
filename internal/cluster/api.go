package cluster

import (
	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"

	"github.com/sendling/sendling/internal/compile"
)

// Remove takes a cluster out of service, or withdraws its declaration.
func (m *Manager) Remove(name string) { m.slots.Delete(name) }

// AllowLate says that CDS may bring more clusters.
func (m *Manager) AllowLate() {}

// Expect implements [extension.Clusters].
func (m *Manager) Expect(s compile.Scope, name string) { m.Require(s, name) }

// Credentials returns the secrets that the named cluster holds.
func (m *Manager) Credentials(name string) []compile.Credential { return nil }

// Status describes the clusters in service, for /clusters.
func (m *Manager) Status() *adminv3.Clusters { return &adminv3.Clusters{} }

// EndpointsDump describes their endpoints, for /config_dump?include_eds.
func (m *Manager) EndpointsDump() *adminv3.EndpointsConfigDump { return &adminv3.EndpointsConfigDump{} }

// Configure takes the bootstrap's cluster_manager, which may be nil. s is its position.
func (m *Manager) Configure(s compile.Scope, cfg *bootstrapv3.ClusterManager) {}

// MarkDiscovered records that CDS sent the cluster.
func (c *Cluster) MarkDiscovered() {}
