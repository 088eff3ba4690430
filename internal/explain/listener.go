package explain

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"
	httpinspectorv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/listener/http_inspector/v3"
	originaldstv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/listener/original_dst/v3"
	proxyv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/listener/proxy_protocol/v3"
	tlsinspectorv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/listener/tls_inspector/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"google.golang.org/protobuf/proto"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/listener"
	"github.com/sendling/sendling/internal/message"
)

// arrival is a connection to rehearse.
type arrival struct {
	listener int
	secure   bool
	// gate is nil unless the listener is a forward proxy's port.
	gate *egressv1.Gate_ProxyPort
	// inner is true within an intercepted tunnel, which hands over state.
	inner bool
	state message.State
}

func (r *rehearsal) listeners() []*listenerv3.Listener {
	return r.Bootstrap.GetStaticResources().GetListeners()
}

func listenerName(cfg *listenerv3.Listener, index int) string {
	if cfg.GetName() == "" {
		return fmt.Sprint("listener_", index)
	}
	return cfg.GetName()
}

func (r *rehearsal) run() error {
	index, err := r.chooseListener()
	if err != nil || index < 0 {
		return err
	}
	a := arrival{listener: index, secure: r.target.scheme == "https", gate: proxyPortOf(r.listeners()[index])}
	if a.gate != nil {
		if err := r.checkCaller(a.gate); err != nil {
			return err
		}
	}
	if a.gate != nil || r.target.scheme == "" {
		// The URL says nothing of how the proxy itself is reached.
		a.secure = slices.ContainsFunc(r.listeners()[index].GetFilterChains(), func(c *listenerv3.FilterChain) bool { return serverTLS(c) != nil })
	}
	r.connect(a)
	return nil
}

func proxyPortOf(cfg *listenerv3.Listener) (port *egressv1.Gate_ProxyPort) {
	visit(cfg, func(msg proto.Message) {
		if found, ok := msg.(*egressv1.Gate_ProxyPort); ok {
			port = found
		}
	})
	return port
}

func serverTLS(chain *listenerv3.FilterChain) *tlsv3.DownstreamTlsContext {
	cfg, _ := unpack(chain.GetTransportSocket().GetTypedConfig()).(*tlsv3.DownstreamTlsContext)
	return cfg
}

// chooseListener returns -1 if the listener is for LDS to send.
func (r *rehearsal) chooseListener() (int, error) {
	var names []string
	var bound, onPort, proxies []int
	for i, cfg := range r.listeners() {
		if names = append(names, listenerName(cfg, i)); cfg.GetAddress().GetSocketAddress().GetProtocol() == corev3.SocketAddress_UDP {
			continue
		}
		if cfg.GetAddress() != nil {
			bound = append(bound, i)
		}
		if cfg.GetAddress().GetSocketAddress().GetPortValue() == uint32(r.target.to.Port) {
			onPort = append(onPort, i)
		}
		if proxyPortOf(cfg) != nil {
			proxies = append(proxies, i)
		}
	}
	hasLDS, wanted := r.Bootstrap.GetDynamicResources().GetLdsConfig() != nil, r.question.Listener
	switch {
	case slices.Contains(names, wanted):
		return slices.Index(names, wanted), nil
	case wanted != "" && hasLDS:
		r.doubt("xDS: listener %q is not in the file, and LDS may send it", wanted)
		return -1, nil
	case wanted != "":
		return -1, fmt.Errorf("no listener is named %q; choose one of %q", wanted, names)
	case len(proxies) == 1:
		return proxies[0], nil
	case len(onPort) == 1:
		return onPort[0], nil
	case hasLDS:
		r.doubt("xDS: no listener in the file has port %d, and LDS sends others", r.target.to.Port)
		return -1, nil
	case len(bound) == 1:
		return bound[0], nil
	case len(names) == 0:
		return -1, errors.New("the configuration has no listener; add one")
	}
	return -1, fmt.Errorf("the URL's port does not tell which listener is meant; give --listener one of %q", names)
}

// silentConn has only addresses.
type silentConn struct {
	net.Conn
	local netip.AddrPort
}

func loopback() netip.Addr { return netip.AddrFrom4([4]byte{127, 0, 0, 1}) }

func (c silentConn) LocalAddr() net.Addr { return net.TCPAddrFromAddrPort(c.local) }
func (silentConn) RemoteAddr() net.Addr {
	return net.TCPAddrFromAddrPort(netip.AddrPortFrom(loopback(), 0))
}

func (r *rehearsal) connect(a arrival) {
	cfg, at := r.listeners()[a.listener], compile.Path("static_resources.listeners").Index(a.listener)
	r.noteEnvoy("listener", at, "%s", listenerName(cfg, a.listener))
	// No filter is to wait on this connection.
	over, end := context.WithCancel(context.Background())
	end()
	conn := &message.Conn{Conn: silentConn{local: r.localAddress(cfg)}, State: a.state, Draining: over, Closing: over}

	var serverName string
	if _, isAddress := r.target.to.Addr(); a.secure && a.gate == nil && !isAddress {
		serverName = r.target.to.Host
	}
	chain, at := r.chooseChain(cfg, at, inspect(cfg, conn, a.secure, serverName))
	if chain == nil {
		r.refuse(0, "no filter chain matches, so the connection is closed", "Add a filter chain that matches, or a default_filter_chain.")
		return
	}
	if server := serverTLS(chain); server != nil && !r.handshake(server, conn, a, serverName) {
		return
	}
	r.runNetworkFilters(chain, at.Field("filters"), conn, a)
}

func hasListenerFilter(cfg *listenerv3.Listener, kind proto.Message) bool {
	return slices.ContainsFunc(cfg.GetListenerFilters(), func(f *listenerv3.ListenerFilter) bool { return f.GetTypedConfig().MessageIs(kind) })
}

// localAddress is the URL's where the listener restores a destination.
func (r *rehearsal) localAddress(cfg *listenerv3.Listener) netip.AddrPort {
	socket := cfg.GetAddress().GetSocketAddress()
	ip, _ := netip.ParseAddr(socket.GetAddress())
	port := uint16(socket.GetPortValue())
	if cfg.GetUseOriginalDst().GetValue() && len(r.listeners()) > 1 {
		r.doubt("the original destination, for which this listener may hand the connection to another")
	}
	restores := cfg.GetUseOriginalDst().GetValue() || hasListenerFilter(cfg, &originaldstv3.OriginalDst{})
	if restores || port == 0 {
		port = r.target.to.Port
	}
	if restores || ip.IsUnspecified() {
		ip, _ = r.target.to.Addr()
	}
	return netip.AddrPortFrom(ip, port)
}

// inspect says what the listener's filters would learn from an HTTP/1.1 client.
func inspect(cfg *listenerv3.Listener, conn *message.Conn, secure bool, serverName string) *message.Arrival {
	found := &message.Arrival{Conn: conn, Transport: message.TransportRaw}
	switch {
	case secure && hasListenerFilter(cfg, &tlsinspectorv3.TlsInspector{}):
		found.Transport, found.Protocols, conn.ServerName = message.TransportTLS, []string{"http/1.1"}, serverName
	case !secure && hasListenerFilter(cfg, &httpinspectorv3.HttpInspector{}):
		found.Protocols = []string{"http/1.1"}
	}
	return found
}

func (r *rehearsal) chooseChain(cfg *listenerv3.Listener, at compile.Path, found *message.Arrival) (*listenerv3.FilterChain, compile.Path) {
	if slices.ContainsFunc(cfg.GetListenerFilters(), func(f *listenerv3.ListenerFilter) bool { return f.GetFilterDisabled() != nil }) {
		r.doubt("filter_disabled, which may keep a listener filter from running")
	}
	if hasListenerFilter(cfg, &proxyv3.ProxyProtocol{}) {
		r.doubt("the PROXY header, which this listener takes its client's addresses from")
	}
	for _, chain := range cfg.GetFilterChains() {
		m := chain.GetFilterChainMatch()
		if len(m.GetSourcePrefixRanges())+len(m.GetDirectSourcePrefixRanges())+len(m.GetSourcePorts()) > 0 || m.GetSourceType() != listenerv3.FilterChainMatch_ANY {
			r.doubt("the client's address, which filter chains match on; 127.0.0.1 is assumed")
		}
		if len(m.GetPrefixRanges()) > 0 && !found.Conn.Conn.(silentConn).local.IsValid() {
			r.doubt("the address that is connected to, which filter chains match on; put it in the URL")
		}
	}
	if cfg.GetFilterChainMatcher() != nil {
		r.doubt("the connection's addresses, which filter_chain_matcher may look at; 127.0.0.1 is assumed as the client's")
	}
	i, orDefault := listener.ChooseChain(r.ctx, cfg, found)
	if i < 0 && !orDefault {
		return nil, at
	}
	if i >= 0 {
		at = at.Field("filter_chains").Index(i)
		r.noteEnvoy("filter chain", at, "%s", title(cfg.GetFilterChains()[i].GetName(), i))
		return cfg.GetFilterChains()[i], at
	}
	if at = at.Field("default_filter_chain"); cfg.GetDefaultFilterChain() != nil {
		r.noteEnvoy("filter chain", at, "the default")
	}
	return cfg.GetDefaultFilterChain(), at
}

// handshake reports whether the connection goes on.
func (r *rehearsal) handshake(server *tlsv3.DownstreamTlsContext, conn *message.Conn, a arrival, serverName string) bool {
	caller := r.question.Caller
	switch {
	case !a.secure:
		r.refuse(0, "the filter chain expects TLS", "Use https://.")
		return false
	case server.GetRequireClientCertificate().GetValue() && caller == "":
		r.refuse(0, "the filter chain requires a client certificate", "To ask for a client that has one, give the name in it with --caller.")
		return false
	}
	conn.TLS, conn.ServerName = &tls.ConnectionState{ServerName: serverName}, serverName
	if common := server.GetCommonTlsContext(); caller != "" && a.gate == nil && !a.inner && common.GetValidationContextType() != nil {
		leaf := &x509.Certificate{DNSNames: []string{caller}}
		if uri, err := url.Parse(caller); err == nil && strings.Contains(caller, "://") {
			leaf = &x509.Certificate{URIs: []*url.URL{uri}}
		}
		conn.TLS.PeerCertificates = []*x509.Certificate{leaf}
		r.note("caller", "", "%s, if its certificate verifies by %s", caller, r.describeTrust(common))
	}
	return true
}
