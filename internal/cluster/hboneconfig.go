package cluster

import (
	"math"
	"net"
	"strconv"

	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"golang.org/x/net/http/httpguts"

	hbonev1 "github.com/sendling/sendling/api/hbone/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/transport"
	"github.com/sendling/sendling/internal/tunnel"
)

const defaultPeerPort = "15008"

func (c *Cluster) compileHBONE(s compile.Scope, cfg *hbonev1.Upstream, deps transport.Deps) *hbone {
	deps.Stats = deps.Stats.Sub("hbone")
	h := &hbone{
		connector:    c.connector,
		peer:         transport.Target{ServerName: cfg.GetSni(), Identities: cfg.GetPeerIdentities()},
		peerPort:     defaultPeerPort,
		useHostname:  cfg.GetUseHostname(),
		connections:  deps.Stats.Counter("connections"),
		opened:       deps.Stats.Counter("tunnels"),
		refused:      deps.Stats.Counter("tunnels_refused"),
		tokenMissing: deps.Stats.Counter("token_missing"),
	}
	checkIdentities(s.Field("peer_identities"), cfg.GetPeerIdentities())
	if sni := cfg.GetSni(); !httpguts.ValidHostHeader(sni) || hostOf(sni) != sni {
		s.Field("sni").Failf("write a host name, without a port", "%q is not a server name", sni)
	}
	switch peer := cfg.GetPeer().(type) {
	case *hbonev1.Upstream_PeerAddress:
		h.peerAddress = compileHostPort(s.Field("peer_address"), peer.PeerAddress)
	case *hbonev1.Upstream_PeerPort:
		if h.peerPort = strconv.FormatUint(uint64(peer.PeerPort), 10); !isPort(h.peerPort) {
			s.Field("peer_port").Failf("write a number from 1 to 65535", "%s is not a port", h.peerPort)
		}
	}
	if target, ok := cfg.GetTarget().(*hbonev1.Upstream_Authority); ok {
		h.authority = compileHostPort(s.Field("authority"), target.Authority)
	}

	certificate := requiredSecret(s.Field("certificate"), cfg.GetCertificate(), deps.Secrets.Certificate)
	trust := requiredSecret(s.Field("ca_bundle"), cfg.GetCaBundle(), deps.Secrets.Trust)
	transport.VetHBONETrust(s.Field("ca_bundle"), trust)
	h.tls = transport.NewHBONEClient(deps, certificate, trust)
	if cfg.GetBearerToken() != nil {
		h.token = deps.Secrets.Token(s.Field("bearer_token"), cfg.GetBearerToken())
	}

	options := compileTunnelOptions(s.Field("pool"), cfg.GetPool())
	options.DialTimeout = c.connector.timeout
	h.tunnels, h.id = c.manager.tunnels.join(options)
	s.OnRelease(h.retire)
	return h
}

func requiredSecret[T secret.Value](
	s compile.Scope, cfg *tlsv3.SdsSecretConfig, find func(compile.Scope, *tlsv3.SdsSecretConfig) *secret.Handle[T],
) *secret.Handle[T] {
	if cfg == nil {
		s.Fail("HBONE is mutual TLS, so this is required", "name a secret, as in {name: NAME}")
		return new(secret.Handle[T])
	}
	return find(s, cfg)
}

func checkIdentities(s compile.Scope, identities []string) {
	const fix = "write the peer's SPIFFE ID, such as spiffe://cluster.local/ns/default/sa/api"
	if len(identities) == 0 {
		s.Fail("no identity is listed, and a CA alone would accept any of its workloads as the peer", fix)
	}
	for i, identity := range identities {
		if _, err := spiffeid.FromString(identity); err != nil {
			s.Index(i).Failf(fix, "%q is not a SPIFFE ID: %v", identity, err)
		}
	}
}

func compileHostPort(s compile.Scope, text string) string {
	if host, port, err := net.SplitHostPort(text); err != nil || host == "" || !isPort(port) || !httpguts.ValidHostHeader(text) {
		s.Failf("write host:port, with an IPv6 address in brackets", "%q is not a host and a port", text)
	}
	return text
}

func isPort(text string) bool {
	port, err := strconv.ParseUint(text, 10, 16)
	return err == nil && port != 0
}

func compileTunnelOptions(s compile.Scope, cfg *hbonev1.Pool) tunnel.Options {
	within := func(field string, value, least uint32) uint32 {
		if value != 0 && (value < least || value > math.MaxInt32) {
			s.Field(field).Failf("write a number from "+strconv.Itoa(int(least))+" to 2147483647", "HTTP/2 does not allow %d", value)
		}
		return value
	}
	const smallestWindow = 65535
	return tunnel.Options{
		MaxStreams:       within("max_tunnels_per_connection", cfg.GetMaxTunnelsPerConnection(), 1),
		StreamWindow:     within("stream_window", cfg.GetStreamWindow(), smallestWindow),
		ConnectionWindow: within("connection_window", cfg.GetConnectionWindow(), smallestWindow),
		IdleTimeout:      compile.Duration(cfg.GetIdleTimeout(), 0),
		PingInterval:     compile.Duration(cfg.GetPingInterval(), 0),
		PingTimeout:      compile.Duration(cfg.GetPingTimeout(), 0),
	}
}
