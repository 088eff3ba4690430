package secret

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile"
)

// ParseKeyPair reads a chain and its key from PEM, by the rules that hold for configuration.
func ParseKeyPair(chain, key []byte) (*tls.Certificate, error) {
	report := compile.NewResource(compile.Env{}, "")
	s := report.Scope()
	pair := buildKeyPair(s, s.Field("cert"), s.Field("key"), decodePEM(s.Field("cert"), chain), decodePEM(s.Field("key"), key))
	return pair, firstProblem(report)
}

// ParseBundle reads the certificates and revocation lists in PEM, and passes over any key.
func ParseBundle(data []byte) ([]*x509.Certificate, []*x509.RevocationList, error) {
	report := compile.NewResource(compile.Env{}, "")
	b := trustBuilder{in: new(inputs)}
	certs, crls, ok := b.readBundle(report.Scope(), InlineBytes(data))
	if ok && len(certs) == 0 {
		report.Scope().Fail("it holds no certificate", "give the CA's CERTIFICATE blocks")
	}
	return certs, crls, firstProblem(report)
}

// DecodePEM returns every block of data, or why one could be lost.
func DecodePEM(data []byte) ([]*pem.Block, error) {
	report := compile.NewResource(compile.Env{}, "")
	blocks := decodePEM(report.Scope(), data)
	return blocks, firstProblem(report)
}

// InlineBytes returns a data source that holds data.
func InlineBytes(data []byte) *corev3.DataSource {
	return &corev3.DataSource{Specifier: &corev3.DataSource_InlineBytes{InlineBytes: data}}
}

func firstProblem(report *compile.Resource) error {
	problems := report.Problems()
	switch {
	case len(problems) == 0:
		return nil
	case problems[0].Path == "":
		return errors.New(problems[0].Cause + "; " + problems[0].Fix)
	}
	return problems[0]
}
