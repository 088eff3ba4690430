package shortfile

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	rbacfilterv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/rbac/v3"
	routerv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/router/v3"
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/protopart"
)

const (
	// headersTimeout bounds each step before a request is whole enough to be judged.
	headersTimeout = time.Minute
	defaultListen  = "127.0.0.1:3128"
	gateFilter     = "sendling.gate"
	rbacFilter     = "envoy.filters.http.rbac"
	// gatePath leads from a listener to its first chain's Gate.
	gatePath = ".filter_chains[0].filters[0].typed_config.http_filters[0].typed_config"
)

func (c *compiler) addProxyListener(s compile.Scope, upstreams []*upstream) {
	var routes []*routev3.Route
	for _, u := range upstreams {
		routes = append(append(routes, u.tunnelRoute()), u.requestRoutes()...)
	}
	port := &egressv1.Gate_ProxyPort{Callers: c.compileCallers(s.Field("callers"))}
	chain := c.filterChain(ProxyListener, &egressv1.Gate{Entrance: &egressv1.Gate_Proxy{Proxy: port}}, routes)
	chain.TransportSocket = c.proxyTLS(s)
	address := c.bindAddress(s.Field("listen"), cmp.Or(c.file.GetListen(), defaultListen), len(port.GetCallers()) > 0)
	if len(port.GetCallers()) > 0 && c.file.GetTls() == nil && !isLoopback(address) {
		s.Field("listen").Warn("callers' passwords and tokens cross the network in plaintext; set tls")
	}
	path := c.addListener(s.Field("listen"), &listenerv3.Listener{Name: ProxyListener, Address: address, FilterChains: []*listenerv3.FilterChain{chain}})
	c.note(path.Field("filter_chains[0].transport_socket"), s.Field("tls"))
	c.note(path+gatePath+".audit", s.Field("audit"))
	c.noteVerbatim(path+gatePath+".proxy.callers", s.Field("callers"))
}

func (c *compiler) compileCallers(s compile.Scope) map[string]*egressv1.CallerProof {
	proofs := make(map[string]*egressv1.CallerProof)
	for _, name := range slices.Sorted(maps.Keys(c.file.GetCallers())) {
		at, proof := s.Key(name), new(egressv1.CallerProof)
		if name == "" || strings.ContainsFunc(name, func(r rune) bool { return r <= ' ' || r > '~' || strings.ContainsRune(":,/", r) }) {
			at.Fail("this cannot be a caller's name", "use ASCII without spaces, colons, commas or slashes")
		} else if slices.Contains([]string{"as", "plain", "upgrade"}, name) {
			at.Fail("this word is part of the names of clusters", "choose another name")
		}
		switch cfg := c.file.GetCallers()[name].GetProof().(type) {
		case *egressv1.Caller_Password:
			proof.Proof = &egressv1.CallerProof_Password{Password: c.secret(at.Field("password"), cfg.Password)}
		case *egressv1.Caller_Jwt:
			proof.Proof = &egressv1.CallerProof_Jwt{Jwt: cfg.Jwt}
			c.checkOwnSecret(at.Field("jwt").Field("jwks_secret"), cfg.Jwt.GetJwksSecret())
			c.checkOwnSecret(at.Field("jwt").Field("ca_secret"), cfg.Jwt.GetCaSecret())
		case *egressv1.Caller_Certificate:
			proof.Proof = &egressv1.CallerProof_Certificate{Certificate: cfg.Certificate}
			if c.file.GetClientCa() == "" {
				at.Field("certificate").Fail("the proxy asks for no certificate", "set tls and client_ca")
			}
		default:
			at.Fail("nothing says how this caller is known", "set password, jwt or certificate")
		}
		proofs[name] = proof
	}
	return proofs
}

func (c *compiler) proxyTLS(s compile.Scope) *corev3.TransportSocket {
	certificate := c.certificate(s.Field("tls"), c.file.GetTls())
	if certificate == nil {
		if c.file.GetClientCa() != "" && c.file.GetTls() == nil {
			s.Field("client_ca").Fail("the proxy's port has no TLS", "set tls")
		}
		return nil
	}
	common := &tlsv3.CommonTlsContext{TlsCertificateSdsSecretConfigs: []*tlsv3.SdsSecretConfig{certificate}, AlpnProtocols: []string{"h2", "http/1.1"}}
	if path := c.file.GetClientCa(); path != "" {
		common.ValidationContextType = &tlsv3.CommonTlsContext_ValidationContextSdsSecretConfig{
			ValidationContextSdsSecretConfig: c.bundleFile(s.Field("client_ca"), path),
		}
		if !slices.ContainsFunc(slices.Collect(maps.Values(c.file.GetCallers())), func(caller *egressv1.Caller) bool { return caller.GetCertificate() != "" }) {
			s.Field("client_ca").Fail("no caller is known by its certificate, so none would be needed", "add one, as in callers: {batch: {certificate: batch.example.com}}")
		}
	}
	return transportSocket("envoy.transport_sockets.tls", &tlsv3.DownstreamTlsContext{CommonTlsContext: common})
}

func (c *compiler) addLocalPort(u *upstream, upstreams []*upstream) {
	s := u.at.Field("local_port")
	switch {
	case u.GetLocalPort() == "":
		return
	case strings.Contains(u.pattern.String(), wildcard):
		s.Fail("a port leads to one host, and this entry has a *", "give that host an entry of its own")
		return
	case len(u.GetCallers()) > 0:
		s.Fail("a local port does not ask who is calling, and this entry is for some callers only", "remove one of the two")
		return
	}
	name, address := "local/"+u.name(), c.bindAddress(s, u.GetLocalPort(), false)
	port := &egressv1.Gate_LocalPort{Destination: u.pattern.String(), Plaintext: u.GetPlaintext(), AnyHost: !isLoopback(address)}
	warnOfWaysTo(s, address, upstreams)
	forAnyone := *u
	forAnyone.admitted = nil
	chain := c.filterChain(name, &egressv1.Gate{Entrance: &egressv1.Gate_Local{Local: port}}, forAnyone.requestRoutes())
	c.addListener(s, &listenerv3.Listener{Name: name, Address: address, FilterChains: []*listenerv3.FilterChain{chain}})
}

// addListener returns the listener's path.
func (c *compiler) addListener(s compile.Scope, listener *listenerv3.Listener) compile.Path {
	path := compile.Path("static_resources.listeners").Index(len(c.static.Listeners))
	c.note(path, s)
	c.static.Listeners = append(c.static.Listeners, listener)
	return path
}

// compileAudit returns where a gate writes its lines, which is empty for nowhere.
func (c *compiler) compileAudit(s compile.Scope) string {
	where := cmp.Or(c.file.GetAudit(), "stdout")
	switch {
	case where == "off" || where == "false":
		return ""
	case where == "stdout" || where == "stderr":
		return where
	case slices.Contains(strings.Fields("on off yes no true false none stdout stderr -"), strings.ToLower(where)):
		s.Fail("this would be the name of a file", "write off, stdout or stderr, or put ./ before it")
	}
	return c.resolve(where)
}

// filterChain leaves requests as they came, and never times one out.
func (c *compiler) filterChain(name string, gate *egressv1.Gate, routes []*routev3.Route) *listenerv3.FilterChain {
	gate.Audit = c.audit
	manager := &hcmv3.HttpConnectionManager{
		StatPrefix:     name,
		RouteSpecifier: &hcmv3.HttpConnectionManager_RouteConfig{RouteConfig: routeConfiguration(name, routes)},
		HttpFilters: []*hcmv3.HttpFilter{
			httpFilter(gateFilter, gate),
			httpFilter(rbacFilter, &rbacfilterv3.RBAC{}),
			httpFilter("envoy.filters.http.router", &routerv3.Router{SuppressEnvoyHeaders: true}),
		},
		UpgradeConfigs:             []*hcmv3.HttpConnectionManager_UpgradeConfig{{UpgradeType: "websocket"}, {UpgradeType: "CONNECT"}},
		HttpProtocolOptions:        &corev3.Http1ProtocolOptions{AllowAbsoluteUrl: wrapperspb.Bool(true), AcceptHttp_10: true, EnableTrailers: true},
		StreamIdleTimeout:          durationpb.New(0),
		RequestHeadersTimeout:      durationpb.New(headersTimeout),
		ServerHeaderTransformation: hcmv3.HttpConnectionManager_PASS_THROUGH,
		GenerateRequestId:          wrapperspb.Bool(false),
		Proxy_100Continue:          true,
	}
	return &listenerv3.FilterChain{Filters: []*listenerv3.Filter{{
		Name: "envoy.filters.network.http_connection_manager", ConfigType: &listenerv3.Filter_TypedConfig{TypedConfig: compile.Pack(manager)},
	}}}
}

func httpFilter(name string, cfg proto.Message) *hcmv3.HttpFilter {
	return &hcmv3.HttpFilter{Name: name, ConfigType: &hcmv3.HttpFilter_TypedConfig{TypedConfig: compile.Pack(cfg)}}
}

// bindAddress reads IP:port, or a port alone for loopback.
func (c *compiler) bindAddress(s compile.Scope, text string, authenticated bool) *corev3.Address {
	if !strings.Contains(text, ":") {
		text = "localhost:" + text
	}
	host, port, ok := splitAddress(text)
	if host == "localhost" {
		host = "127.0.0.1"
	}
	ip, err := netip.ParseAddr(cmp.Or(host, "0.0.0.0"))
	switch {
	case !ok || err != nil:
		s.Fail("this is not an address to listen on", "write a port, or an IP address and a port as in 127.0.0.1:3128")
		return protopart.SocketAddress("127.0.0.1", 0)
	case ip.IsLoopback() || authenticated || c.file.GetAllowUnauthenticated():
	case s.Path() == "listen":
		s.Fail("anyone who can reach this address could use the credentials", "listen on loopback, add callers, or set allow_unauthenticated: true")
	default:
		s.Fail("this port does not ask who is calling, and is not on loopback", "use a loopback address, or set allow_unauthenticated: true")
	}
	return protopart.SocketAddress(ip.String(), port)
}

func isLoopback(address *corev3.Address) bool {
	ip, _ := netip.ParseAddr(address.GetSocketAddress().GetAddress())
	return ip.IsLoopback()
}
