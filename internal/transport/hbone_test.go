package transport

import (
	"crypto/tls"
	"fmt"
	"strings"
	"testing"

	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/secret"
)

const peerID = "spiffe://example.org/api"

func (f *fixture) inlineTrust(fields string) *secret.Handle[secret.Trust] {
	return f.deps.Secrets.InlineTrust(f.resource.Scope(), compiletest.Parse(f.t, new(tlsv3.CertificateValidationContext), fields))
}

func TestHBONEPeers(t *testing.T) {
	ca := must(devca.New("mesh"))
	leaf := must(ca.Issue(devca.Subject{CommonName: "api", URIs: []string{peerID}}))
	accepted, h2 := []string{peerID + "2", peerID}, []string{"h2"}
	for name, tt := range map[string]struct {
		identities, alpn []string
		version          uint16
		trust, want      string
	}{
		"one of the identities": {accepted, h2, tls.VersionTLS13, "", ""},
		"a prefix of it":        {[]string{"spiffe://example.org/ap"}, h2, tls.VersionTLS13, "", "is not for spiffe://example.org/ap:"},
		"no identity":           {nil, h2, tls.VersionTLS13, "", "no identity is expected"},
		"no h2":                 {accepted, nil, tls.VersionTLS13, "", "did not choose h2"},
		"TLS 1.2":               {accepted, h2, tls.VersionTLS12, "", "version"},
		"an accepting bundle":   {accepted, h2, tls.VersionTLS13, " trust_chain_verification: ACCEPT_UNTRUSTED", "accepts untrusted"},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.defineSecrets(issue(ca, "web"), ca)
			certificate := f.deps.Secrets.Certificate(f.resource.Scope(), &tlsv3.SdsSecretConfig{Name: "billing-cert"})
			c := NewHBONEClient(f.deps, certificate, f.inlineTrust(trusting(ca)+tt.trust))
			peer := upstreamWith(leaf, tt.version)
			peer.NextProtos = tt.alpn
			if err := dial(t, c, Target{Identities: tt.identities}, peer).err; (err == nil) != (tt.want == "") || !strings.Contains(fmt.Sprint(err), tt.want) {
				t.Errorf("error = %v, want %q", err, tt.want)
			}
		})
	}
}

func TestHBONENeedsACA(t *testing.T) {
	f := newFixture(t)
	VetHBONETrust(f.resource.Scope(), f.inlineTrust(fmt.Sprintf("verify_certificate_hash: %q", strings.Repeat("ab", 32))))
	compiletest.WantProblem(t, f.resource, "has no CA, so anyone could claim")
}
