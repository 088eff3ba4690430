package secret

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"slices"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	"github.com/sendling/sendling/internal/compile"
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
	chainAt, keyAt := s.Field("certificate_chain"), s.Field("private_key")
	pair := buildKeyPair(s, chainAt, keyAt, in.readPEM(chainAt, cfg.GetCertificateChain()), in.readPEM(keyAt, cfg.GetPrivateKey()))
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

func buildKeyPair(s, chainAt, keyAt compile.Scope, chainBlocks, keyBlocks []*pem.Block) *tls.Certificate {
	if chainBlocks == nil || keyBlocks == nil {
		return nil
	}
	if !slices.ContainsFunc(chainBlocks, isCertificate) && slices.ContainsFunc(chainBlocks, isKey) &&
		!slices.ContainsFunc(keyBlocks, isKey) && slices.ContainsFunc(keyBlocks, isCertificate) {
		s.Fail("the certificate's place holds a private key, and the key's a certificate", "swap the two")
		return nil
	}
	chain, key := chainPEM(chainAt, chainBlocks), keyPEM(keyAt, keyBlocks)
	if chain == nil || key == nil {
		return nil
	}
	pair, err := tls.X509KeyPair(chain, key)
	if err != nil {
		keyAt.Fail(strings.TrimPrefix(err.Error(), "tls: "),
			"give the RSA, ECDSA or Ed25519 key of the chain's first certificate, which must be the leaf")
		return nil
	}
	return &pair
}

func (in *inputs) readPEM(s compile.Scope, source *corev3.DataSource) []*pem.Block {
	data, ok := in.read(s, source)
	if !ok {
		return nil
	}
	return decodePEM(s, data)
}

func isCertificate(block *pem.Block) bool { return block.Type == pemCertificate }
func isKey(block *pem.Block) bool         { return strings.HasSuffix(block.Type, "PRIVATE KEY") }

// chainPEM returns the certificates among blocks, since one file may hold the key as well.
func chainPEM(s compile.Scope, blocks []*pem.Block) []byte {
	var chain []byte
	for i, block := range blocks {
		if !isCertificate(block) {
			continue
		}
		if _, err := x509.ParseCertificate(block.Bytes); err != nil {
			s.Failf("replace it", "PEM block %d is not a valid certificate: %v", i+1, err)
			return nil
		}
		chain = append(chain, pem.EncodeToMemory(block)...)
	}
	if chain == nil {
		s.Fail("it holds no certificate", "give CERTIFICATE blocks, the leaf first")
	}
	return chain
}

func keyPEM(s compile.Scope, blocks []*pem.Block) []byte {
	i := slices.IndexFunc(blocks, isKey)
	switch {
	case i < 0:
		s.Fail("it holds no private key", "give a PRIVATE KEY, RSA PRIVATE KEY or EC PRIVATE KEY block")
	case blocks[i].Type == "ENCRYPTED PRIVATE KEY" || strings.Contains(blocks[i].Headers["Proc-Type"], "ENCRYPTED"):
		s.Fail("the key is encrypted", decryptKey)
	default:
		return pem.EncodeToMemory(blocks[i])
	}
	return nil
}

const decryptKey = "decrypt the key, as with openssl pkey -in KEY -out PLAIN"
