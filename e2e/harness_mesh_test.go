package e2e

import (
	"context"
	"crypto/tls"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/mesh/workloadpb"
)

// meshPlane serves Istio's addresses and policies over delta ADS, wildcard or on demand:
//
//	plane := startMeshPlane(t, meshPlaneOptions{})
//	api := meshWorkload("api", "127.0.0.2")
//	plane.put(api, meshService("api", "10.96.0.1", 80, 8080, api))
type meshPlane struct {
	discoveryv3.UnimplementedAggregatedDiscoveryServiceServer
	t       *testing.T
	options meshPlaneOptions
	address string

	mu         sync.Mutex
	stopServer func()
	version    int
	// resources are by type URL, and then by name.
	resources map[string]map[string]*discoveryv3.Resource
	// endpoints has the services of each workload.
	endpoints map[string][]string
	changed   chan struct{}
	nodes     []*corev3.Node
	refused   int
	nacks     []string
}

type meshPlaneOptions struct {
	// listen opens the socket, and again after each restart. The default is a loopback port.
	listen func() net.Listener
	tls    *tls.Config
	// authenticate refuses a stream by returning an error. ctx has gRPC's metadata and peer.
	authenticate func(ctx context.Context) error
	// register adds further services, such as catest's, which do their own authentication.
	register func(*grpc.Server)
}

func startMeshPlane(t *testing.T, options meshPlaneOptions) *meshPlane {
	if options.listen == nil {
		address := reservedAddress(t)
		options.listen = func() net.Listener { return listenOnceFree(t, address) }
	}
	m := &meshPlane{
		t: t, options: options, changed: make(chan struct{}), endpoints: make(map[string][]string),
		resources: map[string]map[string]*discoveryv3.Resource{workloadpb.AddressURL: {}, workloadpb.AuthorizationURL: {}},
	}
	m.address = m.start()
	t.Cleanup(m.stop)
	return m
}

// start brings a stopped control plane back, with its resources.
func (m *meshPlane) start() (address string) {
	options := []grpc.ServerOption{grpc.WaitForHandlers(true)}
	if m.options.tls != nil {
		options = append(options, grpc.Creds(credentials.NewTLS(m.options.tls)))
	}
	server, socket := grpc.NewServer(options...), m.options.listen()
	discoveryv3.RegisterAggregatedDiscoveryServiceServer(server, m)
	if m.options.register != nil {
		m.options.register(server)
	}
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(socket) })
	m.mu.Lock()
	defer m.mu.Unlock()
	m.stopServer = func() {
		server.Stop()
		serving.Wait()
	}
	return socket.Addr().String()
}

// stop cuts every connection, and refuses new ones.
func (m *meshPlane) stop() {
	m.mu.Lock()
	stop := m.stopServer
	m.mu.Unlock()
	stop()
}

// dropStreams cuts every connection, so that clients must shake hands and authenticate anew.
func (m *meshPlane) dropStreams() {
	m.stop()
	m.start()
}

// put adds or replaces each *workloadpb.Workload, *workloadpb.Service and *workloadpb.Authorization.
func (m *meshPlane) put(messages ...proto.Message) {
	m.update(func() {
		for _, message := range messages {
			typeURL, resource := workloadpb.AddressURL, &discoveryv3.Resource{Version: strconv.Itoa(m.version)}
			alias := func(network string, raw []byte) {
				ip, _ := netip.AddrFromSlice(raw)
				resource.Aliases = append(resource.Aliases, network+"/"+ip.String())
			}
			switch typed := message.(type) {
			case *workloadpb.Workload:
				resource.Name, message = typed.GetUid(), &workloadpb.Address{Type: &workloadpb.Address_Workload{Workload: typed}}
				m.endpoints[resource.Name] = slices.Collect(maps.Keys(typed.GetServices()))
				for _, ip := range typed.GetAddresses() {
					alias(typed.GetNetwork(), ip)
				}
			case *workloadpb.Service:
				address := &workloadpb.Address{Type: &workloadpb.Address_Service{Service: typed}}
				resource.Name, message = address.ResourceName(), address
				for _, vip := range typed.GetAddresses() {
					alias(vip.GetNetwork(), vip.GetAddress())
				}
			case *workloadpb.Authorization:
				typeURL, resource.Name = workloadpb.AuthorizationURL, typed.ResourceName()
			default:
				m.t.Fatalf("a mesh has no %T", message)
			}
			resource.Resource = &anypb.Any{TypeUrl: typeURL, Value: must(proto.Marshal(message))(m.t)}
			m.resources[typeURL][resource.Name] = resource
		}
	})
}

// remove takes a workload's uid, a service's namespace/hostname, or a policy's namespace/name.
func (m *meshPlane) remove(name string) {
	m.update(func() {
		for _, byName := range m.resources {
			delete(byName, name)
		}
	})
}

func (m *meshPlane) update(change func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.version++
	change()
	close(m.changed)
	m.changed = make(chan struct{})
}

// streams returns the node of each stream that was let in.
func (m *meshPlane) streams() []*corev3.Node {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clone(m.nodes)
}

// refusals counts the streams that authenticate refused.
func (m *meshPlane) refusals() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.refused
}

// rejections returns the message of every NACK.
func (m *meshPlane) rejections() []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clone(m.nacks)
}

// meshWatch is one stream's subscription to one type.
type meshWatch struct {
	wildcard, answered bool
	// names are those subscribed to, and asked those of them that await an answer.
	names, asked []string
	// held has the version of each resource that the client holds.
	held map[string]string
}

func (m *meshPlane) DeltaAggregatedResources(stream discoveryv3.AggregatedDiscoveryService_DeltaAggregatedResourcesServer) error {
	ctx := stream.Context()
	if m.options.authenticate != nil {
		if err := m.options.authenticate(ctx); err != nil {
			m.mu.Lock()
			defer m.mu.Unlock()
			m.refused++
			return status.Error(codes.Unauthenticated, err.Error())
		}
	}
	requests := make(chan *discoveryv3.DeltaDiscoveryRequest)
	go func() {
		defer close(requests)
		for req, err := stream.Recv(); err == nil; req, err = stream.Recv() {
			select {
			case requests <- req:
			case <-ctx.Done():
			}
		}
	}()
	watches := make(map[string]*meshWatch)
	for nonce := 0; ; {
		responses, changed := m.owed(watches)
		for _, resp := range responses {
			nonce++
			resp.Nonce = strconv.Itoa(nonce)
			if err := stream.Send(resp); err != nil {
				return err
			}
		}
		select {
		case <-changed:
		case req, open := <-requests:
			if !open {
				return nil
			}
			m.take(watches, req)
		}
	}
}

func (m *meshPlane) take(watches map[string]*meshWatch, req *discoveryv3.DeltaDiscoveryRequest) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(watches) == 0 {
		m.nodes = append(m.nodes, req.GetNode())
	}
	if detail := req.GetErrorDetail(); detail != nil {
		m.nacks = append(m.nacks, detail.GetMessage())
	}
	subscribe, unsubscribe := req.GetResourceNamesSubscribe(), req.GetResourceNamesUnsubscribe()
	w := watches[req.GetTypeUrl()]
	if w == nil {
		w = &meshWatch{wildcard: len(subscribe) == 0, held: make(map[string]string)}
		maps.Copy(w.held, req.GetInitialResourceVersions())
		watches[req.GetTypeUrl()] = w
	}
	w.wildcard = (w.wildcard || slices.Contains(subscribe, "*")) && !slices.Contains(unsubscribe, "*")
	dropped := func(name string) bool { return name == "*" || slices.Contains(unsubscribe, name) }
	w.names = slices.DeleteFunc(append(w.names, subscribe...), dropped)
	w.asked = slices.DeleteFunc(append(w.asked, subscribe...), dropped)
}

// owed returns what a stream has yet to be sent, and a channel that is closed at the next update.
func (m *meshPlane) owed(watches map[string]*meshWatch) (responses []*discoveryv3.DeltaDiscoveryResponse, changed <-chan struct{}) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for typeURL, w := range watches {
		resp := &discoveryv3.DeltaDiscoveryResponse{TypeUrl: typeURL, SystemVersionInfo: strconv.Itoa(m.version)}
		all := m.resources[typeURL]
		for name, r := range all {
			// As istiod does, it sends a service's endpoints with it.
			wanted := w.wildcard || meshResourceIsIn(r, w.names) ||
				slices.ContainsFunc(m.endpoints[name], func(service string) bool { return meshResourceIsIn(all[service], w.names) })
			if wanted && w.held[name] != r.GetVersion() || meshResourceIsIn(r, w.asked) {
				resp.Resources, w.held[name] = append(resp.Resources, r), r.GetVersion()
			}
		}
		for name := range w.held {
			if all[name] == nil {
				resp.RemovedResources = append(resp.RemovedResources, name)
				delete(w.held, name)
			}
		}
		for _, name := range w.asked {
			if !slices.ContainsFunc(resp.Resources, func(r *discoveryv3.Resource) bool { return meshResourceIsIn(r, []string{name}) }) {
				resp.RemovedResources = append(resp.RemovedResources, name)
			}
		}
		if !w.answered || len(resp.Resources)+len(resp.RemovedResources) > 0 {
			responses = append(responses, resp)
		}
		w.answered, w.asked = true, nil
	}
	return responses, m.changed
}

func meshResourceIsIn(r *discoveryv3.Resource, names []string) bool {
	return slices.ContainsFunc(names, func(name string) bool { return name == r.GetName() || slices.Contains(r.GetAliases(), name) })
}

// meshNamespace holds all that the builders below make.
const meshNamespace = "shop"

// meshIdentity is that of the meshWorkload of this name.
func meshIdentity(name string) string {
	return "spiffe://cluster.local/ns/" + meshNamespace + "/sa/" + name
}

// meshWorkload takes tunnels, and has a service account of its own name.
func meshWorkload(name, ip string) *workloadpb.Workload {
	return &workloadpb.Workload{
		Uid: "Kubernetes//Pod/" + meshNamespace + "/" + name, Name: name, Namespace: meshNamespace, ServiceAccount: name,
		WorkloadName: name, CanonicalName: name, CanonicalRevision: "v1",
		Addresses: [][]byte{netip.MustParseAddr(ip).AsSlice()}, TunnelProtocol: workloadpb.Workload_HBONE,
	}
}

// meshService is NAME.shop.svc.cluster.local. It adds itself to its endpoints, so put those afterwards.
func meshService(name, vip string, port, targetPort uint16, endpoints ...*workloadpb.Workload) *workloadpb.Service {
	service := &workloadpb.Service{
		Name: name, Namespace: meshNamespace, Hostname: name + "." + meshNamespace + ".svc.cluster.local",
		Addresses: []*workloadpb.NetworkAddress{{Address: netip.MustParseAddr(vip).AsSlice()}},
		Ports:     []*workloadpb.Port{{ServicePort: uint32(port), TargetPort: uint32(targetPort)}},
	}
	for _, w := range endpoints {
		if w.Services == nil {
			w.Services = make(map[string]*workloadpb.PortList)
		}
		w.Services[meshNamespace+"/"+service.GetHostname()] = &workloadpb.PortList{Ports: service.GetPorts()}
	}
	return service
}

// meshPolicy applies to the whole namespace, and matches the named workloads as clients.
func meshPolicy(name string, action workloadpb.Authorization_Action, clients ...string) *workloadpb.Authorization {
	match := &workloadpb.Match{}
	for _, client := range clients {
		principal := meshIdentity(client)[len("spiffe://"):]
		match.Principals = append(match.Principals, &workloadpb.StringMatch{MatchType: &workloadpb.StringMatch_Exact{Exact: principal}})
	}
	return &workloadpb.Authorization{
		Name: name, Namespace: meshNamespace, Scope: workloadpb.Authorization_NAMESPACE, Action: action,
		Groups: []*workloadpb.Group{{Rules: []*workloadpb.Rules{{Matches: []*workloadpb.Match{match}}}}},
	}
}
