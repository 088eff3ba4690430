package secret

import (
	"crypto/sha256"
	"crypto/x509"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"hash"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/pemtext"
)

type trustKind struct{}

func (trustKind) Noun() string           { return "validation context" }
func (trustKind) Field() string          { return "validation_context" }
func (trustKind) Equal(a, b *Trust) bool { return a.digest == b.digest }

func (trustKind) Build(s compile.Scope, in *inputs, secret *tlsv3.Secret) *Trust {
	cfg := secret.GetValidationContext()
	in.watch(cfg.GetWatchedDirectory())
	b := trustBuilder{in: in, content: sha256.New(), Trust: &Trust{
		CertHashes:      pins(s.Field("verify_certificate_hash"), cfg.GetVerifyCertificateHash(), "hex", decodeFingerprint),
		SPKIHashes:      pins(s.Field("verify_certificate_spki"), cfg.GetVerifyCertificateSpki(), "base64", base64.StdEncoding.DecodeString),
		AllowExpired:    cfg.GetAllowExpiredCertificate(),
		AcceptUntrusted: cfg.GetTrustChainVerification() == tlsv3.CertificateValidationContext_ACCEPT_UNTRUSTED,
		HidesRoots:      cfg.GetSuppressClientCaList(),
		OnlyLeafCRL:     cfg.GetOnlyVerifyLeafCertCrl(),
	}}
	if depth := cfg.GetMaxVerifyDepth(); depth != nil {
		b.MaxDepth = new(depth.GetValue())
	}
	b.addRoots(s, cfg)
	if source := cfg.GetCrl(); source != nil && !in.istioHasNoCRL(secret) {
		b.addCRLs(s.Field("crl"), source)
	}
	if validator := cfg.GetCustomValidatorConfig(); validator != nil {
		b.addTrustDomains(s.Field("custom_validator_config").Field("typed_config"), validator.GetTypedConfig())
	}
	b.SANs = effectiveSANs(compileSANs(s, cfg), b.TrustDomains != nil)

	settings, err := digestOf(withoutValues(secret))
	if err != nil {
		s.Fail(err.Error(), "write its text in UTF-8")
	}
	b.digest = sha256.Sum256(b.content.Sum(settings[:]))
	return b.Trust
}

type trustBuilder struct {
	*Trust
	in *inputs
	// content is fed every certificate and list that is taken, and where it goes.
	content hash.Hash
}

func (b *trustBuilder) addRoots(s compile.Scope, cfg *tlsv3.CertificateValidationContext) {
	switch {
	case cfg.GetTrustedCa() != nil:
		at := s.Field("trusted_ca")
		certs, crls, ok := b.readBundle(at, cfg.GetTrustedCa())
		if ok && len(certs) == 0 {
			at.Fail("it holds no certificate", "give the CA's CERTIFICATE blocks")
		}
		b.Roots, b.RootCerts = b.pool("trusted_ca", certs), certs
		b.takeCRLs("trusted_ca", crls)
		b.bundledCRLs = len(crls)
	case cfg.GetSystemRootCerts() != nil:
		var err error
		if b.Roots, err = x509.SystemCertPool(); err != nil {
			s.Field("system_root_certs").Fail(err.Error(), "install the system's CA certificates, or set trusted_ca")
		}
	}
}

func (b *trustBuilder) addCRLs(s compile.Scope, source *corev3.DataSource) {
	_, crls, ok := b.readBundle(s, source)
	if ok && len(crls) == 0 {
		s.Fail("it holds no revocation list", "give X509 CRL blocks")
	}
	b.takeCRLs("crl", crls)
}

func (b *trustBuilder) takeCRLs(field string, crls []*x509.RevocationList) {
	b.CRLs = append(b.CRLs, crls...)
	for _, crl := range crls {
		b.content.Write([]byte(field))
		b.content.Write(crl.Raw)
	}
}

func (b *trustBuilder) pool(name string, certs []*x509.Certificate) *x509.CertPool {
	pool := x509.NewCertPool()
	b.content.Write([]byte(name + "\x00"))
	for _, cert := range certs {
		pool.AddCert(cert)
		b.content.Write(cert.Raw)
	}
	return pool
}

func (b *trustBuilder) readBundle(s compile.Scope, source *corev3.DataSource) (certs []*x509.Certificate, crls []*x509.RevocationList, ok bool) {
	data, ok := b.in.read(s, source)
	if !ok {
		return nil, nil, false
	}
	bundle, err := pemtext.ParseBundle(data)
	if fault, failed := errors.AsType[*pemtext.Fault](err); failed {
		s.Fail(fault.Cause, fault.Fix)
	}
	if bundle.LeftOut > 0 {
		s.Warn("a certificate with a negative serial number is left out")
	}
	return bundle.Certificates, bundle.CRLs, err == nil
}

func pins(s compile.Scope, texts []string, encoding string, decode func(string) ([]byte, error)) [][sha256.Size]byte {
	var hashes [][sha256.Size]byte
	for i, text := range texts {
		if sum, err := decode(text); err == nil && len(sum) == sha256.Size {
			hashes = append(hashes, [sha256.Size]byte(sum))
		} else {
			s.Index(i).Fail("it is not a SHA-256 hash", "write its 32 bytes in "+encoding)
		}
	}
	return hashes
}

func decodeFingerprint(text string) ([]byte, error) {
	return hex.DecodeString(strings.ReplaceAll(text, ":", ""))
}
