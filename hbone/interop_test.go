package hbone_test

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"syscall"
	"testing"

	"github.com/sendling/sendling/hbone"
)

// payload is larger than any first window.
var payload = strings.Repeat(rand.Text(), 80_000)

// writeInPieces writes text, its first 60 kB three bytes at a time.
func writeInPieces(to io.Writer, text string) {
	for range 20_000 {
		_, _ = io.WriteString(to, text[:3])
		text = text[3:]
	}
	_, _ = io.WriteString(to, text)
}

func TestDialerAgainstNetHTTP(t *testing.T) {
	ended := make(chan error, 1)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method != "CONNECT" || r.Host != target || r.TLS.ServerName != "" || r.TLS.Version != tls.VersionTLS13 {
			w.WriteHeader(http.StatusBadRequest)
			return
		}
		for room, err := make([]byte, 32<<10), error(nil); ; {
			if _ = http.NewResponseController(w).Flush(); err != nil {
				ended <- err
				_, _ = io.WriteString(w, "goodbye")
				return
			}
			var n int
			if n, err = r.Body.Read(room); string(room[:n]) == "abort" {
				panic(http.ErrAbortHandler)
			}
			_, _ = w.Write(room[:n])
		}
	}))
	server.EnableHTTP2 = true
	server.TLS = &tls.Config{Certificates: []tls.Certificate{*issue(meshCA, orders)}, ClientAuth: tls.RequireAndVerifyClientCert, ClientCAs: meshCA.Pool()}
	server.StartTLS()
	t.Cleanup(server.Close)
	d := dialer(t, server.Listener.Addr(), trust(cart, orders))

	conn, other := dial(t, d), dial(t, d)
	go func() {
		writeInPieces(conn, payload)
		_ = conn.CloseWrite()
	}()
	wantRest(t, conn, payload+"goodbye")
	wantErr(t, <-ended, io.EOF)

	wantEcho(t, other)
	other.Reset()
	equal(t, "a reset passes for an orderly end", errors.Is(<-ended, io.EOF), false)

	aborted := dial(t, d)
	must(io.WriteString(aborted, "abort"))
	_, err := io.ReadAll(aborted)
	wantErr(t, err, syscall.ECONNRESET)

	_, err = d.DialContext(t.Context(), "tcp", "elsewhere:1")
	refusal, ok := errors.AsType[*hbone.RefusedError](err)
	equal(t, "refused with 400", ok && refusal.Status == 400, true)
}

func TestListenerAgainstNetHTTP(t *testing.T) {
	l := listen(t, hbone.ListenConfig{Trust: trust(orders, cart), Authorize: func(_ context.Context, req *hbone.Request) error {
		if req.Target != target {
			return &hbone.RefusedError{Status: http.StatusForbidden}
		}
		return nil
	}})
	transport := &http.Transport{
		ForceAttemptHTTP2: true,
		TLSClientConfig:   &tls.Config{Certificates: []tls.Certificate{*issue(meshCA, cart)}, RootCAs: meshCA.Pool()},
	}
	ask := func(method, authority string) (*http.Response, *io.PipeWriter) {
		body, upload := io.Pipe()
		req := &http.Request{Method: method, URL: &url.URL{Scheme: "https", Host: l.Addr().String()}, Host: authority, Header: http.Header{}, Body: body}
		resp := must(transport.RoundTrip(req))
		t.Cleanup(func() { _, _ = upload.Close(), resp.Body.Close() })
		return resp, upload
	}
	open := func() (io.ReadCloser, *io.PipeWriter, *hbone.Conn) {
		resp, upload := ask("CONNECT", target)
		equal(t, "status", resp.StatusCode, 200)
		return resp.Body, upload, must(l.Accept()).(*hbone.Conn)
	}

	download, upload, conn := open()
	otherDownload, _, other := open()
	equal(t, "request", conn.PeerIdentity()+" "+conn.Target(), cart+" "+target)
	go func() {
		writeInPieces(upload, payload)
		_ = upload.Close()
	}()
	wantRest(t, conn, payload)
	go func() {
		writeInPieces(conn, payload)
		_ = conn.Close()
	}()
	wantRest(t, download, payload)

	must(io.WriteString(other, "hello"))
	wantRest(t, io.LimitReader(otherDownload, 5), "hello")
	other.Reset()
	_, err := io.ReadAll(otherDownload)
	equal(t, "a reset fails the client's read", err != nil, true)

	download, _, conn = open()
	wantErr(t, download.Close(), nil)
	_, err = io.Copy(conn, rand.Reader)
	wantErr(t, err, syscall.EPIPE)

	for request, status := range map[[2]string]int{{"CONNECT", "elsewhere:1"}: 403, {"CONNECT", "no-port"}: 400, {"POST", target}: 400} {
		resp, _ := ask(request[0], request[1])
		equal(t, request[0]+" "+request[1], resp.StatusCode, status)
	}

	_, err = tls.Dial("tcp", l.Addr().String(), &tls.Config{MaxVersion: tls.VersionTLS12, NextProtos: []string{"h2"}, RootCAs: meshCA.Pool()})
	refusal, ok := errors.AsType[*net.OpError](err)
	equal(t, "TLS 1.2 is refused", ok && strings.Contains(refusal.Error(), "protocol version"), true)
}
