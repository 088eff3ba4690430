package cluster

import (
	"net"
	"strconv"
	"strings"
	"unicode"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	http11v3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/http_11_proxy/v3"

	parentv1 "github.com/sendling/sendling/api/parent/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/transport"
	"github.com/sendling/sendling/internal/tunnel/peering"
)

// proxyAddressKey is the typed metadata in which an endpoint or its locality names a proxy.
const proxyAddressKey = "envoy.http11_proxy_transport_socket.proxy_address"

func (c *Cluster) newParent(deps transport.Deps) *parent {
	scope := deps.Stats.Sub("parent")
	return &parent{
		connector:       c.connector,
		opened:          scope.Counter("tunnels"),
		refused:         scope.Counter("tunnels_refused"),
		passwordMissing: scope.Counter("password_missing"),
	}
}

func (c *Cluster) compileParent(s compile.Scope, cfg *parentv1.Proxy, deps transport.Deps) *parent {
	p := c.newParent(deps)
	p.address, p.user = peering.HostPort(s.Field("address"), cfg.GetAddress()), cfg.GetUser()
	if strings.Contains(p.user, ":") || strings.ContainsFunc(p.user, unicode.IsControl) {
		s.Field("user").Fail("a Basic user name cannot hold a colon or a control character", "write the name alone, and name a secret in password")
	}
	if cfg.GetPassword() != nil {
		p.password = deps.Secrets.Token(s.Field("password"), cfg.GetPassword())
	} else if p.user != "" {
		s.Field("password").Fail("there is a user but no password", "name a secret, as in {name: NAME}")
	}
	return p
}

func (c *Cluster) compileHTTP11Proxy(s compile.Scope, cfg *http11v3.Http11ProxyUpstreamTransport, deps transport.Deps) *parent {
	p := c.newParent(deps)
	p.perEndpoint = true
	if address := cfg.GetDefaultProxyAddress(); address != nil {
		p.address = compileProxyAddress(s.Field("default_proxy_address"), address)
	}
	return p
}

// compileNamedProxy is given the position of the message that holds cfg, and returns "" if that names no proxy.
func compileNamedProxy(s compile.Scope, cfg *corev3.Metadata) string {
	packed, ok := cfg.GetTypedFilterMetadata()[proxyAddressKey]
	if !ok {
		return ""
	}
	at, address := s.Field("metadata").Field("typed_filter_metadata").Key(proxyAddressKey), new(corev3.Address)
	if !compile.Unpack(at, packed, address) {
		return ""
	}
	return compileProxyAddress(at, address)
}

func compileProxyAddress(s compile.Scope, cfg *corev3.Address) string {
	address := cfg.GetSocketAddress()
	if address == nil {
		s.Fail("a proxy is reached over TCP", "write a socket_address")
		return ""
	}
	return peering.HostPort(s.Field("socket_address"), net.JoinHostPort(address.GetAddress(), strconv.FormatUint(uint64(address.GetPortValue()), 10)))
}
