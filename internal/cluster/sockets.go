package cluster

import (
	"slices"
	"sync"
	"sync/atomic"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	http11v3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/http_11_proxy/v3"
	internalv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/internal_upstream/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	hbonev1 "github.com/sendling/sendling/api/hbone/v1"
	parentv1 "github.com/sendling/sendling/api/parent/v1"
	"github.com/sendling/sendling/internal/cluster/pool"
	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/transport"
)

// matchNamespace is the metadata that transport_socket_matches looks at.
const matchNamespace = "envoy.transport_socket_match"

// transportSocket is one way in which a cluster reaches its endpoints.
type transportSocket struct {
	name string
	// labels are what an endpoint's metadata must hold for it to use this socket.
	labels map[string]*structpb.Value
	// fallback is true for the cluster's own transport_socket.
	fallback bool
	// matcher is set on that one, if the cluster has a transport_socket_matcher.
	matcher *socketMatcher
	// scope is where it is configured.
	scope   compile.Scope
	matched *stats.Counter

	// passthrough is nil without internal_upstream.
	passthrough *passthrough
	// tunnel is nil unless the endpoints are behind an HBONE peer.
	tunnel *hbone
	// parent is nil unless they may be behind an HTTP proxy.
	parent *parent
	// header is nil unless a PROXY header goes first, within any tunnel and before any TLS.
	header *proxyHeader
	// tls is that to the endpoint itself, and nil for plaintext.
	tls *transport.Client
	// quic is nil unless the socket is a QuicUpstreamTransport.
	quic *codec.QUICOptions
	// pools lacks its Breakers until the cluster is in service.
	pools pool.Config

	// generation is that of the certificates and CA bundles behind the pooled connections.
	generation atomic.Pointer[generation]
	renewing   sync.Mutex
}

type generation struct{ endpoint, peer transport.Generation }

// transportSockets are those of transport_socket_matches, and then the cluster's own. They
// end with the first that has no labels, since without a matcher no endpoint gets past it.
type transportSockets []*transportSocket

func (c *Cluster) compileSockets(s compile.Scope, cfg *clusterv3.Cluster, deps transport.Deps) (all transportSockets) {
	add := func(s compile.Scope, name string, labels *structpb.Struct, socket *corev3.TransportSocket) {
		compiled := c.compileSocket(s, socket, cfg.GetMetadata().GetFilterMetadata(), deps)
		compiled.name, compiled.labels = name, labels.GetFields()
		all = append(all, compiled)
	}
	for i, match := range cfg.GetTransportSocketMatches() {
		at := s.Field("transport_socket_matches").Index(i).Field("transport_socket")
		if match.GetTransportSocket() == nil {
			at.Fail("no transport socket is given", "set one; envoy.transport_sockets.raw_buffer is plaintext")
		}
		add(at, match.GetName(), match.GetMatch(), match.GetTransportSocket())
	}
	add(s.Field("transport_socket"), "default", nil, cfg.GetTransportSocket())
	all[len(all)-1].fallback = true

	if matcher := cfg.GetTransportSocketMatcher(); matcher != nil {
		all.useMatcher(s, matcher, c.manager.root)
	} else {
		all = all[:1+slices.IndexFunc(all, func(s *transportSocket) bool { return len(s.labels) == 0 })]
	}
	for _, s := range all {
		if s.matched = new(stats.Counter); len(cfg.GetTransportSocketMatches()) > 0 {
			s.matched = deps.Stats.Sub(s.name).Counter("total_match_count")
		}
	}
	return all
}

// compileSocket takes the sockets that wrap another from the outside in. own is the cluster's metadata.
func (c *Cluster) compileSocket(s compile.Scope, cfg *corev3.TransportSocket, own metadata, deps transport.Deps) *transportSocket {
	t := &transportSocket{scope: s}
	if cfg == nil {
		t.tls = transport.CompileClient(s, deps, cfg)
		return t
	}
	if transport.IsQUICUpstream(cfg) {
		t.tls, t.quic = transport.CompileQUICClient(s, deps, cfg), &c.http.codec.HTTP3.QUIC
		return t
	}
	s, cfg = t.unwrapProxyHeader(s, cfg, deps.Stats)
	if wrapper := new(internalv3.InternalUpstreamTransport); cfg.GetTypedConfig().MessageIs(wrapper) {
		s = s.Field("typed_config")
		compile.Unpack(s, cfg.GetTypedConfig(), wrapper)
		t.passthrough = &passthrough{sources: wrapper.GetPassthroughMetadata(), cluster: own}
		for i, source := range wrapper.GetPassthroughMetadata() {
			if kind := source.GetKind(); kind.GetRequest() != nil || kind.GetRoute() != nil {
				s.Field("passthrough_metadata").Index(i).Field("kind").Fail("this kind of metadata cannot be passed on", "use host or cluster")
			}
		}
		s, cfg = s.Field("transport_socket"), wrapper.GetTransportSocket()
	}
	headerFirst := t.header != nil
	if wrapper := new(hbonev1.Upstream); cfg.GetTypedConfig().MessageIs(wrapper) {
		s = s.Field("typed_config")
		compile.Unpack(s, cfg.GetTypedConfig(), wrapper)
		t.tunnel = c.compileHBONE(s, wrapper, deps)
		s, cfg = s.Field("transport_socket"), wrapper.GetTransportSocket()
	} else if wrapper := new(parentv1.Proxy); cfg.GetTypedConfig().MessageIs(wrapper) {
		s = s.Field("typed_config")
		compile.Unpack(s, cfg.GetTypedConfig(), wrapper)
		t.parent = c.compileParent(s, wrapper, deps)
		s, cfg = s.Field("transport_socket"), wrapper.GetTransportSocket()
	} else if wrapper := new(http11v3.Http11ProxyUpstreamTransport); cfg.GetTypedConfig().MessageIs(wrapper) {
		s = s.Field("typed_config")
		compile.Unpack(s, cfg.GetTypedConfig(), wrapper)
		t.parent = c.compileHTTP11Proxy(s, wrapper, deps)
		s, cfg = s.Field("transport_socket"), wrapper.GetTransportSocket()
	}
	if headerFirst && (t.tunnel != nil || t.parent != nil) {
		t.scope.Fail("a PROXY header cannot go to an HBONE peer or a parent proxy", "put the PROXY protocol socket inside the other, so that the endpoint gets the header")
	}
	s, cfg = t.unwrapProxyHeader(s, cfg, deps.Stats)
	t.tls = transport.CompileClient(s, deps, cfg)
	return t
}

// sharePools gives each socket the settings that all the cluster's pools have.
func (all transportSockets) sharePools(shared pool.Config) {
	for _, s := range all {
		if s.pools = shared; s.tls != nil {
			s.pools.Refusal = s.tls.Refusal
		}
	}
}

func (all transportSockets) choose(t *target) *transportSocket {
	if s := all.byMatcher(t.metadata, t.localityMetadata); s != nil {
		return s
	}
	return all.match(t.metadata[matchNamespace], t.localityMetadata[matchNamespace])
}

// match asks the locality only if no entry of transport_socket_matches suits the endpoint.
// As in Envoy, an entry without labels suits them all.
func (all transportSockets) match(endpoint, locality *structpb.Struct) *transportSocket {
	if all[len(all)-1].matcher != nil {
		return all.byMatcher(metadata{matchNamespace: endpoint}, metadata{matchNamespace: locality})
	}
	for _, labels := range []*structpb.Struct{endpoint, locality} {
		for _, s := range all {
			if !s.fallback && s.suits(labels) {
				return s
			}
		}
	}
	return all[len(all)-1]
}

func (t *transportSocket) suits(labels *structpb.Struct) bool {
	for key, want := range t.labels {
		if !proto.Equal(labels.GetFields()[key], want) {
			return false
		}
	}
	return true
}

func (all transportSockets) haveTLS() bool {
	return slices.ContainsFunc(all, func(s *transportSocket) bool { return s.tls != nil })
}

// areMixed reports whether an endpoint's metadata decides between TLS and plaintext.
func (all transportSockets) areMixed() bool {
	return slices.ContainsFunc(all, func(s *transportSocket) bool { return s.secured() != all[0].secured() })
}

// scheme is https if it is that for any endpoint.
func (all transportSockets) scheme() string { return schemeOf(all.haveTLS()) }

func (t *transportSocket) scheme() string { return schemeOf(t.tls != nil) }

func schemeOf(tls bool) string {
	if tls {
		return "https"
	}
	return "http"
}

// passesNames reports whether a connection to a named host can be made without its address.
func (t *transportSocket) passesNames() bool {
	if t.tunnel != nil {
		return t.tunnel.peerAddress != "" && t.tunnel.useHostname
	}
	return t.parent.choose("") != ""
}

// secured reports whether connections depend on certificates or CA bundles.
func (t *transportSocket) secured() bool { return t.tls != nil || t.tunnel != nil }

// unverified reports whether the socket speaks TLS to the endpoint and accepts any certificate.
// An HBONE peer is always verified.
func (t *transportSocket) unverified() bool { return t.tls != nil && !t.tls.VerifiesPeer() }

// renewIfRotated retires those of c's connections that were made with an earlier certificate
// or CA bundle. Requests that notice the change together all wait until that is done.
func (t *transportSocket) renewIfRotated(c *Cluster) {
	if t.isCurrent(t.latest()) {
		return
	}
	t.renewing.Lock()
	defer t.renewing.Unlock()
	if latest := t.latest(); !t.isCurrent(latest) {
		c.forEach(func(e *endpoint) {
			if e.socket == t {
				e.pool.Renew()
			}
		})
		t.generation.Store(&latest)
	}
}

func (t *transportSocket) latest() (g generation) {
	if t.tls != nil {
		g.endpoint = t.tls.Generation()
	}
	if t.tunnel != nil {
		g.peer = t.tunnel.tls.Generation()
	}
	return g
}

func (t *transportSocket) isCurrent(g generation) bool {
	pooled := t.generation.Load()
	return pooled != nil && *pooled == g
}
