package transport

import (
	"bytes"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/sendling/sendling/internal/certpool"
	"github.com/sendling/sendling/internal/tlstext"
)

// A fault is why a peer's certificate is not trusted, in words that follow "the
// certificate". It is empty if there is none.

// chainFault finds none if there is no CA to check against.
func (v *verifier) chainFault(presented []*x509.Certificate) string {
	roots := v.roots
	if v.trust.TrustDomains != nil {
		var fault string
		if roots, fault = v.trustDomainRoots(presented[0]); fault != "" {
			return fault
		}
	}
	if roots == nil {
		return ""
	}
	if v.trust.AllowExpired {
		presented = timeless(presented)
	}
	usage := x509.ExtKeyUsageServerAuth
	if v.peer == client {
		usage = x509.ExtKeyUsageClientAuth
	}
	paths, err := presented[0].Verify(x509.VerifyOptions{
		Roots: roots, Intermediates: certpool.Of(presented[1:]), KeyUsages: []x509.ExtKeyUsage{usage},
	})
	if err != nil {
		return v.describeVerifyError(err)
	}
	var fault string
	for _, path := range paths {
		if fault = v.pathFault(path); fault == "" {
			break
		}
	}
	return fault
}

// trustDomainRoots applies the leaf rules of the X509-SVID standard, section 5.2.
func (v *verifier) trustDomainRoots(leaf *x509.Certificate) (roots *x509.CertPool, fault string) {
	if leaf.IsCA || leaf.KeyUsage&(x509.KeyUsageCertSign|x509.KeyUsageCRLSign) != 0 {
		return nil, "is a signing certificate, which a SPIFFE workload may not present"
	}
	if len(leaf.URIs) != 1 {
		return nil, fmt.Sprintf("has %d URI names, where SPIFFE needs exactly one", len(leaf.URIs))
	}
	id, err := spiffeid.FromURI(leaf.URIs[0])
	if err != nil {
		return nil, fmt.Sprintf("has a URI name that is not a SPIFFE ID: %v", err)
	}
	if roots = v.trust.TrustDomains[id.TrustDomain().Name()]; roots == nil {
		return nil, fmt.Sprintf("is from trust domain %s, which this bundle does not hold", clip(id.TrustDomain().Name()))
	}
	return roots, ""
}

func (v *verifier) describeVerifyError(err error) string {
	if _, ok := errors.AsType[x509.UnknownAuthorityError](err); ok {
		return "is not signed by this bundle"
	}
	if invalid, ok := errors.AsType[x509.CertificateInvalidError](err); ok {
		switch invalid.Reason {
		case x509.Expired:
			return fmt.Sprintf("has expired or is not yet valid: %s is valid from %s to %s", describeName(tlstext.Subject(invalid.Cert)),
				invalid.Cert.NotBefore.Format(time.RFC3339), invalid.Cert.NotAfter.Format(time.RFC3339))
		case x509.IncompatibleUsage:
			return fmt.Sprintf("has an extended key usage that does not allow its use by the %s", v.peer)
		}
	}
	return "is not valid: " + clip(err.Error())
}

// pathFault checks a path from the leaf to a trusted CA.
func (v *verifier) pathFault(path []*x509.Certificate) string {
	depth := len(path) - 1
	if limit := v.trust.MaxDepth; limit != nil && uint32(depth) > max(*limit, 1) {
		return fmt.Sprintf("has %d CAs above it, where max_verify_depth is %d", depth, *limit)
	}
	if len(v.trust.CRLs) == 0 {
		return ""
	}
	if v.trust.OnlyLeafCRL {
		depth = min(depth, 1)
	}
	for i := range depth {
		if fault := v.revocationFault(path[i], path[i+1]); fault != "" {
			return fault
		}
	}
	return ""
}

// revocationFault wants a current list from the issuer: once there are lists, silence is not consent.
func (v *verifier) revocationFault(cert, issuer *x509.Certificate) string {
	now, covered := time.Now(), false
	for _, list := range v.trust.CRLs {
		if !bytes.Equal(list.RawIssuer, issuer.RawSubject) || list.CheckSignatureFrom(issuer) != nil {
			continue
		}
		if slices.ContainsFunc(list.RevokedCertificateEntries, func(entry x509.RevocationListEntry) bool {
			return entry.SerialNumber.Cmp(cert.SerialNumber) == 0
		}) {
			return fmt.Sprintf("is revoked: the list of %s names serial number %x", describeName(tlstext.Subject(issuer)), cert.SerialNumber)
		}
		current := !now.Before(list.ThisUpdate) && (list.NextUpdate.IsZero() || now.Before(list.NextUpdate))
		covered = covered || current || v.trust.AllowExpired
	}
	if !covered {
		return "cannot be checked: there is no current revocation list from " + describeName(tlstext.Subject(issuer))
	}
	return ""
}

// timeless returns copies that are valid at any time, since crypto/x509 cannot be told to
// ignore dates. Signatures cover the raw bytes, and so still verify.
func timeless(certs []*x509.Certificate) []*x509.Certificate {
	copies := make([]*x509.Certificate, len(certs))
	for i, cert := range certs {
		copies[i] = new(*cert)
		copies[i].NotBefore, copies[i].NotAfter = time.Time{}, time.Date(9999, time.December, 31, 0, 0, 0, 0, time.UTC)
	}
	return copies
}
