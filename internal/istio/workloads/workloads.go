// Package workloads names the mesh's workloads by their addresses, for telemetry.
package workloads

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/istio/peer"
	"github.com/sendling/sendling/internal/mesh/workloadpb"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/xds"
)

// Index holds what istiod has sent. It is safe for concurrent use, and a nil one knows nobody.
type Index struct {
	// network is the proxy's own.
	network string
	total   *stats.Gauge

	mu     sync.RWMutex
	byName map[string]*workload
	// byAddress has the best claim first. A pod may be announced before its address's last holder is withdrawn.
	byAddress map[netip.Addr][]*workload
}

type workload struct {
	text      peer.Text
	addresses []netip.Addr
}

// NewIndex returns an empty index, which counts its addresses in total.
func NewIndex(network string, total *stats.Gauge) *Index {
	return &Index{network: network, total: total, byName: make(map[string]*workload), byAddress: make(map[netip.Addr][]*workload)}
}

// IsFacility lets filters find the index.
func (*Index) IsFacility() {}

// Apply implements [xds.Consumer]. A workload that cannot be read keeps its last description.
func (x *Index) Apply(update xds.Update) error {
	var errs []error
	for _, name := range update.Removed {
		x.put(name, nil, false)
	}
	for _, resource := range update.Changed {
		if resource.Err != nil {
			errs = append(errs, fmt.Errorf("workload %q: %w", resource.Name, resource.Err))
			continue
		}
		cfg := resource.Message.(*workloadpb.Workload)
		x.put(resource.Name, describe(cfg), cfg.GetNetwork() == x.network)
	}
	return errors.Join(errs...)
}

// put removes the name if w is nil. The newest workload of our own network has the best claim to an address.
func (x *Index) put(name string, w *workload, ourNetwork bool) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if old := x.byName[name]; old != nil {
		delete(x.byName, name)
		for _, address := range old.addresses {
			x.byAddress[address] = slices.DeleteFunc(x.byAddress[address], func(other *workload) bool { return other == old })
			if len(x.byAddress[address]) == 0 {
				delete(x.byAddress, address)
			}
		}
	}
	if w != nil {
		x.byName[name] = w
		for _, address := range w.addresses {
			place := len(x.byAddress[address])
			if ourNetwork {
				place = 0
			}
			x.byAddress[address] = slices.Insert(x.byAddress[address], place, w)
		}
	}
	x.total.Set(int64(len(x.byAddress)))
}

// describe returns nil for a workload on its node's network, whose address is not its own.
func describe(cfg *workloadpb.Workload) *workload {
	if cfg.GetNetworkMode() == workloadpb.Workload_HOST_NETWORK {
		return nil
	}
	p := peer.Peer{
		Type: strings.ToLower(cfg.GetWorkloadType().String()), Workload: cfg.GetWorkloadName(), Name: cfg.GetName(),
		Cluster: cfg.GetClusterId(), Namespace: cmp.Or(cfg.GetNamespace(), "default"),
		Service: cfg.GetCanonicalName(), Revision: cfg.GetCanonicalRevision(),
		App: cfg.GetCanonicalName(), Version: cfg.GetCanonicalRevision(),
		Region: cfg.GetLocality().GetRegion(), Zone: cfg.GetLocality().GetZone(),
	}
	p.Identity = "spiffe://" + cmp.Or(cfg.GetTrustDomain(), "cluster.local") + "/ns/" + p.Namespace + "/sa/" + cmp.Or(cfg.GetServiceAccount(), "default")
	w := &workload{text: p.Text()}
	for _, raw := range cfg.GetAddresses() {
		if address, ok := netip.AddrFromSlice(raw); ok {
			w.addresses = append(w.addresses, address.Unmap())
		}
	}
	return w
}

// Client returns the workload that a connection from remote comes from, or "".
func (x *Index) Client(remote net.Addr) peer.Text {
	if tcp, ok := remote.(*net.TCPAddr); ok && x != nil {
		return x.at(tcp.AddrPort().Addr())
	}
	return ""
}

// Endpoint returns the workload behind an endpoint, or "". That of an internal listener is the one
// that its metadata has the listener tunnel to, unless a gateway to another network stands between.
func (x *Index) Endpoint(address string, metadata map[string]*structpb.Struct) peer.Text {
	if x == nil {
		return ""
	}
	if strings.HasPrefix(address, "envoy://") {
		if metadata["istio"].GetFields()["double_hbone"] != nil {
			return ""
		}
		address = metadata["envoy.filters.listener.original_dst"].GetFields()["local"].GetStringValue()
	}
	if address == "" {
		return ""
	}
	parsed, err := netip.ParseAddrPort(address)
	if err != nil {
		return ""
	}
	return x.at(parsed.Addr())
}

func (x *Index) at(address netip.Addr) peer.Text {
	x.mu.RLock()
	defer x.mu.RUnlock()
	if claims := x.byAddress[address.Unmap().WithZone("")]; len(claims) > 0 {
		return claims[0].text
	}
	return ""
}
