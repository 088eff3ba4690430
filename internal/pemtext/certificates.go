package pemtext

import (
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"strings"
)

func isCertificate(block *pem.Block) bool { return block.Type == certificateType }

func invalidCertificate(index int, err error) *Fault {
	return &Fault{Cause: fmt.Sprintf("PEM block %d is not a valid certificate: %v", index+1, err), Fix: "replace or remove it"}
}

// chainIn passes over other blocks, since one file may hold the key as well.
func chainIn(blocks []*pem.Block) (chain []*x509.Certificate, _ *Fault) {
	for i, block := range blocks {
		if !isCertificate(block) {
			continue
		}
		cert, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			return nil, invalidCertificate(i, err)
		}
		chain = append(chain, cert)
	}
	if chain == nil {
		return nil, &Fault{Cause: "it holds no certificate" + describeInstead(blocks), Fix: "give CERTIFICATE blocks, the leaf first"}
	}
	return chain, nil
}

// Bundle is what a file of CAs or of revocation lists holds. Either may be missing.
type Bundle struct {
	Certificates []*x509.Certificate
	CRLs         []*x509.RevocationList
	// LeftOut counts the certificates with a negative serial number. Some systems' bundles
	// have such a root, and leaving it out only trusts less.
	LeftOut int
}

// ParseBundle passes over any key.
func ParseBundle(data []byte) (Bundle, error) {
	blocks, fault := decode(data)
	if fault != nil {
		return Bundle{}, fault
	}
	var b Bundle
	for i, block := range blocks {
		switch block.Type {
		case certificateType:
			switch cert, err := x509.ParseCertificate(block.Bytes); {
			case err == nil:
				b.Certificates = append(b.Certificates, cert)
			case strings.Contains(err.Error(), "negative serial number"):
				b.LeftOut++
			default:
				return Bundle{}, invalidCertificate(i, err)
			}
		case crlType:
			crl, err := x509.ParseRevocationList(block.Bytes)
			if err != nil {
				return Bundle{}, &Fault{Cause: fmt.Sprintf("PEM block %d is not a valid revocation list: %v", i+1, err), Fix: "replace it with a version 2 list"}
			}
			b.CRLs = append(b.CRLs, crl)
		}
	}
	return b, nil
}

// ParseRoots is [ParseBundle] for a file that must have a certificate.
func ParseRoots(data []byte) (Bundle, error) {
	b, err := ParseBundle(data)
	if err == nil && len(b.Certificates) == 0 {
		return Bundle{}, &Fault{Cause: "it holds no certificate", Fix: "give the CA's CERTIFICATE blocks"}
	}
	return b, err
}
