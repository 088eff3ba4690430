package transport

import (
	"bytes"
	"crypto"
	"crypto/tls"
	"crypto/x509/pkix"
	"encoding/asn1"
	"fmt"
	"strings"
	"testing"
	"time"

	"golang.org/x/crypto/ocsp"

	"github.com/sendling/sendling/internal/devca"
)

func ocspResponse(ca *devca.CA, leaf *devca.Leaf, life time.Duration) []byte {
	signer := must(tls.X509KeyPair(ca.PEM(), must(ca.KeyPEM())))
	answer := ocsp.Response{SerialNumber: leaf.TLS.Leaf.SerialNumber, ThisUpdate: time.Now().Add(-48 * time.Hour), NextUpdate: time.Now().Add(life)}
	return must(ocsp.CreateResponse(signer.Leaf, signer.Leaf, answer, signer.PrivateKey.(crypto.Signer)))
}

func (f *fixture) stapling(leaf *devca.Leaf, name string, response []byte) string {
	return strings.TrimSuffix(presenting(leaf), "}") + fmt.Sprintf("ocsp_staple {filename: %q}}", f.write(name, response))
}

func TestStaplingPolicies(t *testing.T) {
	ca := must(devca.New("root"))
	leaf := issue(ca, "gateway.test")
	current, expired := ocspResponse(ca, leaf, time.Hour), ocspResponse(ca, leaf, -time.Hour)
	for _, tt := range []struct {
		policy   string
		response []byte
		want     string
	}{
		{"LENIENT_STAPLING", current, "responses"}, {"LENIENT_STAPLING", expired, "omitted"},
		{"STRICT_STAPLING", current, "responses"}, {"STRICT_STAPLING", expired, "failed"},
		{"MUST_STAPLE", current, "responses"}, {"MUST_STAPLE", expired, "failed"},
	} {
		eachVersion(t, func(t *testing.T, version uint16) {
			f := newFixture(t)
			o := accept(t, f.server("ocsp_staple_policy: "+tt.policy+" "+common(f.stapling(leaf, "staple", tt.response))), clientWith(nil, version))
			if (o.err != nil) != (tt.want == "failed") || bytes.Equal(o.peer.OCSPResponse, tt.response) != (tt.want == "responses") {
				t.Errorf("%s, to be counted in %s: error %v, and a staple of %d bytes", tt.policy, tt.want, o.err, len(o.peer.OCSPResponse))
			}
			f.wantCount("ssl.ocsp_staple_"+tt.want, 1)
		})
	}
}

func TestAnExpiredStapleGivesWayAndIsRenewed(t *testing.T) {
	ca, f := must(devca.New("root")), newFixture(t)
	first, second := issue(ca, "gateway.test"), issue(ca, "gateway.test")
	srv := f.server("ocsp_staple_policy: STRICT_STAPLING " + common(f.stapling(first, "staple", ocspResponse(ca, first, -time.Hour)), presenting(second)))
	wantPresented := func(leaf *devca.Leaf) {
		t.Helper()
		if !accept(t, srv, clientWith(nil, 0)).mustSucceed(t).PeerCertificates[0].Equal(leaf.TLS.Leaf) {
			t.Error("the other certificate was presented")
		}
	}
	wantPresented(second)
	f.deps.Secrets.Start()
	rotate(f, srv.certificates[0], "staple", ocspResponse(ca, first, time.Hour))
	wantPresented(first)
}

func TestUnusableStaplesAreRefused(t *testing.T) {
	ca, f := must(devca.New("root")), newFixture(t)
	leaf := issue(ca, "gateway.test")
	f.compileServer(common(f.stapling(leaf, "staple", ocspResponse(ca, issue(ca, "other.test"), time.Hour))))
	f.compileServer("ocsp_staple_policy: MUST_STAPLE " + common(presenting(leaf)))
	for _, want := range []string{"not a usable OCSP response", "a certificate has no OCSP response"} {
		if got := fmt.Sprint(f.resource.Problems()); !strings.Contains(got, want) {
			t.Errorf("problems = %s, want %q", got, want)
		}
	}
}

func TestMustStapleOverrulesALenientPolicy(t *testing.T) {
	ca := must(devca.New("root"))
	leaf := extended(ca, pkix.Extension{Id: asn1.ObjectIdentifier{1, 3, 6, 1, 5, 5, 7, 1, 24}, Value: []byte{0x30, 3, 2, 1, 5}})
	for life, want := range map[time.Duration]string{time.Hour: "responses", -time.Hour: "failed"} {
		f := newFixture(t)
		if o := accept(t, f.server(common(f.stapling(leaf, "staple", ocspResponse(ca, leaf, life)))), clientWith(nil, 0)); (o.err != nil) != (life < 0) {
			t.Errorf("with a response that lasts %v: error = %v", life, o.err)
		}
		f.wantCount("ssl.ocsp_staple_"+want, 1)
	}
}
