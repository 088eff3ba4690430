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
	switch name {
	case "REQUESTED_SERVER_NAME":
		return ofConn(func(conn *message.Conn) value {
			if conn.TLS != nil {
				return nonEmpty(conn.TLS.ServerName)
			}
			return nonEmpty(conn.ServerName)
		})
	case "DOWNSTREAM_TLS_VERSION":
		return ofTLS(func(state *tls.ConnectionState) string { return tlstext.VersionName(state.Version) })
	case "DOWNSTREAM_TLS_CIPHER":
		return ofTLS(func(state *tls.ConnectionState) string { return tlstext.CipherName(state.CipherSuite) })
	case "DOWNSTREAM_PEER_CHAIN_FINGERPRINTS_256":
		return ofPeerChain(tlstext.Fingerprint)
	case "DOWNSTREAM_PEER_CHAIN_FINGERPRINTS_1":
		return ofPeerChain(fingerprintSHA1)
	case "DOWNSTREAM_PEER_CHAIN_SERIALS":
		return ofPeerChain(serial)
	}
	if field, ok := strings.CutPrefix(name, "DOWNSTREAM_PEER_"); ok {
		return ofCertificate(peerCertificate, peerField(field))
	}
	if field, ok := strings.CutPrefix(name, "DOWNSTREAM_LOCAL_"); ok {
		return ofCertificate(localCertificate, identityField(field))
	}
	return nil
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

func ofTLS(read func(*tls.ConnectionState) string) reader {
	return ofConn(func(conn *message.Conn) value {
		if conn.TLS == nil {
			return value{}
		}
		return nonEmpty(read(conn.TLS))
	})
}

func ofPeerChain(field func(*x509.Certificate) string) reader {
	return ofTLS(func(state *tls.ConnectionState) string { return join(state.PeerCertificates, field) })
}

// ofCertificate returns nil if field is nil.
func ofCertificate(find func(*message.Conn) *x509.Certificate, field func(*x509.Certificate) string) reader {
	if field == nil {
		return nil
	}
	return ofConn(func(conn *message.Conn) value {
		if cert := find(conn); cert != nil {
			return nonEmpty(field(cert))
		}
		return value{}
	})
}

func peerCertificate(conn *message.Conn) *x509.Certificate {
	if conn.TLS == nil || len(conn.TLS.PeerCertificates) == 0 {
		return nil
	}
	return conn.TLS.PeerCertificates[0]
}

func localCertificate(conn *message.Conn) *x509.Certificate {
	if conn.LocalCertificate == nil {
		return nil
	}
	return conn.LocalCertificate.Leaf
}

// compileValidity renders at once, since a certificate may end beyond what a value's
// nanoseconds can hold.
func compileValidity(c call) reader {
	layout := compileTimeLayout(c, time.UTC)
	start := strings.HasSuffix(c.name, "_START")
	return ofCertificate(peerCertificate, func(cert *x509.Certificate) string {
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
