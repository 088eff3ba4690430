package extauthz

import (
	"crypto/x509"
	"net"
	"net/netip"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	authv3 "github.com/envoyproxy/go-control-plane/envoy/service/auth/v3"

	"github.com/sendling/sendling/internal/callout"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/protopart"
	"github.com/sendling/sendling/internal/tlstext"
)

// peers says what a gRPC server is told of a connection.
type peers struct {
	certificate, session bool
	// labels are the destination's.
	labels map[string]string
}

type peersConfig interface {
	GetIncludePeerCertificate() bool
	GetIncludeTlsSession() bool
	GetBootstrapMetadataLabelsKey() string
}

func compilePeers(node *corev3.Node, cfg peersConfig) peers {
	p := peers{certificate: cfg.GetIncludePeerCertificate(), session: cfg.GetIncludeTlsSession(), labels: map[string]string{}}
	for name, value := range node.GetMetadata().GetFields()[cfg.GetBootstrapMetadataLabelsKey()].GetStructValue().GetFields() {
		p.labels[name] = value.GetStringValue()
	}
	return p
}

func (p peers) describe(conn *message.Conn) *authv3.AttributeContext {
	source := &authv3.AttributeContext_Peer{Address: protoAddress(conn.RemoteAddr())}
	destination := &authv3.AttributeContext_Peer{Address: protoAddress(conn.LocalAddr()), Labels: p.labels}
	if conn.TLS != nil && len(conn.TLS.PeerCertificates) > 0 {
		leaf := conn.TLS.PeerCertificates[0]
		// Anyone can write a name into a certificate that was taken on trust.
		if conn.PeerVerified {
			source.Principal = principal(leaf)
		}
		if p.certificate {
			source.Certificate = tlstext.URLEncodedPEM(leaf)
		}
	}
	if ours := conn.LocalCertificate; ours != nil && ours.Leaf != nil {
		destination.Principal = principal(ours.Leaf)
	}
	attributes := &authv3.AttributeContext{Source: source, Destination: destination}
	if p.session {
		attributes.TlsSession = &authv3.AttributeContext_TLSSession{Sni: callout.Text(conn.ServerName)}
	}
	return attributes
}

func principal(cert *x509.Certificate) string {
	switch {
	case len(cert.URIs) > 0:
		return callout.Text(cert.URIs[0].String())
	case len(cert.DNSNames) > 0:
		return callout.Text(cert.DNSNames[0])
	}
	return tlstext.Subject(cert)
}

func protoAddress(address net.Addr) *corev3.Address {
	if address == nil {
		return nil
	}
	if ip, err := netip.ParseAddrPort(address.String()); err == nil {
		return protopart.SocketAddress(ip.Addr().Unmap().String(), uint32(ip.Port()))
	}
	name := callout.Text(address.String())
	if address.Network() == "unix" {
		return &corev3.Address{Address: &corev3.Address_Pipe{Pipe: &corev3.Pipe{Path: name}}}
	}
	return &corev3.Address{Address: &corev3.Address_EnvoyInternalAddress{EnvoyInternalAddress: &corev3.EnvoyInternalAddress{
		AddressNameSpecifier: &corev3.EnvoyInternalAddress_ServerListenerName{ServerListenerName: name},
	}}}
}
