package source

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"slices"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/due"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/secret/renewal"
	"github.com/sendling/sendling/internal/secret/tokentext"
)

// Kind is what a source gives, in the words of a message. It is empty for a faulty source.
type Kind string

// The kinds of value.
const (
	Text        Kind = "text"
	Certificate Kind = "a certificate"
	Bundle      Kind = "a CA bundle"
)

// Value is what a source gave at one time. It never changes, and prints as [redacted].
type Value struct {
	// held is a function because fmt calls no method of an unexported field, and may follow a pointer.
	held              func() *content
	received, expires time.Time
}

type content struct {
	text    string
	pair    *tls.Certificate
	roots   []*x509.Certificate
	crls    []*x509.RevocationList
	domains map[string][]*x509.Certificate
	// wire is made of the parsed parts, so that nothing else in their PEM can ride along.
	wire *tlsv3.Secret
}

func newValue(c *content, expires time.Time) *Value {
	return &Value{held: func() *content { return c }, received: time.Now(), expires: expires}
}

// NewText returns text that is good until expires or, if it is a JWT that ends sooner, until then.
// The zero time is never.
func NewText(text string, expires time.Time) *Value {
	expires = due.Earlier(expires, tokentext.Expiry(text))
	generic := &tlsv3.GenericSecret{Secret: secret.InlineBytes([]byte(text))}
	return newValue(&content{text: text, wire: &tlsv3.Secret{Type: &tlsv3.Secret_GenericSecret{GenericSecret: generic}}}, expires)
}

// ParseCertificate reads a chain and its key from PEM.
func ParseCertificate(chain, key []byte) (*Value, error) {
	pair, err := secret.ParseKeyPair(chain, key)
	if err != nil {
		return nil, err
	}
	return NewCertificate(pair, nil)
}

// NewCertificate returns pair, whose Leaf must be set, with any roots that its issuer sent along.
func NewCertificate(pair *tls.Certificate, roots []*x509.Certificate) (*Value, error) {
	key, err := x509.MarshalPKCS8PrivateKey(pair.PrivateKey)
	if err != nil {
		return nil, err
	}
	wire := &tlsv3.TlsCertificate{
		CertificateChain: secret.InlineBytes(encodePEM("CERTIFICATE", pair.Certificate...)),
		PrivateKey:       secret.InlineBytes(encodePEM("PRIVATE KEY", key)),
	}
	c := &content{pair: pair, roots: roots, wire: &tlsv3.Secret{Type: &tlsv3.Secret_TlsCertificate{TlsCertificate: wire}}}
	return newValue(c, pair.Leaf.NotAfter), nil
}

// ParseBundle reads the certificates and revocation lists in PEM, and leaves out any key.
func ParseBundle(data []byte) (*Value, error) {
	roots, crls, err := secret.ParseBundle(data)
	if err != nil {
		return nil, err
	}
	return NewBundle(roots, crls...)
}

// NewBundle returns a plain CA bundle.
func NewBundle(roots []*x509.Certificate, crls ...*x509.RevocationList) (*Value, error) {
	if len(roots) == 0 {
		return nil, errors.New("the bundle holds no certificate")
	}
	wire := &tlsv3.CertificateValidationContext{TrustedCa: secret.InlineBytes(encodeCertificates(roots))}
	var lists []byte
	for _, crl := range crls {
		lists = append(lists, encodePEM("X509 CRL", crl.Raw)...)
	}
	if lists != nil {
		wire.Crl = secret.InlineBytes(lists)
	}
	return newBundle(&content{roots: roots, crls: crls}, wire), nil
}

// NewTrustDomains returns a bundle in which each SPIFFE trust domain vouches for its own identities alone.
func NewTrustDomains(domains map[string][]*x509.Certificate) (*Value, error) {
	validator := new(tlsv3.SPIFFECertValidatorConfig)
	for _, name := range slices.Sorted(maps.Keys(domains)) {
		if len(domains[name]) > 0 {
			validator.TrustDomains = append(validator.TrustDomains, &tlsv3.SPIFFECertValidatorConfig_TrustDomain{
				Name: name, TrustBundle: secret.InlineBytes(encodeCertificates(domains[name])),
			})
		}
	}
	if len(validator.TrustDomains) == 0 {
		return nil, errors.New("no trust domain has a certificate")
	}
	return newBundle(&content{domains: domains}, &tlsv3.CertificateValidationContext{
		CustomValidatorConfig: &corev3.TypedExtensionConfig{Name: "envoy.tls.cert_validator.spiffe", TypedConfig: compile.Pack(validator)},
	}), nil
}

func newBundle(c *content, wire *tlsv3.CertificateValidationContext) *Value {
	c.wire = &tlsv3.Secret{Type: &tlsv3.Secret_ValidationContext{ValidationContext: wire}}
	return newValue(c, time.Time{})
}

func encodeCertificates(certs []*x509.Certificate) (text []byte) {
	for _, cert := range certs {
		text = append(text, encodePEM("CERTIFICATE", cert.Raw)...)
	}
	return text
}

func encodePEM(blockType string, blocks ...[]byte) (text []byte) {
	for _, der := range blocks {
		text = append(text, pem.EncodeToMemory(&pem.Block{Type: blockType, Bytes: der})...)
	}
	return text
}

// Text returns the secret itself, if it is text.
func (v *Value) Text() string { return v.held().text }

// Certificate returns the chain and its key, with Leaf set, or nil. They must not be changed.
func (v *Value) Certificate() *tls.Certificate { return v.held().pair }

// Roots returns a plain bundle's certificates, or those that came with a certificate.
func (v *Value) Roots() []*x509.Certificate { return v.held().roots }

// Revocations returns the lists that came in a plain bundle. They must not be changed.
func (v *Value) Revocations() []*x509.RevocationList { return v.held().crls }

// TrustDomains returns the roots of each domain, or nil if this is no bundle of that sort.
func (v *Value) TrustDomains() map[string][]*x509.Certificate { return v.held().domains }

// Secret returns the value as SDS carries it, under name. Its members must not be changed.
func (v *Value) Secret(name string) *tlsv3.Secret {
	return &tlsv3.Secret{Name: name, Type: v.held().wire.GetType()}
}

// Expires returns the end of the value's life. The zero time is never.
func (v *Value) Expires() time.Time { return v.expires }

func (v *Value) expired() bool { return renewal.Passed(v.expires) }

func (v *Value) equal(other *Value) bool {
	return v.expires.Equal(other.expires) && proto.Equal(v.held().wire, other.held().wire) &&
		slices.EqualFunc(v.Roots(), other.Roots(), (*x509.Certificate).Equal)
}

// Format implements fmt.Formatter.
func (Value) Format(f fmt.State, _ rune) { _, _ = io.WriteString(f, message.Redacted) }

// LogValue implements slog.LogValuer.
func (Value) LogValue() slog.Value { return slog.StringValue(message.Redacted) }
