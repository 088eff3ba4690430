package discovery

import (
	"slices"
	"strings"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	statuspb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sendling/sendling/internal/compile"
)

const secretType = "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.Secret"

// request is what the requests of both protocols have in common.
type request interface {
	GetNode() *corev3.Node
	GetTypeUrl() string
	GetResponseNonce() string
	GetErrorDetail() *statuspb.Status
}

// wire is a stream of one protocol.
type wire[Request request] interface {
	Recv() (Request, error)
	// subscribe applies a request's names, and reports whether it asks for any anew.
	subscribe(all *subscriptions, req Request) (asks bool, err error)
	// send reports whether there was anything that the protocol can say.
	send(all *subscriptions, r response) (sent bool, err error)
	// ttlSupported reads a node's client features.
	ttlSupported(features []string) bool
}

type response struct {
	nonce   string
	updates []update
	refused []string
	withTTL bool
}

// resource measures the time to live at the last moment.
func (r response) resource(u update) *discoveryv3.Resource {
	resource := &discoveryv3.Resource{Name: u.name, Version: u.version, Resource: u.packed}
	if r.withTTL && !u.expires.IsZero() {
		resource.Ttl = durationpb.New(max(time.Until(u.expires), time.Nanosecond))
	}
	return resource
}

// worldWire is state-of-the-world. A response holds only what has changed, as the protocol allows
// for secrets, so that one that the client rejects does not spoil every later response.
type worldWire struct {
	grpc.BidiStreamingServer[discoveryv3.DiscoveryRequest, discoveryv3.DiscoveryResponse]
}

func (worldWire) ttlSupported(features []string) bool {
	// The protocol's documents spell this both ways.
	unwraps := slices.Contains(features, "xds.config.resource-in-sotw") || slices.Contains(features, "xds.config.supports-resource-in-sotw")
	return unwraps && deltaWire{}.ttlSupported(features)
}

func (worldWire) subscribe(all *subscriptions, req *discoveryv3.DiscoveryRequest) (asks bool, err error) {
	wanted := make(map[string]bool)
	for _, name := range req.GetResourceNames() {
		wanted[name] = true
		asks = asks || all.byName[name] == nil && name != "*"
	}
	for name := range all.byName {
		if !wanted[name] {
			all.remove(name)
		}
	}
	if !asks {
		return false, nil
	}
	held := parseHoldings(req.GetVersionInfo())
	for name := range wanted {
		if err := all.add(name, held[nameTag(name)]); err != nil {
			return false, err
		}
	}
	return true, nil
}

func (w worldWire) send(all *subscriptions, r response) (bool, error) {
	if len(r.updates) == 0 {
		return false, nil
	}
	return true, w.Send(worldResponse(all, r))
}

func worldResponse(all *subscriptions, r response) *discoveryv3.DiscoveryResponse {
	resp := &discoveryv3.DiscoveryResponse{TypeUrl: secretType, Nonce: r.nonce}
	version := []string{emptyVersion}
	for _, u := range r.updates {
		if u.version != emptyVersion {
			version[0], _, _ = strings.Cut(u.version, ":")
		}
		if r.withTTL && !u.expires.IsZero() {
			resp.Resources = append(resp.Resources, compile.Pack(r.resource(u)))
		} else {
			resp.Resources = append(resp.Resources, u.packed)
		}
	}
	for _, name := range all.names() {
		if held := all.byName[name].held; held.kind != "" {
			version = append(version, held.version(nameTag(name)))
		}
	}
	resp.VersionInfo = strings.Join(version, ",")
	return resp
}

type deltaWire struct {
	grpc.BidiStreamingServer[discoveryv3.DeltaDiscoveryRequest, discoveryv3.DeltaDiscoveryResponse]
}

func (deltaWire) ttlSupported(features []string) bool {
	return slices.Contains(features, "xds.config.supports-resource-ttl")
}

func (deltaWire) subscribe(all *subscriptions, req *discoveryv3.DeltaDiscoveryRequest) (asks bool, err error) {
	for _, name := range req.GetResourceNamesUnsubscribe() {
		all.remove(name)
	}
	for _, name := range req.GetResourceNamesSubscribe() {
		_, held := parseVersion(req.GetInitialResourceVersions()[name])
		if err := all.add(name, held); err != nil {
			return false, err
		}
	}
	return len(req.GetResourceNamesSubscribe()) > 0, nil
}

// send lists refused names as removed, which ends a client's wait for them.
func (w deltaWire) send(_ *subscriptions, r response) (bool, error) {
	if len(r.updates)+len(r.refused) == 0 {
		return false, nil
	}
	resp := &discoveryv3.DeltaDiscoveryResponse{TypeUrl: secretType, Nonce: r.nonce, RemovedResources: r.refused}
	for _, u := range r.updates {
		resp.Resources = append(resp.Resources, r.resource(u))
	}
	return true, w.Send(resp)
}
