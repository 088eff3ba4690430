package istioca

import (
	"crypto/x509"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/sendling/sendling/internal/certpool"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/source"
)

// identity is a key with what the CA gave for it, each as PEM.
type identity struct {
	Key   string `json:"key"`
	Chain string `json:"chain"`
	Roots string `json:"roots"`
}

// check returns the identity as a value, if peers would accept it as the wanted one.
func (id identity) check(want string) (*source.Value, error) {
	pair, err := secret.ParseKeyPair([]byte(id.Chain), []byte(id.Key))
	if err != nil {
		return nil, err
	}
	roots, _, err := secret.ParseBundle([]byte(id.Roots))
	if err != nil {
		return nil, fmt.Errorf("roots: %w", err)
	}
	leaf := pair.Leaf
	if len(leaf.URIs) != 1 || leaf.URIs[0].Scheme != "spiffe" {
		return nil, errors.New("the certificate does not have exactly one SPIFFE ID")
	}
	got := leaf.URIs[0]
	if want != "" && got.String() != strings.Replace(want, anyTrustDomain, "spiffe://"+got.Host+"/", 1) {
		return nil, fmt.Errorf("the certificate is for %q, not %s; use a token of that service account", got, want)
	}
	options := x509.VerifyOptions{Roots: certpool.Of(roots), Intermediates: x509.NewCertPool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageAny}}
	if time.Now().Before(leaf.NotBefore) {
		// Our clock is behind the CA's, and it is the peers' that count.
		options.CurrentTime = leaf.NotBefore
	}
	for _, der := range pair.Certificate[1:] {
		if intermediate, err := x509.ParseCertificate(der); err == nil {
			options.Intermediates.AddCert(intermediate)
		}
	}
	if _, err := leaf.Verify(options); err != nil {
		return nil, err
	}
	return source.NewCertificate(pair, roots)
}
