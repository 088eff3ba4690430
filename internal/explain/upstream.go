package explain

import (
	"cmp"
	"fmt"
	"net/netip"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	internalv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/internal_upstream/v3"
	quicv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/quic/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	hbonev1 "github.com/sendling/sendling/api/hbone/v1"
	parentv1 "github.com/sendling/sendling/api/parent/v1"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/secret"
)

// describeCluster returns nil for a cluster that only CDS can tell of. speaksHTTP is false for a tunnel.
func (r *rehearsal) describeCluster(name string, req *message.Request, speaksHTTP bool) *dryCluster {
	c := r.cluster(name)
	r.noteEnvoy("cluster", c.at, "%s", name)
	if c.cfg == nil {
		r.doubt("xDS: cluster %q is not in the file, so its credentials and TLS are for CDS to say", name)
		return nil
	}
	if c.cfg.GetEdsClusterConfig() != nil {
		r.note("endpoints", "", "come over xDS")
	}
	if inner := c.internalListener(); inner != "" {
		r.doubt("internal listener %q, which the cluster leads to; ask again with --listener", inner)
	}
	if len(c.cfg.GetTransportSocketMatches()) > 0 {
		r.note("TLS", c.at.Field("transport_socket_matches"), "is chosen for each endpoint; what follows is for those that match none")
	}
	socket, byName := r.describeWay(c.cfg.GetTransportSocket())
	if cache := c.dnsCache(); cache != nil {
		r.describeGuard(dynamicHost(req, req.Info.State), cache.GetResolvedAddressFilter() != nil, byName)
	}
	if tls, ok := unpack(socket.GetTypedConfig()).(*tlsv3.UpstreamTlsContext); ok {
		r.describeTLS(c, tls, req)
	} else if quic, ok := unpack(socket.GetTypedConfig()).(*quicv3.QuicUpstreamTransport); ok {
		r.describeTLS(c, quic.GetUpstreamTlsContext(), req)
	} else if speaksHTTP {
		r.note("TLS", "", "none")
	}
	return c
}

// describeWay returns the socket within any tunnel, and whether the next hop resolves the name.
func (r *rehearsal) describeWay(socket *corev3.TransportSocket) (inner *corev3.TransportSocket, byName bool) {
	switch cfg := unpack(socket.GetTypedConfig()).(type) {
	case *internalv3.InternalUpstreamTransport:
		return cfg.GetTransportSocket(), false
	case *parentv1.Proxy:
		r.note("way", "", "through parent proxy %s", cfg.GetAddress())
		if cfg.GetPassword() != nil {
			r.note("", "", "with the password in %s", r.describeSecret(cfg.GetPassword(), isToken))
		}
		return cfg.GetTransportSocket(), true
	case *hbonev1.Upstream:
		r.note("way", "", "over HBONE, through %s", cmp.Or(cfg.GetPeerAddress(), "the host's own address"))
		r.note("", "", "presenting %s", r.describeSecret(cfg.GetCertificate(), isCertificate))
		r.note("", "", "to %s, verified by %s", strings.Join(cfg.GetPeerIdentities(), " or "), r.describeSecret(cfg.GetCaBundle(), isTrust))
		if cfg.GetBearerToken() != nil {
			r.note("", "", "with the token in %s", r.describeSecret(cfg.GetBearerToken(), isToken))
		}
		return cfg.GetTransportSocket(), cfg.GetUseHostname()
	}
	if r.Short {
		r.note("way", "", "direct")
	}
	return socket, false
}

func (r *rehearsal) describeGuard(host string, guarded, byName bool) {
	switch _, err := netip.ParseAddr(host); {
	case err == nil:
		r.note("address", "", "%s is allowed", host)
	case byName:
		r.note("address", "", "the next hop resolves the name, so the address guard does not see its address")
	case guarded:
		r.note("address", "", "the address guard is applied when the name is resolved")
	default:
		r.note("address", "", "any that the name resolves to")
	}
}

func (r *rehearsal) describeTLS(c *dryCluster, cfg *tlsv3.UpstreamTlsContext, req *message.Request) {
	common := cfg.GetCommonTlsContext()
	certificate := "none"
	if named := common.GetTlsCertificateSdsSecretConfigs(); len(named) > 0 {
		certificate = r.describeSecret(named[0], isCertificate)
	} else if inline := common.GetTlsCertificates(); len(inline) > 0 {
		certificate = secret.DescribeDefinition(&tlsv3.Secret{Type: &tlsv3.Secret_TlsCertificate{TlsCertificate: inline[0]}})
	}
	r.note("certificate", "", "%s", certificate)
	r.note("CA", "", "%s", r.describeTrust(common))

	names := cmp.Or(c.httpOptions().GetUpstreamHttpProtocolOptions(), c.cfg.GetUpstreamHttpProtocolOptions())
	name := cfg.GetSni()
	switch {
	case names.GetAutoSni() && names.GetOverrideAutoSniHeader() != "":
		name = fmt.Sprintf("from header %s, or else the host", names.GetOverrideAutoSniHeader())
	case names.GetAutoSni(), names == nil && c.dnsCache() != nil:
		name = hostOf(req.Authority)
	case cfg.GetAutoHostSni():
		name = "the endpoint's host name"
	}
	if _, err := netip.ParseAddr(name); err == nil {
		name = "none, since the host is an address"
	}
	r.note("SNI", "", "%s", cmp.Or(name, "none"))
}

func (r *rehearsal) describeTrust(common *tlsv3.CommonTlsContext) string {
	combined := common.GetCombinedValidationContext()
	if named := cmp.Or(common.GetValidationContextSdsSecretConfig(), combined.GetValidationContextSdsSecretConfig()); named != nil {
		return r.describeSecret(named, isTrust)
	}
	inline := cmp.Or(common.GetValidationContext(), combined.GetDefaultValidationContext())
	switch {
	case inline.GetTrustedCa() != nil || inline.GetSystemRootCerts() != nil || inline.GetCustomValidatorConfig() != nil:
		return secret.DescribeDefinition(&tlsv3.Secret{Type: &tlsv3.Secret_ValidationContext{ValidationContext: inline}})
	case len(inline.GetVerifyCertificateHash())+len(inline.GetVerifyCertificateSpki()) > 0:
		return "none; the certificate is pinned"
	}
	return "none, so any certificate is accepted"
}
