package xdstest

import (
	"fmt"
	"hash/fnv"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"sync"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/mesh/workloadpb"
)

// Mesh serves the workload and authorization types over delta ADS, to wildcards and on
// demand, in istiod's manner. Register it with any gRPC server. The zero value is ready.
type Mesh struct {
	discoveryv3.UnimplementedAggregatedDiscoveryServiceServer

	mu         sync.Mutex
	resources  map[string]map[string]meshResource
	changed    chan struct{}
	rejections []string
}

type meshResource struct {
	wire *discoveryv3.Resource
	// aliases are its addresses, and services those that it is an endpoint of.
	aliases, services []string
}

// SetAddresses adds or replaces workloads and services, in one push.
func (m *Mesh) SetAddresses(addresses ...*workloadpb.Address) {
	m.change(workloadpb.AddressURL, func(held map[string]meshResource) {
		for _, address := range addresses {
			r := newMeshResource(workloadpb.AddressURL, address.ResourceName(), address)
			alias := func(network string, raw []byte) {
				ip, _ := netip.AddrFromSlice(raw)
				r.aliases = append(r.aliases, network+"/"+ip.String())
			}
			for _, raw := range address.GetWorkload().GetAddresses() {
				alias(address.GetWorkload().GetNetwork(), raw)
			}
			for _, vip := range address.GetService().GetAddresses() {
				alias(vip.GetNetwork(), vip.GetAddress())
			}
			r.services = slices.Collect(maps.Keys(address.GetWorkload().GetServices()))
			held[address.ResourceName()] = r
		}
	})
}

// SetPolicies adds or replaces policies, in one push.
func (m *Mesh) SetPolicies(policies ...*workloadpb.Authorization) {
	m.change(workloadpb.AuthorizationURL, func(held map[string]meshResource) {
		for _, policy := range policies {
			held[policy.ResourceName()] = newMeshResource(workloadpb.AuthorizationURL, policy.ResourceName(), policy)
		}
	})
}

// Remove deletes a resource of the type with that URL.
func (m *Mesh) Remove(url, name string) {
	m.change(url, func(held map[string]meshResource) { delete(held, name) })
}

// Rejections returns the text of each NACK so far.
func (m *Mesh) Rejections() []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clone(m.rejections)
}

func newMeshResource(url, name string, msg proto.Message) meshResource {
	value, err := proto.MarshalOptions{Deterministic: true}.Marshal(msg)
	if err != nil {
		panic(fmt.Sprintf("resource %q: %v", name, err))
	}
	hash := fnv.New64a()
	hash.Write(value)
	return meshResource{wire: &discoveryv3.Resource{Name: name, Version: strconv.FormatUint(hash.Sum64(), 16), Resource: &anypb.Any{TypeUrl: url, Value: value}}}
}

func (m *Mesh) change(url string, edit func(map[string]meshResource)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.resources == nil {
		m.resources = map[string]map[string]meshResource{workloadpb.AddressURL: {}, workloadpb.AuthorizationURL: {}}
	}
	edit(m.resources[url])
	if m.changed != nil {
		close(m.changed)
		m.changed = nil
	}
}

// meshWatch is what one stream wants of one type.
type meshWatch struct {
	wildcard bool
	names    map[string]bool
	// has is the versions that the client holds.
	has map[string]string
	// asked are the names that are owed an answer. opening is true until the first.
	asked   []string
	opening bool
}

// DeltaAggregatedResources serves one stream, until its client leaves or its context ends.
func (m *Mesh) DeltaAggregatedResources(stream discoveryv3.AggregatedDiscoveryService_DeltaAggregatedResourcesServer) error {
	requests, ended := make(chan *discoveryv3.DeltaDiscoveryRequest), make(chan error, 1)
	go func() {
		for {
			req, err := stream.Recv()
			if err != nil {
				ended <- err
				return
			}
			select {
			case requests <- req:
			case <-stream.Context().Done():
				return
			}
		}
	}()
	watches, nonce := make(map[string]*meshWatch), 0
	for {
		responses, changed := m.respond(watches)
		for _, resp := range responses {
			nonce++
			resp.Nonce, resp.SystemVersionInfo = strconv.Itoa(nonce), strconv.Itoa(nonce)
			if err := stream.Send(resp); err != nil {
				return err
			}
		}
		select {
		case req := <-requests:
			m.hear(watches, req)
		case <-changed:
		case err := <-ended:
			return err
		case <-stream.Context().Done():
			return stream.Context().Err()
		}
	}
}

func (m *Mesh) hear(watches map[string]*meshWatch, req *discoveryv3.DeltaDiscoveryRequest) {
	if detail := req.GetErrorDetail(); detail != nil {
		m.mu.Lock()
		m.rejections = append(m.rejections, detail.GetMessage())
		m.mu.Unlock()
	}
	added, dropped := req.GetResourceNamesSubscribe(), req.GetResourceNamesUnsubscribe()
	w := watches[req.GetTypeUrl()]
	if w == nil {
		w = &meshWatch{names: map[string]bool{}, has: map[string]string{}, opening: true}
		w.wildcard = len(added) == 0 || slices.Contains(added, "*") && !slices.Contains(dropped, "*")
		for name, version := range req.GetInitialResourceVersions() {
			w.has[name], w.names[name] = version, true
		}
		watches[req.GetTypeUrl()] = w
	}
	for _, name := range added {
		if name != "*" && !w.names[name] {
			w.names[name], w.asked = true, append(w.asked, name)
		}
	}
	for _, name := range dropped {
		delete(w.names, name)
		delete(w.has, name)
	}
}

func (m *Mesh) respond(watches map[string]*meshWatch) (responses []*discoveryv3.DeltaDiscoveryResponse, changed <-chan struct{}) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, url := range slices.Sorted(maps.Keys(watches)) {
		w := watches[url]
		if resp := w.catchUp(m.resources[url]); w.opening || len(resp.Resources)+len(resp.RemovedResources) > 0 {
			resp.TypeUrl, w.opening = url, false
			responses = append(responses, resp)
		}
	}
	if m.changed == nil {
		m.changed = make(chan struct{})
	}
	return responses, m.changed
}

func (w *meshWatch) catchUp(held map[string]meshResource) *discoveryv3.DeltaDiscoveryResponse {
	resp := new(discoveryv3.DeltaDiscoveryResponse)
	gone := make(map[string]bool)
	for _, asked := range w.asked {
		gone[asked] = true
		for name, r := range held {
			if name == asked || slices.Contains(r.aliases, asked) {
				w.names[name] = true
				delete(w.has, name)
				delete(gone, asked)
			}
		}
	}
	w.asked = nil
	for name, r := range held {
		wanted := w.wildcard || w.names[name] || slices.ContainsFunc(r.services, func(service string) bool { return w.names[service] })
		if wanted && w.has[name] != r.wire.GetVersion() {
			wire := proto.CloneOf(r.wire)
			if w.has[name] = wire.GetVersion(); !w.wildcard {
				wire.Aliases, w.names[name] = r.aliases, true
			}
			resp.Resources = append(resp.Resources, wire)
		}
	}
	for name := range w.has {
		if held[name].wire == nil {
			gone[name] = true
			delete(w.has, name)
		}
	}
	resp.RemovedResources = slices.Sorted(maps.Keys(gone))
	return resp
}
