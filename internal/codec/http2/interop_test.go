package http2

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"net/textproto"
	"strings"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func listenOnLoopback(t *testing.T) net.Listener {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	return listener
}

// serveTCP runs our server, and returns its address.
func serveTCP(t *testing.T, handle message.HandlerFunc, changes ...option) string {
	listener := listenOnLoopback(t)
	var all sync.WaitGroup
	all.Go(func() {
		for {
			sock, err := listener.Accept()
			if err != nil {
				return
			}
			context.AfterFunc(t.Context(), func() { sock.Close() })
			all.Go(func() {
				defer sock.Close()
				_ = NewServer(sock, nil, options(changes...), newService(handle)).Serve()
			})
		}
	})
	t.Cleanup(func() {
		listener.Close()
		all.Wait()
	})
	return listener.Addr().String()
}

// forwardOver returns a handler that sends requests through our client.
func forwardOver(t *testing.T, sock net.Conn) message.HandlerFunc {
	owner := newOwner()
	upstream := NewClient(sock, options(), owner)
	t.Cleanup(func() {
		upstream.Close()
		<-owner.closed
	})
	return func(req *message.Request) (*message.Response, error) {
		if !upstream.Reserve() {
			return nil, errors.New("no room upstream")
		}
		return upstream.RoundTrip(req)
	}
}

func forwardTo(t *testing.T, address string) message.HandlerFunc {
	sock, err := net.Dial("tcp", address)
	check(t, err)
	return forwardOver(t, sock)
}

func startNetHTTP(t *testing.T, handler http.HandlerFunc, config *tls.Config) *tls.Conn {
	backend := httptest.NewUnstartedServer(handler)
	backend.EnableHTTP2, backend.TLS = true, config
	backend.StartTLS()
	t.Cleanup(backend.Close)
	trusting := withALPN()
	trusting.RootCAs = backend.Client().Transport.(*http.Transport).TLSClientConfig.RootCAs
	sock, err := tls.Dial("tcp", backend.Listener.Addr().String(), trusting)
	check(t, err)
	return sock
}

// between puts our server and client between net/http's client and server.
func between(t *testing.T, handler http.HandlerFunc, changes ...option) (*http.Client, string) {
	address := serveTCP(t, forwardOver(t, startNetHTTP(t, handler, withALPN())), changes...)
	transport := &http.Transport{Protocols: new(http.Protocols)}
	transport.Protocols.SetUnencryptedHTTP2(true)
	t.Cleanup(transport.CloseIdleConnections)
	return &http.Client{Transport: transport}, "http://" + address
}

func withALPN() *tls.Config { return &tls.Config{NextProtos: []string{"h2"}} }

type flusher struct{ http.ResponseWriter }

func (f flusher) Write(p []byte) (int, error) {
	defer f.ResponseWriter.(http.Flusher).Flush()
	return f.ResponseWriter.Write(p)
}

func echoHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Large", r.Header.Get("Large"))
	w.(http.Flusher).Flush()
	_, _ = io.Copy(flusher{w}, r.Body)
	w.Header().Set(http.TrailerPrefix+"Sum", r.Trailer.Get("Sum"))
}

func TestNetHTTPEchoesConcurrently(t *testing.T) {
	client, url := between(t, echoHTTP)
	var all sync.WaitGroup
	for i := range 16 {
		all.Go(func() {
			for _, size := range []int{0, 1, maxFrameSize, maxFrameSize + 1, 600 << 10} {
				sent, large := make([]byte, size), strings.Repeat("~", 3000*i)
				_, _ = rand.Read(sent)
				req, _ := http.NewRequestWithContext(t.Context(), "POST", url, bytes.NewReader(sent))
				req.Header.Set("Large", large)
				resp, err := client.Do(req)
				if err != nil {
					t.Error(err)
					return
				}
				got, err := io.ReadAll(resp.Body)
				resp.Body.Close()
				if err != nil || !bytes.Equal(got, sent) || resp.Header.Get("Large") != large {
					t.Errorf("echo of %d bytes gave %d, %v", size, len(got), err)
				}
			}
		})
	}
	all.Wait()
}

func TestNetHTTPFullDuplexWithTrailers(t *testing.T) {
	client, url := between(t, echoHTTP)
	body, upload := io.Pipe()
	req, _ := http.NewRequestWithContext(t.Context(), "POST", url, body)
	req.Trailer = http.Header{"Sum": {"42"}}
	resp, err := client.Do(req)
	check(t, err)
	defer resp.Body.Close()
	for i := range 200 {
		sent, got := fmt.Appendf(nil, "%03d", i), make([]byte, 3)
		_, _ = upload.Write(sent)
		_, err := io.ReadFull(resp.Body, got)
		check(t, err)
		equal(t, "echo", string(got), string(sent))
	}
	upload.Close()
	_, err = io.ReadAll(resp.Body)
	check(t, err)
	equal(t, "trailer", resp.Trailer.Get("Sum"), "42")
}

func TestNetHTTPInterimAndHead(t *testing.T) {
	client, url := between(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Link", "</a>")
		w.WriteHeader(http.StatusEarlyHints)
		w.Header().Set("Content-Length", "9")
	})
	hints := make(chan string, 1)
	ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{Got1xxResponse: func(code int, h textproto.MIMEHeader) error {
		hints <- fmt.Sprint(code, h.Get("Link"))
		return nil
	}})
	req, _ := http.NewRequestWithContext(ctx, "HEAD", url, nil)
	resp, err := client.Do(req)
	check(t, err)
	resp.Body.Close()
	equal(t, "length", resp.ContentLength, 9)
	close(hints)
	equal(t, "hint", <-hints, "103</a>")
}

func TestNetHTTPAbortsReachTheUpstream(t *testing.T) {
	var downloads sync.WaitGroup
	client, url := between(t, func(w http.ResponseWriter, _ *http.Request) {
		defer downloads.Done()
		for chunk := make([]byte, 32<<10); ; {
			if _, err := w.Write(chunk); err != nil {
				return
			}
		}
	})
	for range 20 {
		downloads.Add(1)
		resp, err := client.Get(url)
		check(t, err)
		_, err = io.CopyN(io.Discard, resp.Body, 1000)
		check(t, err)
		resp.Body.Close()
	}
	downloads.Wait()
}

func TestNetHTTPLosesNoRequestToDraining(t *testing.T) {
	client, url := between(t, echoHTTP, func(o *codec.Options) { o.MaxRequests = 5 })
	var all sync.WaitGroup
	for range 8 {
		all.Go(func() {
			for range 20 {
				resp, err := client.Get(url)
				if err == nil {
					_, err = io.ReadAll(resp.Body)
					resp.Body.Close()
				}
				if err != nil {
					t.Error(err)
				}
			}
		})
	}
	all.Wait()
}

func TestClientReportsRefusedCertificate(t *testing.T) {
	config := withALPN()
	config.ClientAuth = tls.RequireAnyClientCert
	owner := newOwner()
	NewClient(startNetHTTP(t, echoHTTP, config), options(), owner)
	if err := <-owner.closed; err == nil || !strings.Contains(err.Error(), "certificate required") {
		t.Errorf("error = %v, want the upstream's alert", err)
	}
}

func TestTunnelOfTinyWrites(t *testing.T) {
	send := forwardTo(t, serveTCP(t, forwardTo(t, serveTCP(t, echo))))
	var want strings.Builder
	body := &feed{chunks: make(chan string, 30000)}
	for i := range cap(body.chunks) {
		body.chunks <- fmt.Sprint(i)
		fmt.Fprint(&want, i)
	}
	resp, err := send(newRequest(t, "CONNECT", body.endWith(io.EOF)))
	check(t, err)
	defer resp.Close()
	got, err := readAll(resp.Body)
	check(t, err)
	equal(t, "intact", got == want.String(), true)
}

func TestGRPC(t *testing.T) {
	listener, backend, statuses := listenOnLoopback(t), grpc.NewServer(), health.NewServer()
	grpc_health_v1.RegisterHealthServer(backend, statuses)
	go func() { _ = backend.Serve(listener) }()
	t.Cleanup(backend.Stop)
	conn, err := grpc.NewClient("passthrough:///"+serveTCP(t, forwardTo(t, listener.Addr().String())),
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy())
	check(t, err)
	defer conn.Close()
	client := grpc_health_v1.NewHealthClient(conn)

	reply, err := client.Check(t.Context(), &grpc_health_v1.HealthCheckRequest{})
	check(t, err)
	equal(t, "unary", reply.GetStatus(), grpc_health_v1.HealthCheckResponse_SERVING)
	_, err = client.Check(t.Context(), &grpc_health_v1.HealthCheckRequest{Service: "absent"})
	equal(t, "headers-only status", status.Code(err), codes.NotFound)

	watch, err := client.Watch(t.Context(), &grpc_health_v1.HealthCheckRequest{})
	check(t, err)
	_, err = watch.Recv()
	check(t, err)
	statuses.Shutdown()
	reply, err = watch.Recv()
	check(t, err)
	equal(t, "streamed", reply.GetStatus(), grpc_health_v1.HealthCheckResponse_NOT_SERVING)
}
