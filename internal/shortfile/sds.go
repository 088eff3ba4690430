package shortfile

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"net"
	"net/netip"
	"strings"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	httpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/upstreams/http/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	injectorv1 "github.com/sendling/sendling/api/injector/v1"
	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/protopart"
)

// compileSDS adds the cluster of a secret's server, and returns how to ask it.
func (c *compiler) compileSDS(s compile.Scope, name string, cfg *secretsv1.Source) *tlsv3.SdsSecretConfig {
	if cfg.GetRefresh() != nil || cfg.GetOptional() {
		s.Fail("refresh and optional do not apply to a secret that a server pushes", "remove them")
	}
	s, server := s.Field("sds"), cfg.GetSds()
	connection := server.GetConnection()
	// A stream outlives a change to its cluster, so a reload needs another name for another server.
	definition, _ := proto.MarshalOptions{Deterministic: true}.Marshal(server)
	digest, prefix := sha256.Sum256(definition), "sds/"+name
	cluster := &clusterv3.Cluster{Name: fmt.Sprintf("%s/%x", prefix, digest[:4]), ConnectTimeout: cmp.Or(connection.GetTimeout(), durationpb.New(connectTimeout))}
	if connection.GetCluster() != "" || connection.GetAllowPlaintext() || connection.GetPacketMark() != 0 {
		s.Field("connection").Fail("an SDS server is reached directly, over TLS or a Unix socket", "remove cluster, allow_plaintext and packet_mark")
	}
	if path, isSocket := strings.CutPrefix(server.GetAddress(), "unix:"); isSocket && strings.Trim(path, "/") != "" {
		setEndpoint(cluster, &corev3.Address{Address: &corev3.Address_Pipe{Pipe: &corev3.Pipe{Path: c.resolve(strings.TrimPrefix(path, "//"))}}})
		if connection.GetCa() != nil || connection.GetClientCertificate() != nil || connection.GetServerName() != "" {
			s.Field("connection").Fail("a Unix socket is used without TLS", "remove it, or give the address as host:port")
		}
	} else if host, port, ok := splitAddress(server.GetAddress()); ok && host != "" && port != 0 {
		setEndpoint(cluster, protopart.SocketAddress(host, port))
		if net.ParseIP(host) == nil {
			cluster.ClusterDiscoveryType = &clusterv3.Cluster_Type{Type: clusterv3.Cluster_STRICT_DNS}
			cluster.DnsLookupFamily = clusterv3.Cluster_ALL
		}
		cluster.TransportSocket = c.serverTLS(s.Field("connection"), prefix, host, connection)
	} else {
		s.Field("address").Fail("this is not a server's address", "write unix:///path/to/socket, or host:port")
	}

	options := &httpv3.HttpProtocolOptions{UpstreamProtocolOptions: explicitly(&httpv3.HttpProtocolOptions_ExplicitHttpConfig{
		ProtocolConfig: &httpv3.HttpProtocolOptions_ExplicitHttpConfig_Http2ProtocolOptions{Http2ProtocolOptions: &corev3.Http2ProtocolOptions{}},
	})}
	if token := server.GetToken(); token != nil {
		// The server's replies are secrets, and must arrive as they are.
		bearer := &injectorv1.Credential{Secret: c.addSource(s.Field("token"), prefix+"/token", token), AllowEcho: true}
		options.HttpFilters = injectors([]credential{{Credential: bearer}})
	}
	c.addCluster(s, cluster, options)
	service := &corev3.GrpcService{TargetSpecifier: &corev3.GrpcService_EnvoyGrpc_{
		EnvoyGrpc: &corev3.GrpcService_EnvoyGrpc{ClusterName: cluster.GetName(), Authority: "sds"},
	}}
	return &tlsv3.SdsSecretConfig{Name: cmp.Or(server.GetName(), name), SdsConfig: &corev3.ConfigSource{
		ResourceApiVersion: corev3.ApiVersion_V3,
		ConfigSourceSpecifier: &corev3.ConfigSource_ApiConfigSource{ApiConfigSource: &corev3.ApiConfigSource{
			ApiType: corev3.ApiConfigSource_GRPC, TransportApiVersion: corev3.ApiVersion_V3, GrpcServices: []*corev3.GrpcService{service},
		}},
	}}
}

func (c *compiler) serverTLS(s compile.Scope, prefix, host string, cfg *secretsv1.Connection) *corev3.TransportSocket {
	var certificate, ca *tlsv3.SdsSecretConfig
	if cfg.GetClientCertificate() != nil {
		certificate = c.addSource(s.Field("client_certificate"), prefix+"/client_certificate", cfg.GetClientCertificate())
	}
	if cfg.GetCa() != nil {
		ca = c.addSource(s.Field("ca"), prefix+"/ca", bundleSource(cfg.GetCa()))
	}
	name := cmp.Or(cfg.GetServerName(), host)
	tls, san := new(tlsv3.UpstreamTlsContext), &tlsv3.SubjectAltNameMatcher{Matcher: exactly(name)}
	if _, err := netip.ParseAddr(name); err == nil {
		san.SanType = tlsv3.SubjectAltNameMatcher_IP_ADDRESS
	} else if strings.HasPrefix(name, "spiffe://") {
		san.SanType = tlsv3.SubjectAltNameMatcher_URI
	} else {
		san.SanType, tls.Sni = tlsv3.SubjectAltNameMatcher_DNS, name
	}
	tls.CommonTlsContext = clientTLS(certificate, ca, san)
	tls.CommonTlsContext.AlpnProtocols = []string{"h2"}
	return transportSocket("envoy.transport_sockets.tls", tls)
}
