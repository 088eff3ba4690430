package secret

import (
	"bytes"
	"crypto/tls"
	"slices"

	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/pemtext"
)

// Certificate is a certificate chain with its private key. It prints as [redacted].
type Certificate struct {
	redacted
	// pair is a function because fmt calls no method of an unexported field, and may follow a pointer.
	pair func() *tls.Certificate
	// Staple is nil without ocsp_staple.
	Staple *Staple
}

// TLS returns the chain and the key, with Leaf set. They must not be changed.
func (c *Certificate) TLS() *tls.Certificate { return c.pair() }

type certificateKind struct{}

func (certificateKind) Noun() string  { return "certificate" }
func (certificateKind) Field() string { return "tls_certificate" }

// Equal need not compare the keys: each matches its leaf.
func (certificateKind) Equal(a, b *Certificate) bool {
	return slices.EqualFunc(a.TLS().Certificate, b.TLS().Certificate, bytes.Equal) && a.Staple.equal(b.Staple)
}

func (certificateKind) Build(s compile.Scope, in *inputs, secret *tlsv3.Secret) *Certificate {
	cfg := secret.GetTlsCertificate()
	in.watch(cfg.GetWatchedDirectory())
	pair := in.readKeyPair(s, cfg)
	if pair == nil {
		return nil
	}
	cert := &Certificate{pair: func() *tls.Certificate { return pair }}
	if source := cfg.GetOcspStaple(); source != nil {
		if cert.Staple = in.readStaple(s.Field("ocsp_staple"), source, pair.Leaf); cert.Staple == nil {
			return nil
		}
	}
	return cert
}

func (in *inputs) readKeyPair(s compile.Scope, cfg *tlsv3.TlsCertificate) *tls.Certificate {
	at := [...]compile.Scope{pemtext.Whole: s, pemtext.Chain: s.Field("certificate_chain"), pemtext.Key: s.Field("private_key")}
	chain, hasChain := in.read(at[pemtext.Chain], cfg.GetCertificateChain())
	key, hasKey := in.read(at[pemtext.Key], cfg.GetPrivateKey())
	pair, faults := pemtext.KeyPair(chain, key)
	for _, fault := range faults {
		// What could not be read has been reported.
		if (hasChain || fault.Part != pemtext.Chain) && (hasKey || fault.Part != pemtext.Key) {
			at[fault.Part].Fail(fault.Cause, fault.Fix)
		}
	}
	return pair
}
