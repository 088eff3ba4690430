package secret

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/pemtext"
)

// ParseKeyPair reads a chain and its key from PEM. Its error is the first fault, and names the half.
func ParseKeyPair(chain, key []byte) (*tls.Certificate, error) {
	pair, faults := pemtext.KeyPair(chain, key)
	if len(faults) == 0 {
		return pair, nil
	}
	half := [...]string{pemtext.Chain: "cert: ", pemtext.Key: "key: "}
	return nil, fmt.Errorf("%s%w", half[faults[0].Part], faults[0])
}

// ParseBundle reads the certificates and revocation lists in PEM, and passes over any key.
func ParseBundle(data []byte) ([]*x509.Certificate, []*x509.RevocationList, error) {
	bundle, err := pemtext.ParseRoots(data)
	return bundle.Certificates, bundle.CRLs, err
}

// InlineBytes returns a data source that holds data.
func InlineBytes(data []byte) *corev3.DataSource {
	return &corev3.DataSource{Specifier: &corev3.DataSource_InlineBytes{InlineBytes: data}}
}
