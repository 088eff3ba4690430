package transport

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/message"
)

func wantUpstreamError(t *testing.T, err error, reason message.ResetReason, transport string) {
	t.Helper()
	failure, ok := errors.AsType[*message.UpstreamError](err)
	if !ok {
		t.Fatalf("error = %v, want an UpstreamError", err)
	}
	if failure.Reason != reason || !strings.HasSuffix(failure.Transport, transport) || failure.Sent || strings.Contains(failure.Transport, "billing") {
		t.Errorf("error = %+v, want %v with %q", *failure, reason, transport)
	}
}

func TestServerNames(t *testing.T) {
	ca := must(devca.New("root"))
	leaf := must(ca.Issue(devca.Subject{DNSNames: []string{"*.a.test"}, IPs: []net.IP{net.IPv6loopback}}))
	plain, matched := common(validation(trusting(ca))), common(validation(trusting(ca), san("DNS", "b.test")))
	const bySNI = "auto_sni_san_validation: true "
	tests := []struct {
		name, context string
		target        Target
		wantSNI       string
		wantRefused   bool
	}{
		{"none by default", "", Target{Hostname: "host.test"}, "", false},
		{"sni is not checked", `sni: "b.test"` + plain, Target{}, "b.test", false},
		{"auto_host_sni beats sni", `sni: "b.test" auto_host_sni: true`, Target{Hostname: "host.test"}, "host.test", false},
		{"auto_host_sni without a host", `sni: "b.test" auto_host_sni: true`, Target{}, "b.test", false},
		{"auto_sni beats both", `sni: "b.test" auto_host_sni: true`, Target{ServerName: "auto.test", Hostname: "host.test"}, "auto.test", false},
		{"SNI replaces the matchers", bySNI + `sni: "x.a.test"` + matched, Target{}, "x.a.test", false},
		{"SNI is not covered", bySNI + `sni: "x.y.a.test"` + plain, Target{}, "", true},
		{"no SNI to check", bySNI + plain, Target{}, "", true},
		{"VerifyName", plain, Target{VerifyName: "x.a.test"}, "", false},
		{"VerifyName is an address", plain, Target{VerifyName: "::1"}, "", false},
		{"VerifyName adds to the matchers", bySNI + matched, Target{ServerName: "x.a.test", VerifyName: "x.a.test"}, "", true},
		{"VerifyName without a CA", "", Target{VerifyName: "b.test"}, "", true},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			f := newFixture(t)
			o := dial(t, f.client(tt.context), tt.target, upstreamWith(leaf, 0))
			if tt.wantRefused {
				wantUpstreamError(t, o.err, message.ConnectFailure, "CERTIFICATE_VERIFY_FAILED:TLS_error_end")
				f.wantCount("ssl.fail_verify_san", 1)
			} else if got := o.mustSucceed(t).ServerName; got != tt.wantSNI {
				t.Errorf("SNI = %q, want %q", got, tt.wantSNI)
			}
		})
	}
}

func TestClientNegotiation(t *testing.T) {
	upstream := upstreamWith(issue(must(devca.New("root")), "a.test"), 0)
	upstream.NextProtos = []string{"h2", "http/1.1", "mine"}
	target := Target{ALPN: []string{"http/1.1"}}

	got := dial(t, newFixture(t).client(""), target, upstream).mustSucceed(t)
	if got.Version != tls.VersionTLS13 || got.NegotiatedProtocol != "http/1.1" {
		t.Errorf("by default: version %x, protocol %q", got.Version, got.NegotiatedProtocol)
	}

	f := newFixture(t)
	got = dial(t, f.client(common(`alpn_protocols: "other,mine" tls_params {
		tls_maximum_protocol_version: TLSv1_2
		cipher_suites: "[ECDHE-RSA-AES128-GCM-SHA256|ECDHE-ECDSA-AES256-SHA]:PSK-AES128-CBC-SHA"
		ecdh_curves: "X448:P-256"}`)), target, upstream).mustSucceed(t)
	if got.CipherSuite != tls.TLS_ECDHE_ECDSA_WITH_AES_256_CBC_SHA || got.CurveID != tls.CurveP256 || got.NegotiatedProtocol != "mine" {
		t.Errorf("configured: suite %s, curve %v, protocol %q", tls.CipherSuiteName(got.CipherSuite), got.CurveID, got.NegotiatedProtocol)
	}
	if notes := f.resource.Notes(); len(notes) != 2 || !strings.Contains(notes[0].Text, "PSK-AES128") || !strings.Contains(notes[1].Text, "X448") {
		t.Errorf("notes = %v, want the skipped names", notes)
	}

	f, upstream.MinVersion = newFixture(t), tls.VersionTLS13
	err := dial(t, f.client(common("tls_params {tls_maximum_protocol_version: TLSv1_2}")), target, upstream).err
	wantUpstreamError(t, err, message.ConnectFailure, "TLSV1_ALERT_PROTOCOL_VERSION:TLS_error_end")
	f.wantWarning("refused_by=upstream", "supports none of our TLS versions")
}

func TestUpstreamRefusesOurCertificate(t *testing.T) {
	eachVersion(t, func(t *testing.T, version uint16) {
		ca := must(devca.New("root"))
		upstream := upstreamWith(issue(ca, "a.test"), version)
		upstream.ClientAuth, upstream.ClientCAs = tls.RequireAndVerifyClientCert, ca.Pool()

		// The upstream can only say "unknown CA" if we present a certificate that it did not ask for.
		f := newFixture(t)
		f.defineSecrets(issue(must(devca.New("other")), "us"), ca)
		err := dial(t, f.client(common(namedCertificate, namedBundle)), Target{}, upstream).err
		wantUpstreamError(t, err, message.ConnectFailure, "TLS_error:|268436504:SSL routines:OPENSSL_internal:TLSV1_ALERT_UNKNOWN_CA:TLS_error_end")
		f.wantWarning("level=WARN", "refused_by=upstream", "client_certificate=billing-cert", "does not trust our certificate's issuer")
		f.wantCount("ssl.connection_error", 1)

		f = newFixture(t)
		wantUpstreamError(t, dial(t, f.client(""), Target{}, upstream).err, message.ConnectFailure, ":TLS_error_end")
		f.wantWarning("refused_by=upstream", "client_certificate=none", "a client certificate")
	})
}

func TestRefusalIsOnlyForAlerts(t *testing.T) {
	c := newFixture(t).client("")
	for _, err := range []error{nil, io.EOF, &net.OpError{Op: "read", Err: io.EOF}} {
		if refusal := c.Refusal(err, "a"); refusal != nil {
			t.Errorf("Refusal(%v) = %v", err, refusal)
		}
	}
	const badRecordMAC = tls.AlertError(20)
	if refusal := c.Refusal(&net.OpError{Op: "remote error", Err: badRecordMAC}, "a"); refusal == nil || !refusal.Sent {
		t.Errorf("refusal = %+v, want one that does not promise that nothing was sent", refusal)
	}
}

func TestClientRotation(t *testing.T) {
	eachVersion(t, func(t *testing.T, version uint16) {
		oldCA, newCA := must(devca.New("old")), must(devca.New("new"))
		upstream := upstreamWith(issue(oldCA, "a.test"), version)
		upstream.ClientAuth = tls.RequireAnyClientCert
		f := newFixture(t)
		f.defineSecrets(issue(oldCA, "first"), oldCA)
		c := f.client(`sni: "a.test"` + common(namedCertificate, namedBundle))
		f.deps.Secrets.Start()

		generation := c.Generation()
		step := func(wantName string, wantResumed, wantNewGeneration bool) {
			t.Helper()
			got := dial(t, c, Target{}, upstream).mustSucceed(t)
			name, changed := got.PeerCertificates[0].Subject.CommonName, c.Generation() != generation
			if name != wantName || got.DidResume != wantResumed || changed != wantNewGeneration {
				t.Errorf("presented %q, resumed %v, new generation %v", name, got.DidResume, changed)
			}
			generation = c.Generation()
		}
		step("first", false, false)
		step("first", true, false)

		second := issue(oldCA, "second")
		rotate(f, c.certificates[0], "pair.pem", second.CertPEM, second.KeyPEM)
		step("second", false, true)
		step("second", true, false)

		rotate(f, c.bundle.named, "ca.pem", oldCA.PEM(), newCA.PEM())
		step("second", false, true)

		rotate(f, c.bundle.named, "ca.pem", newCA.PEM())
		wantUpstreamError(t, dial(t, c, Target{}, upstream).err, message.ConnectFailure, "CERTIFICATE_VERIFY_FAILED:TLS_error_end")
		upstream.Certificates = []tls.Certificate{issue(newCA, "a.test").TLS}
		step("second", false, true)
		f.wantCount("ssl.session_reused", 2)
	})
}

func TestResumptionSkipsNoCheck(t *testing.T) {
	eachVersion(t, func(t *testing.T, version uint16) {
		upstream := upstreamWith(issue(must(devca.New("root")), "a.test"), version)
		c := newFixture(t).client(`sni: "a.test"`)
		dial(t, c, Target{VerifyName: "a.test"}, upstream).mustSucceed(t)
		if o := dial(t, c, Target{VerifyName: "b.test"}, upstream); o.err == nil || !o.peer.DidResume {
			t.Errorf("error = %v, resumed = %v, want a refusal of the resumed session", o.err, o.peer.DidResume)
		}

		c = newFixture(t).client(`sni: "a.test" max_session_keys {value: 0}`)
		dial(t, c, Target{}, upstream).mustSucceed(t)
		if dial(t, c, Target{}, upstream).mustSucceed(t).DidResume {
			t.Error("resumed with max_session_keys: 0")
		}
	})
}

func TestClientWithoutItsSecret(t *testing.T) {
	upstream := upstreamWith(issue(must(devca.New("root")), "a.test"), 0)
	for _, named := range []string{namedCertificate, namedBundle} {
		f := newFixture(t)
		c := f.client(common(strings.TrimSuffix(named, "}"), fromSDS, "}"))
		wantUpstreamError(t, dial(t, c, Target{}, upstream).err, message.LocalConnectFailure, "TLS error: Secret is not supplied by SDS")
		f.wantWarning(`secret \"billing-c`, "has no value yet")
		f.wantCount("client_ssl_socket_factory.upstream_context_secrets_not_ready", 1)
	}
}

func TestUpstreamWithoutTLS(t *testing.T) {
	for answer, want := range map[string]string{"HTTP/1.1 400 Bad Request\r\n\r\n": "does not speak TLS", "": "closed the connection"} {
		f := newFixture(t)
		ours, theirs := socketPair(t)
		must(io.WriteString(theirs, answer))
		if err := theirs.(*net.TCPConn).CloseWrite(); err != nil {
			t.Fatal(err)
		}
		_, err := f.client("").Handshake(t.Context(), ours, Target{})
		wantUpstreamError(t, err, message.ConnectFailure, ":TLS_error_end")
		f.wantWarning(want)
	}
}

func TestTimeoutsAndTheirWarningLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		c := f.client("")
		timeOut := func() {
			ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
			defer cancel()
			ours, _ := net.Pipe()
			_, err := c.Handshake(ctx, ours, Target{})
			wantUpstreamError(t, err, message.ConnectTimeout, "")
		}
		for range warningsPerWindow + 3 {
			timeOut()
		}
		if got := strings.Count(f.warnings.String(), "did not finish the handshake in time"); got != warningsPerWindow {
			t.Errorf("%d warnings, want %d", got, warningsPerWindow)
		}
		time.Sleep(warningWindow)
		timeOut()
		f.wantWarning("suppressed=3")
	})
}

func TestVerifiesPeer(t *testing.T) {
	ca := trusting(must(devca.New("root")))
	for context, want := range map[string]bool{
		"": false, validation(): false, validation(ca): true,
		validation(ca, "trust_chain_verification: ACCEPT_UNTRUSTED"): false,
		strings.TrimSuffix(namedBundle, "}") + fromSDS + "}":         true,
	} {
		if got := newFixture(t).client(common(context)).VerifiesPeer(); got != want {
			t.Errorf("VerifiesPeer with %q = %v", context, got)
		}
	}
}
