package transport

import (
	"crypto/tls"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	"github.com/sendling/sendling/internal/devca"
)

// leafSupply states no expiry, so that only the certificate's own can withhold it.
type leafSupply struct {
	leaf    atomic.Pointer[devca.Leaf]
	changed func()
}

func (*leafSupply) Field() string                  { return "tls_certificate" }
func (*leafSupply) Refresh(string) <-chan struct{} { return nil }

func (s *leafSupply) Watch(changed func()) (stop func()) {
	s.changed = changed
	return func() {}
}

func (s *leafSupply) Secret() (*tlsv3.Secret, time.Time, error) {
	leaf := s.leaf.Load()
	if leaf == nil {
		return nil, time.Time{}, errors.New("none was issued")
	}
	data := func(pem []byte) *corev3.DataSource {
		return &corev3.DataSource{Specifier: &corev3.DataSource_InlineBytes{InlineBytes: pem}}
	}
	pair := &tlsv3.TlsCertificate{CertificateChain: data(leaf.CertPEM), PrivateKey: data(leaf.KeyPEM)}
	return &tlsv3.Secret{Type: &tlsv3.Secret_TlsCertificate{TlsCertificate: pair}}, time.Time{}, nil
}

func TestAnOptionalCertificateIsPresentedOnlyWhileValid(t *testing.T) {
	f, ca, supply := newFixture(t), must(devca.New("mesh")), new(leafSupply)
	f.deps.Secrets.Offer(f.resource.Scope(), "identity", supply, true)
	c := f.client(common(`tls_certificate_sds_secret_configs {name: "identity"}`))
	hbone := NewHBONEClient(f.deps, c.certificates[0], f.inlineTrust(trusting(ca)))
	peer := upstreamWith(must(ca.Issue(devca.Subject{CommonName: "api", URIs: []string{peerID}})), tls.VersionTLS13)
	peer.ClientAuth, peer.ClientCAs, peer.NextProtos = tls.VerifyClientCertIfGiven, ca.Pool(), []string{"h2"}

	wantPresented := func(want bool) {
		t.Helper()
		if got := len(dial(t, c, Target{}, peer).mustSucceed(t).PeerCertificates) > 0; got != want {
			t.Errorf("a certificate was presented: %t", got)
		}
		if want {
			dial(t, hbone, Target{Identities: []string{peerID}}, peer).mustSucceed(t)
		} else if _, failure := hbone.currentState(); failure == nil || !strings.Contains(failure.reason, "has no value") {
			t.Errorf("HBONE without a certificate fails with %v", failure)
		}
	}
	supplyLeaf := func(notAfter time.Time) {
		changed := c.certificates[0].Changed()
		supply.leaf.Store(must(ca.Issue(devca.Subject{CommonName: "web", NotAfter: notAfter})))
		supply.changed()
		<-changed
	}
	wantPresented(false)
	supplyLeaf(time.Now().Add(time.Hour))
	wantPresented(true)
	supplyLeaf(time.Now().Add(-time.Minute))
	wantPresented(false)
}
