package cluster

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"testing"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"

	"github.com/sendling/sendling/internal/codec/protocol"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/transport"
	"github.com/sendling/sendling/internal/warmup"
	"github.com/sendling/sendling/internal/xds"
)

func newChecker(t *testing.T) *support.Checker {
	checker, err := support.NewChecker(support.CoreTables(), matcher.Tables(), protocol.Tables(), transport.Tables(), secret.Tables(), Tables())
	check(t, err)
	return checker
}

// newDiscoveryRig returns a rig that admits clusters as CDS does.
func newDiscoveryRig(t *testing.T) *rig {
	r := newRig(t)
	r.ctx.Checker, r.ctx.Env = newChecker(t), compile.Env{Log: r.ctx.Log()}
	r.manager.AllowLate()
	check(t, r.ctx.Start())
	return r
}

// version is a cluster that was admitted.
type version struct {
	*Cluster
	resource *compile.Resource
}

func (r *rig) admit(text string) (v version, err error) {
	cfg := compiletest.Parse(r.t, &clusterv3.Cluster{}, text+" connect_timeout { seconds: 60 }")
	if listed := cfg.GetLoadAssignment(); listed != nil {
		listed.ClusterName = cfg.GetName()
	}
	v.resource, err = r.ctx.Admit("cluster", cfg.GetName(), cfg, func(ctx extension.Context) { v.Cluster = r.manager.Compile(ctx, cfg) })
	if err == nil {
		r.t.Cleanup(v.resource.Release)
	}
	return v, err
}

// warm admits a version of "up", and waits until it could serve.
func (r *rig) warm(text string) version {
	r.t.Helper()
	v, err := r.admit(`name: "up" ` + text)
	check(r.t, err)
	check(r.t, warmup.Wait(r.t.Context(), v.resource.Gates(), false))
	return v
}

func (r *rig) activate(v version) {
	v.MarkDiscovered()
	r.manager.Add(v.Cluster, v.resource)
	r.resource.Release()
	r.cluster, r.resource = v.Cluster, v.resource
}

func (r *rig) push(text string) {
	r.t.Helper()
	r.activate(r.warm(text))
}

// pushEDS puts an EDS cluster with no endpoints into service. Its file is never read
// again, since the client is not started.
func (r *rig) pushEDS(text string) {
	r.t.Helper()
	path := filepath.Join(r.t.TempDir(), "eds.yaml")
	check(r.t, os.WriteFile(path, fmt.Appendf(nil, `resources: [{"@type": %s, cluster_name: service}]`, xds.EndpointType().URL()), 0o600))
	r.push(fmt.Sprintf(`type: EDS eds_cluster_config { service_name: "service" eds_config { path_config_source { path: %q } } } %s`, path, text))
}

func (r *rig) tryAssign(text string) error {
	cfg := compiletest.Parse(r.t, &endpointv3.ClusterLoadAssignment{}, `cluster_name: "service" `+text)
	return r.cluster.eds.Apply(xds.Update{Version: "v7", Changed: []xds.Resource{{Name: "service", Message: cfg}}})
}

func (r *rig) assign(addresses ...net.Addr) {
	r.t.Helper()
	check(r.t, r.tryAssign(listing(addresses...)))
}

func listed(address net.Addr, fields string) string {
	return " lb_endpoints { endpoint { address {" + addressText(address) + "}} " + fields + "} "
}

func listing(addresses ...net.Addr) string {
	text := "endpoints {"
	for _, address := range addresses {
		text += listed(address, "")
	}
	return text + "}"
}

func inZone(zone string, weight int, fields string) string {
	return fmt.Sprintf(" endpoints { locality { zone: %q } load_balancing_weight { value: %d } %s } ", zone, weight, fields)
}

func checks(kind, interval string) string {
	return fmt.Sprintf(` health_checks { %s timeout { seconds: 60 } interval { %s } no_traffic_interval { %[2]s }
		healthy_threshold { value: 1 } unhealthy_threshold { value: 1 } } `, kind, interval)
}

func tcpChecks(interval string) string { return checks("tcp_health_check {}", interval) }

// wantOnly checks that requests reach each of the addresses, and no other.
func (r *rig) wantOnly(addresses ...net.Addr) {
	r.t.Helper()
	reached := make(map[string]bool)
	for range 2 * len(addresses) {
		reached[r.get("/local")] = true
	}
	for _, address := range addresses {
		if !reached[address.String()] || len(reached) != len(addresses) {
			r.t.Fatalf("reached %v, want %v", reached, addresses)
		}
	}
}
