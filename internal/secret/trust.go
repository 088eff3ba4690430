package secret

import (
	"cmp"
	"crypto/sha256"
	"crypto/x509"
	"slices"
)

// Trust is a CertificateValidationContext: what a peer's certificate is checked against.
// It may be incomplete, since it can be one half of a combined_validation_context.
type Trust struct {
	// Roots is nil without trusted_ca or system_root_certs.
	Roots *x509.CertPool
	// RootCerts are the certificates of trusted_ca. The system's roots are not listed.
	RootCerts []*x509.Certificate
	CRLs      []*x509.RevocationList
	// TrustDomains is non-nil only with the SPIFFE validator. Its keys are names such as "example.org".
	TrustDomains map[string]*x509.CertPool
	// SANs are alternatives: any one match passes.
	SANs []SANMatcher
	// CertHashes and SPKIHashes are SHA-256 pins.
	CertHashes, SPKIHashes                     [][32]byte
	AllowExpired, AcceptUntrusted, OnlyLeafCRL bool
	MaxDepth                                   *uint32
	// HidesRoots keeps the CAs' names out of a request for a client's certificate.
	HidesRoots bool

	// bundledCRLs is how many of the first CRLs came in trusted_ca, and so are replaced with it.
	bundledCRLs int
	// digest stands for everything above, so that an update that changes nothing can be told.
	digest [sha256.Size]byte
}

// Merge returns t overlaid with over, as if their messages had been merged: lists are
// joined, and what over sets replaces what t does. Either may be nil.
func (t *Trust) Merge(over *Trust) *Trust {
	if t == nil || over == nil {
		return cmp.Or(t, over)
	}
	roots := t
	// The system's roots give way to a trusted_ca from either side.
	if over.Roots != nil && (len(over.RootCerts) > 0 || len(t.RootCerts) == 0) {
		roots = over
	}
	crls := over.CRLs[over.bundledCRLs:]
	if len(crls) == 0 {
		crls = t.CRLs[t.bundledCRLs:]
	}
	domains := over.TrustDomains
	if domains == nil {
		domains = t.TrustDomains
	}
	return &Trust{
		Roots:           roots.Roots,
		RootCerts:       roots.RootCerts,
		CRLs:            slices.Concat(roots.CRLs[:roots.bundledCRLs], crls),
		bundledCRLs:     roots.bundledCRLs,
		TrustDomains:    domains,
		SANs:            effectiveSANs(slices.Concat(t.SANs, over.SANs), domains != nil),
		CertHashes:      slices.Concat(t.CertHashes, over.CertHashes),
		SPKIHashes:      slices.Concat(t.SPKIHashes, over.SPKIHashes),
		AllowExpired:    t.AllowExpired || over.AllowExpired,
		AcceptUntrusted: t.AcceptUntrusted || over.AcceptUntrusted,
		OnlyLeafCRL:     t.OnlyLeafCRL || over.OnlyLeafCRL,
		HidesRoots:      t.HidesRoots || over.HidesRoots,
		MaxDepth:        cmp.Or(over.MaxDepth, t.MaxDepth),
	}
}
