package connection

import (
	"crypto/tls"
	"crypto/x509"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/source"
)

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

type rotating struct{ atomic.Pointer[source.Value] }

func (r *rotating) Need() (*source.Value, error) { return r.Load(), nil }

func serve(t *testing.T, config *tls.Config, handler http.HandlerFunc) string {
	server := httptest.NewUnstartedServer(handler)
	server.Config.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)
	t.Cleanup(server.Close)
	if server.TLS, server.EnableHTTP2 = config, true; config != nil {
		server.StartTLS()
	} else {
		server.Start()
	}
	return server.URL
}

func connect(t *testing.T, settings Settings, url string) (*Connection, Request) {
	conn := New(settings)
	t.Cleanup(conn.Close)
	return conn, Request{URL: must(conn.ParseURL(url, SendsSecret))(t)}
}

func wantError(t *testing.T, err error, want string) {
	t.Helper()
	if (err == nil) != (want == "") || err != nil && (!strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2")) {
		t.Errorf("got %v, want %q", err, want)
	}
}

func TestANewCAOrCertificateTakesEffectAtTheNextRequest(t *testing.T) {
	authority := must(devca.New("ca"))(t)
	issue := func(name string) *devca.Leaf {
		return must(authority.Issue(devca.Subject{CommonName: name, IPs: []net.IP{net.IPv4(127, 0, 0, 1)}}))(t)
	}
	config := &tls.Config{Certificates: []tls.Certificate{issue("server").TLS}, ClientAuth: tls.RequireAndVerifyClientCert, ClientCAs: authority.Pool()}
	url := serve(t, config, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Client", r.TLS.PeerCertificates[0].Subject.CommonName)
		_, _ = io.WriteString(w, r.RemoteAddr)
	})
	var ca, certificate rotating
	ca.Store(must(source.ParseBundle(authority.PEM()))(t))
	conn, req := connect(t, Settings{CA: &ca, ClientCertificate: &certificate}, url)
	for _, name := range []string{"first", "second"} {
		leaf := issue(name)
		certificate.Store(must(source.ParseCertificate(leaf.CertPEM, leaf.KeyPEM))(t))
		reply, again := must(conn.Do(t.Context(), req))(t), must(conn.Do(t.Context(), req))(t)
		if reply.Header.Get("Client") != name || string(reply.Body) != string(again.Body) {
			t.Errorf("presented %q from %s and then %s, want %q on one socket", reply.Header.Get("Client"), reply.Body, again.Body, name)
		}
	}
	ca.Store(must(source.ParseBundle(must(devca.New("other"))(t).PEM()))(t))
	_, err := conn.Do(t.Context(), req)
	wantError(t, err, "unknown authority")
}

func TestVerifyingTheServer(t *testing.T) {
	const id = "spiffe://a.test/idp"
	authority, other := must(devca.New("ca"))(t), must(devca.New("other"))(t)
	leaf := must(authority.Issue(devca.Subject{DNSNames: []string{"idp.test"}, URIs: []string{id}}))(t)
	url := serve(t, &tls.Config{Certificates: []tls.Certificate{leaf.TLS}}, func(http.ResponseWriter, *http.Request) {})
	plain := must(source.ParseBundle(authority.PEM()))(t)
	revoking := must(source.ParseBundle(append(authority.PEM(), must(authority.Revoke(leaf.TLS.Leaf))(t)...)))(t)
	domains := func(ours, theirs string) *source.Value {
		return must(source.NewTrustDomains(map[string][]*x509.Certificate{ours: plain.Roots(), theirs: must(source.ParseBundle(other.PEM()))(t).Roots()}))(t)
	}
	for _, tt := range []struct {
		ca         *source.Value
		name, want string
	}{
		{plain, "idp.test", ""},
		{plain, "", "IP SANs"},
		{plain, "other.test", "not other.test"},
		{plain, id, ""},
		{plain, "spiffe://a.test/other", "the server is " + id},
		{revoking, "idp.test", "revoked"},
		{revoking, id, "revoked"},
		{domains("a.test", "b.test"), id, ""},
		{domains("b.test", "a.test"), id, "unknown authority"},
		{domains("b.test", "c.test"), id, "no roots for trust domain"},
		{domains("a.test", "b.test"), "idp.test", "only for SPIFFE IDs"},
	} {
		conn, req := connect(t, Settings{CA: fixed{tt.ca}, ServerName: tt.name}, url)
		_, err := conn.Do(t.Context(), req)
		wantError(t, err, tt.want)
	}
}

func TestCheckingAURL(t *testing.T) {
	for url, want := range map[string]string{
		"https://idp.test/a?b": "", "http://127.0.0.2:1": "", "http://[::1]/": "", "http://localhost/": "",
		"http://idp.test/?hunter2": "plaintext", "http://127.0.0.1.idp.test/": "plaintext",
		"https://a:hunter2@idp.test": "user name", "ftp://idp.test": "scheme", "idp.test/hunter2": "not a valid URL", "": "no URL",
	} {
		_, err := New(Settings{}).ParseURL(url, SendsSecret)
		wantError(t, err, want)
	}
	must(New(Settings{}).ParseURL("http://idp.test", SendsNoSecret))(t)
	must(New(Settings{AllowPlaintext: true}).ParseURL("http://idp.test", SendsSecret))(t)
	_, err := New(Settings{ServerName: "idp.test"}).ParseURL("http://127.0.0.1", SendsSecret)
	wantError(t, err, "write https://")
}

func TestFailuresQuoteNeitherTheQueryNorTheReply(t *testing.T) {
	for want, handler := range map[string]http.HandlerFunc{
		"larger than 4 MiB": func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(make([]byte, maxReplySize+1)) },
		"before its reply":  func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Content-Length", "5") },
		"not valid HTTP": func(w http.ResponseWriter, _ *http.Request) {
			if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
				_, _ = io.WriteString(conn, "hunter2\r\n\r\n")
				_ = conn.Close()
			}
		},
	} {
		conn, req := connect(t, Settings{}, serve(t, nil, handler)+"/?key=hunter2")
		_, err := conn.Do(t.Context(), req)
		wantError(t, err, want)
	}
}

func TestTheTimeoutBoundsAReplyButOnlyTheHeadOfAStream(t *testing.T) {
	finish := make(chan struct{})
	conn, req := connect(t, Settings{Timeout: 500 * time.Millisecond}, serve(t, nil, func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).Flush()
		select {
		case <-finish:
			_, _ = io.WriteString(w, "event")
		case <-r.Context().Done():
		}
	}))
	stream := must(conn.Open(t.Context(), req))(t)
	defer stream.Body.Close()
	_, err := conn.Do(t.Context(), req)
	wantError(t, err, "no reply within 500ms")
	close(finish)
	if got := string(must(io.ReadAll(stream.Body))(t)); got != "event" {
		t.Errorf("the stream gave %q", got)
	}
}

func TestRetryAfter(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"": 0, "7": 7 * time.Second, "-7": 0, "soon": 0, "99999999999999999999": (1<<32 - 1) * time.Second,
		"Mon, 02 Jan 2006 15:05:00 GMT": time.Minute, "Mon, 02 Jan 2006 15:03:00 GMT": 0,
	} {
		head := Head{Header: http.Header{"Retry-After": {text}, "Date": {"Mon, 02 Jan 2006 15:04:00 GMT"}}}
		if got := head.RetryAfter(); got != want {
			t.Errorf("%q: got %v, want %v", text, got, want)
		}
	}
}

type fixed struct{ value *source.Value }

func (f fixed) Need() (*source.Value, error) { return f.value, nil }
