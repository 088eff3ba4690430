package secret

import (
	"bytes"
	"crypto/x509"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"golang.org/x/crypto/ocsp"

	"github.com/sendling/sendling/internal/compile"
)

// Staple is an OCSP response about a certificate. Judging what it says is left to the client.
type Staple struct {
	DER        []byte
	nextUpdate time.Time
}

// Current is false for nil, and as in Envoy for a response that names no next update.
func (s *Staple) Current() bool { return s != nil && time.Now().Before(s.nextUpdate) }

func (s *Staple) equal(other *Staple) bool {
	return s == other || s != nil && other != nil && bytes.Equal(s.DER, other.DER)
}

func (in *inputs) readStaple(s compile.Scope, source *corev3.DataSource, leaf *x509.Certificate) *Staple {
	der, ok := in.read(s, source)
	if !ok {
		return nil
	}
	response, err := ocsp.ParseResponseForCert(der, leaf, nil)
	if err != nil {
		s.Failf("give a DER response about the chain's first certificate, as from openssl ocsp -respout", "it is not a usable OCSP response: %v", err)
		return nil
	}
	return &Staple{DER: der, nextUpdate: response.NextUpdate}
}
