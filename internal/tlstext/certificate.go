// Package tlstext words certificates and TLS parameters as Envoy does.
package tlstext

import (
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/hex"
	"encoding/pem"
	"fmt"
	"net/url"
	"slices"
	"strings"
)

// Subject returns a certificate's subject in the form of RFC 2253. It is printable ASCII,
// and any quote in it is escaped.
func Subject(cert *x509.Certificate) string { return distinguishedName(cert.RawSubject) }

// Issuer is like [Subject], for the issuer.
func Issuer(cert *x509.Certificate) string { return distinguishedName(cert.RawIssuer) }

// Fingerprint returns the SHA-256 hash of a certificate, in hexadecimal.
func Fingerprint(cert *x509.Certificate) string {
	sum := sha256.Sum256(cert.Raw)
	return hex.EncodeToString(sum[:])
}

// URLEncodedPEM returns the certificates as percent-encoded PEM.
func URLEncodedPEM(certs ...*x509.Certificate) string {
	var blocks []byte
	for _, cert := range certs {
		blocks = append(blocks, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert.Raw})...)
	}
	return strings.ReplaceAll(url.QueryEscape(string(blocks)), "+", "%20")
}

// distinguishedName works from the encoded name because pkix.Name reorders attributes,
// and lacks OpenSSL's names for some that upstreams match on.
func distinguishedName(der []byte) string {
	var sequence pkix.RDNSequence
	if _, err := asn1.Unmarshal(der, &sequence); err != nil {
		return ""
	}
	var name strings.Builder
	for _, set := range slices.Backward(sequence) {
		separator := byte(',')
		for _, attribute := range slices.Backward(set) {
			if name.Len() > 0 {
				name.WriteByte(separator)
			}
			separator = '+'
			name.WriteString(attributeName(attribute.Type.String()) + "=")
			writeAttributeValue(&name, fmt.Sprint(attribute.Value))
		}
	}
	return name.String()
}

func writeAttributeValue(name *strings.Builder, text string) {
	for i := range len(text) {
		switch c := text[i]; {
		case c < ' ' || c > '~':
			fmt.Fprintf(name, `\%02X`, c)
		case strings.IndexByte(`,+"\<>;`, c) >= 0, c == '#' && i == 0, c == ' ' && (i == 0 || i == len(text)-1):
			name.Write([]byte{'\\', c})
		default:
			name.WriteByte(c)
		}
	}
}

var attributeNames = [...]struct{ oid, name string }{
	{"2.5.4.3", "CN"}, {"2.5.4.4", "SN"}, {"2.5.4.5", "serialNumber"}, {"2.5.4.6", "C"},
	{"2.5.4.7", "L"}, {"2.5.4.8", "ST"}, {"2.5.4.9", "street"}, {"2.5.4.10", "O"},
	{"2.5.4.11", "OU"}, {"2.5.4.12", "title"}, {"2.5.4.17", "postalCode"}, {"2.5.4.42", "GN"},
	{"2.5.4.45", "x500UniqueIdentifier"}, {"2.5.4.46", "dnQualifier"},
	{"0.9.2342.19200300.100.1.1", "UID"}, {"0.9.2342.19200300.100.1.25", "DC"},
	{"1.2.840.113549.1.9.1", "emailAddress"},
}

func attributeName(oid string) string {
	for _, known := range attributeNames {
		if known.oid == oid {
			return known.name
		}
	}
	return oid
}
