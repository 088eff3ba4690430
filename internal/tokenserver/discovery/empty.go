package discovery

import (
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/source"
)

// empties makes the secrets that take others away.
type empties struct {
	// deadRoot is a CA whose key was thrown away. An emptied bundle holds it, because Envoy
	// takes a bundle with no root to mean that peers need no verifying.
	deadRoot []byte
}

func newEmpties() (empties, error) {
	ca, err := devca.New("withdrawn by the token server")
	if err != nil {
		return empties{}, err
	}
	return empties{ca.PEM()}, nil
}

func (e empties) of(kind source.Kind, name string) *anypb.Any {
	empty := &tlsv3.Secret{Name: name}
	switch kind {
	case source.Text:
		empty.Type = &tlsv3.Secret_GenericSecret{GenericSecret: &tlsv3.GenericSecret{Secret: secret.InlineBytes(nil)}}
	case source.Certificate:
		empty.Type = &tlsv3.Secret_TlsCertificate{TlsCertificate: new(tlsv3.TlsCertificate)}
	case source.Bundle:
		empty.Type = &tlsv3.Secret_ValidationContext{
			ValidationContext: &tlsv3.CertificateValidationContext{TrustedCa: secret.InlineBytes(e.deadRoot)},
		}
	}
	return compile.Pack(empty)
}
