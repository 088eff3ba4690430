package cluster

import (
	"strconv"

	"golang.org/x/net/http/httpguts"

	hbonev1 "github.com/sendling/sendling/api/hbone/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/transport"
	"github.com/sendling/sendling/internal/tunnel/peering"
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
	peering.CheckIdentities(s.Field("peer_identities"), cfg.GetPeerIdentities())
	if sni := cfg.GetSni(); !httpguts.ValidHostHeader(sni) || hostOf(sni) != sni {
		s.Field("sni").Failf("write a host name, without a port", "%q is not a server name", sni)
	}
	switch peer := cfg.GetPeer().(type) {
	case *hbonev1.Upstream_PeerAddress:
		h.peerAddress = peering.HostPort(s.Field("peer_address"), peer.PeerAddress)
	case *hbonev1.Upstream_PeerPort:
		if h.peerPort = strconv.FormatUint(uint64(peer.PeerPort), 10); !peering.IsPort(h.peerPort) {
			s.Field("peer_port").Failf("write a number from 1 to 65535", "%s is not a port", h.peerPort)
		}
	}
	if target, ok := cfg.GetTarget().(*hbonev1.Upstream_Authority); ok {
		h.authority = peering.HostPort(s.Field("authority"), target.Authority)
	}

	certificate := peering.RequiredSecret(s.Field("certificate"), cfg.GetCertificate(), deps.Secrets.Certificate)
	trust := peering.RequiredSecret(s.Field("ca_bundle"), cfg.GetCaBundle(), deps.Secrets.Trust)
	transport.VetHBONETrust(s.Field("ca_bundle"), trust)
	h.tls = transport.NewHBONEClient(deps, certificate, trust)
	if cfg.GetBearerToken() != nil {
		h.token = deps.Secrets.Token(s.Field("bearer_token"), cfg.GetBearerToken())
	}

	options := peering.Options(s.Field("pool"), cfg.GetPool())
	options.Panics = c.connector.services.Panics
	options.DialTimeout = c.connector.timeout
	h.tunnels, h.id = c.manager.tunnels.join(options)
	s.OnRelease(h.retire)
	return h
}
