package shortfile

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"net/netip"
	"time"

	xdscorev3 "github.com/cncf/xds/go/xds/core/v3"
	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	forwardv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/clusters/dynamic_forward_proxy/v3"
	dnscachev3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/dynamic_forward_proxy/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	httpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/upstreams/http/v3"
	matcherv3 "github.com/envoyproxy/go-control-plane/envoy/type/matcher/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
	hbonev1 "github.com/sendling/sendling/api/hbone/v1"
	parentv1 "github.com/sendling/sendling/api/parent/v1"
	"github.com/sendling/sendling/internal/compile"
)

const (
	connectTimeout = 10 * time.Second
	// mostAtOnce replaces Envoy's 1,024 connections and requests, since every tunnel is one.
	mostAtOnce  = 100_000
	httpOptions = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions"
)

// clusterNames are the ways to one entry's hosts. Those that it has no use for are empty.
type clusterNames struct {
	// plain is without TLS, and carries tunnels too.
	plain string
	// secure is over TLS. So is upgrade, which keeps to HTTP/1.1, as few servers take WebSockets over HTTP/2.
	secure, upgrade string
}

func (c *compiler) addClusters(u *upstream) {
	name, wrap, cache := u.clusterName(), c.compileWay(u), dnsCache(u.refused)
	add := func(name string, socket *corev3.TransportSocket, options *httpv3.HttpProtocolOptions) string {
		if socket != nil {
			options.UpstreamHttpProtocolOptions = &corev3.UpstreamHttpProtocolOptions{AutoSni: true, AutoSanValidation: true}
		}
		options.HttpFilters = injectors(u.credentials)
		path := c.addCluster(u.at, &clusterv3.Cluster{
			Name: name, LbPolicy: clusterv3.Cluster_CLUSTER_PROVIDED, TransportSocket: wrap(socket),
			ConnectTimeout: durationpb.New(connectTimeout), CircuitBreakers: wideBreakers(),
			ClusterDiscoveryType: &clusterv3.Cluster_ClusterType{ClusterType: &clusterv3.Cluster_CustomClusterType{
				Name: "envoy.clusters.dynamic_forward_proxy",
				TypedConfig: compile.Pack(&forwardv3.ClusterConfig{
					ClusterImplementationSpecifier: &forwardv3.ClusterConfig_DnsCacheConfig{DnsCacheConfig: cache},
					// The check that this lifts is for a cluster with TLS.
					AllowInsecureClusterOptions: socket == nil,
				}),
			}},
		}, options)
		for i, credential := range u.credentials {
			c.note(path.Field("typed_extension_protocol_options").Key(httpOptions).Field("http_filters").Index(i), credential.at)
		}
		return name
	}
	if u.GetPlaintext() || !u.intercepted() {
		u.clusters.plain = add(name+"/plain", nil, http1())
	}
	if !u.GetPlaintext() {
		tls := transportSocket("envoy.transport_sockets.tls", &tlsv3.UpstreamTlsContext{
			CommonTlsContext: clientTLS(c.certificate(u.at.Field("client_cert"), u.GetClientCert()), c.bundle(u.at, u.GetCa(), u.GetCaSecret())),
		})
		u.clusters.secure = add(name, tls, &httpv3.HttpProtocolOptions{
			UpstreamProtocolOptions: &httpv3.HttpProtocolOptions_AutoConfig{AutoConfig: &httpv3.HttpProtocolOptions_AutoHttpConfig{
				HttpProtocolOptions: &corev3.Http1ProtocolOptions{EnableTrailers: true},
			}},
		})
		u.clusters.upgrade = add(name+"/upgrade", tls, http1())
	}
}

// addCluster returns the cluster's path. options may be nil.
func (c *compiler) addCluster(s compile.Scope, cluster *clusterv3.Cluster, options *httpv3.HttpProtocolOptions) compile.Path {
	if options != nil {
		cluster.TypedExtensionProtocolOptions = map[string]*anypb.Any{httpOptions: compile.Pack(options)}
	}
	path := compile.Path("static_resources.clusters").Index(len(c.static.Clusters))
	c.note(path, s)
	c.static.Clusters = append(c.static.Clusters, cluster)
	return path
}

// compileWay returns what puts a socket, which is nil for plaintext, within the entry's tunnel if it has one.
func (c *compiler) compileWay(u *upstream) func(*corev3.TransportSocket) *corev3.TransportSocket {
	peer, parent := u.GetHbone(), c.compileParent(u.at.Field("proxy"), u.GetProxy())
	if peer != nil && parent != nil || u.GetDirect() && (peer != nil || parent != nil) {
		u.at.Fail("hbone, proxy and direct each say how the host is reached", "keep one of them")
	}
	if u.takesFilesParent() {
		parent = c.parent
	}
	switch s := u.at.Field("hbone"); {
	case peer != nil:
		cfg := &hbonev1.Upstream{
			Certificate: c.certificate(s.Field("client_cert"), peer.GetClientCert()), CaBundle: c.bundle(s, peer.GetCa(), peer.GetCaSecret()),
			PeerIdentities: peer.GetIdentity(), BearerToken: c.optionalSecret(s.Field("bearer"), peer.GetBearer()),
		}
		if peer.GetClientCert() == nil || cfg.GetCaBundle() == nil || len(peer.GetIdentity()) == 0 {
			s.Fail("HBONE is mutual TLS with a known peer", "set client_cert, ca and identity")
		}
		if address := peer.GetPeer(); address != "" {
			cfg.Peer, cfg.Target = &hbonev1.Upstream_PeerAddress{PeerAddress: address}, &hbonev1.Upstream_UseHostname{UseHostname: true}
		}
		return func(inner *corev3.TransportSocket) *corev3.TransportSocket {
			cfg.TransportSocket = inner
			return transportSocket("sendling.hbone", cfg)
		}
	case parent != nil:
		return func(inner *corev3.TransportSocket) *corev3.TransportSocket {
			parent.TransportSocket = inner
			return transportSocket("sendling.parent", parent)
		}
	}
	return func(socket *corev3.TransportSocket) *corev3.TransportSocket { return socket }
}

func (u *upstream) takesFilesParent() bool {
	return u.GetHbone() == nil && u.GetProxy() == nil && !u.GetDirect()
}

// compileParent returns nil if cfg is.
func (c *compiler) compileParent(s compile.Scope, cfg *egressv1.ParentProxy) *parentv1.Proxy {
	if cfg == nil {
		return nil
	}
	if host, port, ok := splitAddress(cfg.GetAddress()); !ok || host == "" || port == 0 {
		s.Field("address").Fail("this is not a host and a port", "write it like proxy.example.com:3128, and give any password as a secret")
	}
	if cfg.GetUser() != "" && cfg.GetPassword() == "" {
		s.Field("user").Fail("there is a user but no password", "add password: NAME, which names a secret")
	}
	return &parentv1.Proxy{Address: cfg.GetAddress(), User: cfg.GetUser(), Password: c.optionalSecret(s.Field("password"), cfg.GetPassword())}
}

// dnsCache is named after its ranges, since caches of one name must agree, across a reload too.
func dnsCache(refused []netip.Prefix) *dnscachev3.DnsCacheConfig {
	digest := sha256.Sum256(fmt.Append(nil, refused))
	cache := &dnscachev3.DnsCacheConfig{Name: fmt.Sprintf("egress_%x", digest[:6]), DnsLookupFamily: clusterv3.Cluster_ALL}
	for _, prefix := range refused {
		cache.ResolvedAddressFilter = cmp.Or(cache.ResolvedAddressFilter, new(matcherv3.AddressMatcher))
		cache.ResolvedAddressFilter.Ranges = append(cache.ResolvedAddressFilter.Ranges,
			&xdscorev3.CidrRange{AddressPrefix: prefix.Addr().String(), PrefixLen: wrapperspb.UInt32(uint32(prefix.Bits()))})
	}
	return cache
}

// clientTLS verifies by ca or, if that is nil, by the system's roots. certificate may be nil.
func clientTLS(certificate, ca *tlsv3.SdsSecretConfig, names ...*tlsv3.SubjectAltNameMatcher) *tlsv3.CommonTlsContext {
	common, validation := new(tlsv3.CommonTlsContext), &tlsv3.CertificateValidationContext{MatchTypedSubjectAltNames: names}
	if certificate != nil {
		common.TlsCertificateSdsSecretConfigs = []*tlsv3.SdsSecretConfig{certificate}
	}
	if ca == nil {
		validation.SystemRootCerts = &tlsv3.CertificateValidationContext_SystemRootCerts{}
		common.ValidationContextType = &tlsv3.CommonTlsContext_ValidationContext{ValidationContext: validation}
		return common
	}
	common.ValidationContextType = &tlsv3.CommonTlsContext_CombinedValidationContext{
		CombinedValidationContext: &tlsv3.CommonTlsContext_CombinedCertificateValidationContext{
			DefaultValidationContext: validation, ValidationContextSdsSecretConfig: ca,
		},
	}
	return common
}

func http1() *httpv3.HttpProtocolOptions {
	return &httpv3.HttpProtocolOptions{UpstreamProtocolOptions: explicitly(&httpv3.HttpProtocolOptions_ExplicitHttpConfig{
		ProtocolConfig: &httpv3.HttpProtocolOptions_ExplicitHttpConfig_HttpProtocolOptions{HttpProtocolOptions: &corev3.Http1ProtocolOptions{EnableTrailers: true}},
	})}
}

func explicitly(cfg *httpv3.HttpProtocolOptions_ExplicitHttpConfig) *httpv3.HttpProtocolOptions_ExplicitHttpConfig_ {
	return &httpv3.HttpProtocolOptions_ExplicitHttpConfig_{ExplicitHttpConfig: cfg}
}

func wideBreakers() *clusterv3.CircuitBreakers {
	most := wrapperspb.UInt32(mostAtOnce)
	return &clusterv3.CircuitBreakers{Thresholds: []*clusterv3.CircuitBreakers_Thresholds{{MaxConnections: most, MaxPendingRequests: most, MaxRequests: most}}}
}

func transportSocket(name string, cfg proto.Message) *corev3.TransportSocket {
	return &corev3.TransportSocket{Name: name, ConfigType: &corev3.TransportSocket_TypedConfig{TypedConfig: compile.Pack(cfg)}}
}

func setEndpoint(cluster *clusterv3.Cluster, address *corev3.Address) {
	endpoint := &endpointv3.LbEndpoint{HostIdentifier: &endpointv3.LbEndpoint_Endpoint{Endpoint: &endpointv3.Endpoint{Address: address}}}
	cluster.LoadAssignment = &endpointv3.ClusterLoadAssignment{
		ClusterName: cluster.GetName(), Endpoints: []*endpointv3.LocalityLbEndpoints{{LbEndpoints: []*endpointv3.LbEndpoint{endpoint}}},
	}
}
