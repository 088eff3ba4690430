package format

import (
	"crypto/sha1"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"fmt"
	"strings"
	"time"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/tlstext"
)

func tlsCommand(name string) reader {
	if name == "REQUESTED_SERVER_NAME" {
		return ofConn(func(conn *message.Conn) value {
			if conn.TLS != nil {
				return nonEmpty(conn.TLS.ServerName)
			}
			return nonEmpty(conn.ServerName)
		})
	}
	if field, ok := strings.CutPrefix(name, "DOWNSTREAM_LOCAL_"); ok {
		return ofCertificate(func(in Input) *x509.Certificate { return localCertificate(in.Info.Conn) }, identityField(field))
	}
	side, name := sideOf(name)
	if side == nil {
		return nil
	}
	switch name {
	case "TLS_VERSION":
		return side.read(func(state *tls.ConnectionState) string { return tlstext.VersionName(state.Version) })
	case "TLS_CIPHER":
		return side.read(func(state *tls.ConnectionState) string { return tlstext.CipherName(state.CipherSuite) })
	case "PEER_CHAIN_FINGERPRINTS_256":
		return side.chain(tlstext.Fingerprint)
	case "PEER_CHAIN_FINGERPRINTS_1":
		return side.chain(fingerprintSHA1)
	case "PEER_CHAIN_SERIALS":
		return side.chain(serial)
	}
	if field, ok := strings.CutPrefix(name, "PEER_"); ok {
		return ofCertificate(side.peer, peerField(field))
	}
	return nil
}

// tlsSide finds the state of the client's or the upstream's connection, or nil for plaintext.
type tlsSide func(Input) *tls.ConnectionState

// sideOf returns nil for a command that names no side.
func sideOf(command string) (side tlsSide, rest string) {
	switch prefix, rest, _ := strings.Cut(command, "_"); prefix {
	case "DOWNSTREAM":
		return downstreamTLS, rest
	case "UPSTREAM":
		return upstreamTLS, rest
	}
	return nil, ""
}

func downstreamTLS(in Input) *tls.ConnectionState {
	if in.Info.Conn == nil {
		return nil
	}
	return in.Info.Conn.TLS
}

func upstreamTLS(in Input) *tls.ConnectionState {
	if in.Info.Upstream.TLS == nil {
		return nil
	}
	return new(in.Info.Upstream.TLS.ConnectionState())
}

func peerField(name string) func(*x509.Certificate) string {
	switch name {
	case "ISSUER":
		return tlstext.Issuer
	case "SERIAL":
		return serial
	case "FINGERPRINT_256":
		return tlstext.Fingerprint
	case "FINGERPRINT_1":
		return fingerprintSHA1
	case "CERT":
		return func(cert *x509.Certificate) string { return tlstext.URLEncodedPEM(cert) }
	}
	return identityField(name)
}

func identityField(name string) func(*x509.Certificate) string {
	switch name {
	case "SUBJECT":
		return tlstext.Subject
	case "DNS_SAN":
		return func(cert *x509.Certificate) string { return strings.Join(cert.DNSNames, ",") }
	case "EMAIL_SAN":
		return func(cert *x509.Certificate) string { return strings.Join(cert.EmailAddresses, ",") }
	case "URI_SAN":
		return func(cert *x509.Certificate) string { return joinStringers(cert.URIs) }
	case "IP_SAN":
		return func(cert *x509.Certificate) string { return joinStringers(cert.IPAddresses) }
	}
	return nil
}

func joinStringers[T fmt.Stringer](items []T) string { return join(items, T.String) }

func join[T any](items []T, render func(T) string) string {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = render(item)
	}
	return strings.Join(texts, ",")
}

func (side tlsSide) read(field func(*tls.ConnectionState) string) reader {
	return func(in Input) value {
		if state := side(in); state != nil {
			return nonEmpty(field(state))
		}
		return value{}
	}
}

func (side tlsSide) chain(field func(*x509.Certificate) string) reader {
	return side.read(func(state *tls.ConnectionState) string { return join(state.PeerCertificates, field) })
}

func (side tlsSide) peer(in Input) *x509.Certificate { return peerCertificate(side(in)) }

// ofCertificate returns nil if field is nil.
func ofCertificate(find func(Input) *x509.Certificate, field func(*x509.Certificate) string) reader {
	if field == nil {
		return nil
	}
	return func(in Input) value {
		if cert := find(in); cert != nil {
			return nonEmpty(field(cert))
		}
		return value{}
	}
}

func peerCertificate(state *tls.ConnectionState) *x509.Certificate {
	if state == nil || len(state.PeerCertificates) == 0 {
		return nil
	}
	return state.PeerCertificates[0]
}

func localCertificate(conn *message.Conn) *x509.Certificate {
	if conn == nil || conn.LocalCertificate == nil {
		return nil
	}
	return conn.LocalCertificate.Leaf
}

// compileValidity renders at once, since a certificate may end beyond what a value's
// nanoseconds can hold.
func compileValidity(c call) reader {
	layout := compileTimeLayout(c, time.UTC)
	start := strings.HasSuffix(c.name, "_START")
	side, _ := sideOf(c.name)
	return ofCertificate(side.peer, func(cert *x509.Certificate) string {
		if start {
			return string(layout.append(nil, cert.NotBefore))
		}
		return string(layout.append(nil, cert.NotAfter))
	})
}

func serial(cert *x509.Certificate) string { return hex.EncodeToString(cert.SerialNumber.Bytes()) }

func fingerprintSHA1(cert *x509.Certificate) string {
	sum := sha1.Sum(cert.Raw)
	return hex.EncodeToString(sum[:])
}
