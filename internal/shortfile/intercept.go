package shortfile

import (
	"slices"
	"strings"

	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"
	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	inspectorv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/listener/tls_inspector/v3"
	internalv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/internal_upstream/v3"
	rawv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/raw_buffer/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"google.golang.org/protobuf/types/known/durationpb"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/pemtext"
	"github.com/sendling/sendling/internal/userpath"
)

// interceptName is that of the internal listener in which intercepted tunnels end, and of its cluster.
const interceptName = "intercept"

// generatedCA is the name of the secret that is the CA in memory.
const generatedCA = "interception-ca"

func (c *compiler) addInterception(s compile.Scope, upstreams []*upstream) {
	intercepted := slices.DeleteFunc(slices.Clone(upstreams), func(u *upstream) bool { return !u.intercepted() })
	if len(intercepted) == 0 && c.file.GetIntercept() == nil {
		return
	}
	// Every entry has its routes here, so that a reload cannot leave an open tunnel to a wider one.
	var routes []*routev3.Route
	for _, u := range upstreams {
		routes = append(routes, u.requestRoutes()...)
	}
	chain := func() *listenerv3.FilterChain {
		return c.filterChain(interceptName, &egressv1.Gate{Entrance: &egressv1.Gate_Intercepted_{Intercepted: &egressv1.Gate_Intercepted{}}}, routes)
	}
	secure := chain()
	secure.FilterChainMatch = &listenerv3.FilterChainMatch{TransportProtocol: "tls"}
	secure.TransportSocketConnectTimeout = durationpb.New(headersTimeout)
	secure.TransportSocket = transportSocket("envoy.transport_sockets.tls", &tlsv3.DownstreamTlsContext{CommonTlsContext: &tlsv3.CommonTlsContext{
		CustomTlsCertificateSelector: extension("sendling.mint", &egressv1.Mint{Ca: c.interceptionCA(s, intercepted)}),
		AlpnProtocols:                []string{"h2", "http/1.1"},
	}})
	c.addListener(s, &listenerv3.Listener{
		Name:              interceptName,
		ListenerSpecifier: &listenerv3.Listener_InternalListener{InternalListener: &listenerv3.Listener_InternalListenerConfig{}},
		ListenerFilters: []*listenerv3.ListenerFilter{{
			Name: "envoy.filters.listener.tls_inspector", ConfigType: &listenerv3.ListenerFilter_TypedConfig{TypedConfig: compile.Pack(&inspectorv3.TlsInspector{})},
		}},
		ListenerFiltersTimeout: durationpb.New(headersTimeout),
		// Some clients tunnel http:// too.
		FilterChains: []*listenerv3.FilterChain{secure, chain()},
	})

	cluster := &clusterv3.Cluster{
		Name: interceptName, CircuitBreakers: wideBreakers(),
		TransportSocket: transportSocket("envoy.transport_sockets.internal_upstream", &internalv3.InternalUpstreamTransport{
			TransportSocket: transportSocket("envoy.transport_sockets.raw_buffer", &rawv3.RawBuffer{}),
		}),
	}
	setEndpoint(cluster, &corev3.Address{Address: &corev3.Address_EnvoyInternalAddress{EnvoyInternalAddress: &corev3.EnvoyInternalAddress{
		AddressNameSpecifier: &corev3.EnvoyInternalAddress_ServerListenerName{ServerListenerName: interceptName},
	}}})
	c.addCluster(s, cluster, nil)
}

func (c *compiler) interceptionCA(s compile.Scope, intercepted []*upstream) *tlsv3.SdsSecretConfig {
	cfg := c.file.GetIntercept()
	if cfg.GetCa() != nil {
		if cfg.GetWriteCa() != "" {
			s.Field("write_ca").Fail("it is for the CA in memory, and ca gives your own", "remove it")
		}
		c.warnOfHostsOutside(cfg.GetCa().GetCert(), intercepted)
		return c.certificate(s.Field("ca"), cfg.GetCa())
	}
	ca := &secretsv1.GeneratedCa{WriteCertificateTo: cfg.GetWriteCa()}
	needsTrust := false
	for _, u := range intercepted {
		needsTrust = needsTrust || !u.GetPlaintext() && u.GetLocalPort() == ""
		if address, isLiteral := u.pattern.address(); isLiteral {
			ca.IpAddresses = append(ca.IpAddresses, address.String())
		} else {
			ca.DnsNames = append(ca.DnsNames, strings.TrimPrefix(u.pattern.host, "*."))
		}
	}
	// In one order, so that a reload makes a new CA only for other hosts.
	ca.DnsNames, ca.IpAddresses = slices.Compact(slices.Sorted(slices.Values(ca.DnsNames))), slices.Compact(slices.Sorted(slices.Values(ca.IpAddresses)))
	if needsTrust && cfg.GetWriteCa() == "" {
		s.Warn("clients have no way to trust the CA that is made in memory; set intercept: {write_ca: ca.pem}, or use sendling run")
	}
	return c.addSource(s.Field("write_ca"), generatedCA, &secretsv1.Source{Kind: &secretsv1.Source_GeneratedCa{GeneratedCa: ca}})
}

// warnOfHostsOutside holds the hosts against the name constraints of the CA in a file. Others report a bad file.
func (c *compiler) warnOfHostsOutside(path string, intercepted []*upstream) {
	data, _ := compile.ReadFile(c.resolve(path))
	bundle, err := pemtext.ParseRoots(data)
	if err != nil || len(bundle.Certificates[0].PermittedDNSDomains) == 0 {
		return
	}
	ca := bundle.Certificates[0]
	for _, u := range intercepted {
		permits := func(domain string) bool {
			return strings.HasSuffix("."+u.pattern.host, "."+strings.TrimPrefix(strings.ToLower(domain), "."))
		}
		if _, isLiteral := u.pattern.address(); !isLiteral && !u.GetPlaintext() && !slices.ContainsFunc(ca.PermittedDNSDomains, permits) {
			u.at.Field("host").Warn("clients will refuse its certificate, since the CA under intercept may vouch only for " + strings.Join(ca.PermittedDNSDomains, ", "))
		}
	}
}

// CAFile returns the file to which a compiled bootstrap writes the certificate of its CA, or "".
func CAFile(bootstrap *bootstrapv3.Bootstrap) string {
	sources := new(secretsv1.Sources)
	if bootstrap.GetBootstrapExtensions()[0].GetTypedConfig().UnmarshalTo(sources) != nil {
		return ""
	}
	path := sources.GetSecrets()[generatedCA].GetGeneratedCa().GetWriteCertificateTo()
	return userpath.ResolveOptional(sources.GetDirectory(), path)
}
