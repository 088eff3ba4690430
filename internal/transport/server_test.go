package transport

import (
	"context"
	"crypto/tls"
	"io"
	"strings"
	"testing"

	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/message"
)

func TestWhoMustPresentACertificate(t *testing.T) {
	ca := must(devca.New("root"))
	ours := presenting(issue(ca, "gateway.test"))
	tests := []struct {
		name, context string
		required      bool
	}{
		{"no validation", common(ours), false},
		{"a CA alone", common(ours, validation(trusting(ca))), false},
		{"required", "require_client_certificate {value: true}" + common(ours, validation(trusting(ca))), true},
		{"SAN matchers", common(ours, validation(trusting(ca), san("DNS", "a.test"))), true},
		{"pins", common(ours, validation(`verify_certificate_hash: "`+strings.Repeat("0", 64)+`"`)), true},
		{"SPIFFE", common(ours, validation(spiffeValidator(map[string]*devca.CA{"a.test": ca}))), true},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			eachVersion(t, func(t *testing.T, version uint16) {
				f := newFixture(t)
				o := accept(t, f.server(tt.context), clientWith(nil, version))
				if !tt.required {
					o.mustSucceed(t)
					f.wantCount("ssl.no_certificate", 1)
					return
				}
				if o.err == nil {
					t.Error("a client without a certificate was accepted")
				}
				f.wantCount("ssl.fail_verify_no_cert", 1)
				f.wantWarning("refused_by=sendling", "the client sent no certificate")
			})
		})
	}
}

func TestChoiceOfCertificate(t *testing.T) {
	ca := must(devca.New("root"))
	var all []string
	for _, subject := range []devca.Subject{
		{CommonName: "first", DNSNames: []string{"first.test"}, RSA: true},
		{CommonName: "wild", DNSNames: []string{"*.a.test"}},
		{CommonName: "exact-rsa", DNSNames: []string{"x.a.test"}, RSA: true},
		{CommonName: "exact-ecdsa", DNSNames: []string{"x.a.test"}},
		{CommonName: "common.test"},
	} {
		all = append(all, presenting(must(ca.Issue(subject))))
	}
	const strict = "require_sni {value: true}"
	tests := []struct {
		options, sni string
		rsaOnly      bool
		// want is empty for a refusal.
		want string
	}{
		{"", "X.a.test", false, "exact-ecdsa"},
		{"", "x.a.test", true, "exact-rsa"},
		{"", "y.a.test", false, "wild"},
		{"", "y.a.test", true, "first"},
		{"", "z.y.a.test", false, "first"},
		{"", "common.test", false, "common.test"},
		{"", "", false, "wild"},
		{"full_scan_certs_on_sni_mismatch {value: true}", "b.test", false, "wild"},
		{strict, "y.a.test", false, "wild"},
		{strict, "b.test", false, ""},
		{strict, "", false, ""},
	}
	for _, tt := range tests {
		client := &tls.Config{InsecureSkipVerify: true, ServerName: tt.sni}
		if tt.rsaOnly {
			client.MaxVersion, client.CipherSuites = tls.VersionTLS12, []uint16{tls.TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256}
		}
		o := accept(t, newFixture(t).server(tt.options+common(all...)), client)
		var seen, reported string
		if o.err == nil {
			seen, reported = o.peer.PeerCertificates[0].Subject.CommonName, o.presented.Leaf.Subject.CommonName
		}
		if seen != tt.want || reported != tt.want {
			t.Errorf("%+v: the client saw %q, and we reported %q, %v", tt, seen, reported, o.err)
		}
	}
}

func TestServerALPN(t *testing.T) {
	ours := presenting(issue(must(devca.New("root")), "gateway.test"))
	for configured, want := range map[string]string{`alpn_protocols: ["h2", "http/1.1"]`: "h2", `alpn_protocols: "other"`: "", "": ""} {
		client := clientWith(nil, 0)
		client.NextProtos = []string{"http/1.1", "h2"}
		if got := accept(t, newFixture(t).server(common(ours, configured)), client).mustSucceed(t).NegotiatedProtocol; got != want {
			t.Errorf("with %s: protocol = %q, want %q", configured, got, want)
		}
	}
}

func TestServerRotation(t *testing.T) {
	eachVersion(t, func(t *testing.T, version uint16) {
		oldCA, newCA := must(devca.New("old")), must(devca.New("new"))
		client := clientWith(issue(oldCA, "client"), version)
		f := newFixture(t)
		f.defineSecrets(issue(oldCA, "first"), oldCA)
		srv := f.server("require_client_certificate {value: true}" + common(namedCertificate, namedBundle))
		f.deps.Secrets.Start()

		step := func(wantName string, wantResumed bool) {
			t.Helper()
			o := accept(t, srv, client)
			got := o.mustSucceed(t)
			if name := got.PeerCertificates[0].Subject.CommonName; name != wantName || got.DidResume != wantResumed || !o.presented.Leaf.Equal(got.PeerCertificates[0]) {
				t.Errorf("presented %q, resumed %v", name, got.DidResume)
			}
		}
		step("first", false)
		step("first", true)

		second := issue(oldCA, "second")
		rotate(f, srv.certificates[0], "pair.pem", second.CertPEM, second.KeyPEM)
		step("second", false)
		step("second", true)

		rotate(f, srv.bundle.named, "ca.pem", newCA.PEM())
		if accept(t, srv, client).err == nil {
			t.Error("a client with a ticket from under the old CA was accepted")
		}
		f.wantWarning("ca_bundle=billing-ca", "server_certificate=billing-cert", "is not signed by this bundle")
		client = clientWith(issue(newCA, "client"), version)
		step("second", false)
	})
}

// oneSlot offers its ticket to any server, under any name.
type oneSlot struct{ tls.ClientSessionCache }

func (c oneSlot) Get(string) (*tls.ClientSessionState, bool) { return c.ClientSessionCache.Get("") }
func (c oneSlot) Put(_ string, s *tls.ClientSessionState)    { c.ClientSessionCache.Put("", s) }

func TestTicketsStayWhereTheyWereMade(t *testing.T) {
	eachVersion(t, func(t *testing.T, version uint16) {
		context := common(presenting(issue(must(devca.New("root")), "gateway.test")))
		first, twin := newFixture(t).server(context), newFixture(t).server(context)
		ticketless := newFixture(t).server("disable_stateless_session_resumption: true " + context)
		client := clientWith(nil, version)
		client.ClientSessionCache = oneSlot{client.ClientSessionCache}
		for i, step := range []struct {
			server      *Server
			sni         string
			wantResumed bool
		}{
			{first, "a.test", false}, {first, "a.test", true}, {first, "b.test", false}, {twin, "b.test", false},
			{ticketless, "b.test", false}, {ticketless, "b.test", false},
		} {
			client.ServerName = step.sni
			if got := accept(t, step.server, client).mustSucceed(t).DidResume; got != step.wantResumed {
				t.Errorf("step %d: resumed = %v", i, got)
			}
		}
	})
}

func TestClientRefusesOurCertificate(t *testing.T) {
	eachVersion(t, func(t *testing.T, version uint16) {
		ca := must(devca.New("root"))
		f := newFixture(t)
		f.defineSecrets(issue(ca, "gateway.test"), ca)
		accept(t, f.server(common(namedCertificate)), &tls.Config{ServerName: "other.test", RootCAs: ca.Pool(), MaxVersion: version})
		f.wantWarning("refused_by=client", "sni=other.test", "server_certificate=billing-cert", "does not accept our certificate")
		f.wantCount("ssl.connection_error", 1)
	})
}

func TestServerWithoutItsSecret(t *testing.T) {
	f := newFixture(t)
	srv := f.server(common(presenting(issue(must(devca.New("root")), "gateway.test")), strings.TrimSuffix(namedBundle, "}"), fromSDS, "}"))
	if o := accept(t, srv, clientWith(nil, 0)); o.err == nil || o.peerErr == nil {
		t.Errorf("errors = %v and %v, want both", o.err, o.peerErr)
	}
	f.wantWarning(`secret \"billing-ca\" has no value yet`)
}

func TestOnlyClientsThatSpeakEarnAWarning(t *testing.T) {
	f := newFixture(t)
	srv := f.server(common(presenting(issue(must(devca.New("root")), "gateway.test"))))
	wantFailure := func(ctx context.Context, said string, hangUp bool) {
		t.Helper()
		ours, theirs := socketPair(t)
		must(io.WriteString(theirs, said))
		if hangUp {
			theirs.Close()
		}
		if err := srv.Handshake(ctx, &message.Conn{Conn: ours}); err == nil {
			t.Error("the handshake succeeded")
		}
	}
	expired, cancel := context.WithTimeout(t.Context(), 0)
	defer cancel()
	wantFailure(expired, "", false)
	wantFailure(t.Context(), "", true)
	if got := f.warnings.String(); got != "" {
		t.Errorf("silent clients were warned of: %s", got)
	}
	wantFailure(t.Context(), "GET / HTTP/1.1\r\n\r\n", false)
	f.wantWarning("the client does not speak TLS")
}

func TestARotationDoesNotVouchForAClientInMidHandshake(t *testing.T) {
	ca := must(devca.New("root"))
	ours, mallory := presenting(issue(ca, "gateway.test")), issue(must(devca.New("stranger")), "mallory")
	lax := newFixture(t).server(common(ours, validation(trusting(ca), "trust_chain_verification: ACCEPT_UNTRUSTED")))
	strict := newFixture(t).server(common(ours, validation(trusting(ca))))
	if o := accept(t, strict, clientWith(issue(ca, "alice"), 0)); !o.verified {
		t.Fatalf("a client of the CA is not verified: %v", o.err)
	}
	client := clientWith(nil, 0)
	client.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		lax.state.Store(strict.state.Load())
		return &mallory.TLS, nil
	}
	if o := accept(t, lax, client); o.err != nil || o.verified {
		t.Errorf("verified = %v, error = %v", o.verified, o.err)
	}
}
