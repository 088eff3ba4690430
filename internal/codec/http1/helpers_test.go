package http1

import (
	"bufio"
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// patience bounds the wait for something that must happen, so that a bug fails rather than hangs.
const patience = time.Minute

func receive[T any](t *testing.T, from <-chan T) T {
	t.Helper()
	select {
	case value := <-from:
		return value
	case <-time.After(patience):
		t.Fatal("gave up waiting")
		panic("unreachable")
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s = %#v, want %#v", what, got, want)
	}
}

type option func(*codec.Options)

func options(edits ...option) *codec.Options {
	opts := codec.DefaultOptions()
	for _, edit := range edits {
		if edit != nil {
			edit(&opts)
		}
	}
	return &opts
}

func withTrailers(o *codec.Options) { o.HTTP1.EnableTrailers = true }
func withHTTP10(o *codec.Options)   { o.HTTP1.AcceptHTTP10 = true }

// link makes a connection: our codec gets one end and the test the other.
type link func(t *testing.T) (ours, theirs net.Conn)

func overPipe(*testing.T) (ours, theirs net.Conn) { return net.Pipe() }

func overTCP(t *testing.T) (ours, theirs net.Conn) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	defer listener.Close()
	theirs, err = net.Dial("tcp", listener.Addr().String())
	check(t, err)
	ours, err = listener.Accept()
	check(t, err)
	check(t, theirs.SetDeadline(time.Now().Add(patience)))
	return socket.Wrap(ours), theirs
}

// tlsConfigs borrows the certificate of httptest.
func tlsConfigs() (client, server *tls.Config) {
	lender := httptest.NewTLSServer(nil)
	defer lender.Close()
	client = lender.Client().Transport.(*http.Transport).TLSClientConfig.Clone()
	client.ServerName, client.ClientSessionCache = "example.com", tls.NewLRUClientSessionCache(1)
	return client, lender.TLS.Clone()
}

// overTLS leaves a session ticket waiting at our end.
func overTLS(t *testing.T) (ours, theirs net.Conn) {
	clientConfig, serverConfig := tlsConfigs()
	ours, theirs = overTCP(t)
	client, server := tls.Client(ours, clientConfig), tls.Server(theirs, serverConfig)
	done := make(chan error, 1)
	go func() { done <- server.Handshake() }()
	check(t, client.Handshake())
	check(t, receive(t, done))
	return client, server
}

func eachSocket(t *testing.T, test func(*testing.T, link)) {
	t.Run("tcp", func(t *testing.T) { test(t, overTCP) })
	t.Run("tls", func(t *testing.T) { test(t, overTLS) })
}

// peer is the scripted end of a connection.
type peer struct {
	net.Conn
	t  *testing.T
	in *bufio.Reader
}

func newPeer(t *testing.T, conn net.Conn) *peer {
	return &peer{Conn: conn, t: t, in: bufio.NewReader(conn)}
}

func (p *peer) send(text string) {
	p.t.Helper()
	_, err := io.WriteString(p.Conn, text)
	check(p.t, err)
}

func (p *peer) expect(want string) {
	p.t.Helper()
	got := make([]byte, len(want))
	if n, err := io.ReadFull(p.in, got); string(got[:n]) != want {
		p.t.Fatalf("read %q (%v), want %q", got[:n], err, want)
	}
}

// expectEnd wants an orderly close, with nothing before it.
func (p *peer) expectEnd() {
	p.t.Helper()
	if rest, err := io.ReadAll(p.in); len(rest) > 0 || err != nil {
		p.t.Fatalf("read %q (%v), want the end", rest, err)
	}
}

func (p *peer) skipHead() {
	p.t.Helper()
	for line := ""; line != crlf; {
		var err error
		line, err = p.in.ReadString('\n')
		check(p.t, err)
	}
}

func (p *peer) response() (*http.Response, string) {
	p.t.Helper()
	resp, err := http.ReadResponse(p.in, nil)
	check(p.t, err)
	body, err := io.ReadAll(resp.Body)
	check(p.t, err)
	return resp, string(body)
}

// outcome is what Finish was told.
type outcome struct {
	err            error
	details        string
	received, sent int64
	requestEnded   bool
}

type service struct {
	message.HandlerFunc
	finished chan outcome
}

func (*service) Reject(req *message.Request, why *codec.BadRequest) *message.Response {
	return message.LocalReply(req, why.Status, why.Body, why.Details)
}

func (s *service) Finish(req *message.Request, _ *message.Response, err error) {
	info := req.Info
	select {
	case s.finished <- outcome{err, info.Details, info.BytesReceived.Load(), info.BytesSent.Load(), info.RequestEnded.Load()}:
	default:
	}
}

// served is a server under test, as its client sees it.
type served struct {
	*peer
	server   codec.ServerConn
	socket   net.Conn
	finished chan outcome
	ended    chan error
}

func serve(t *testing.T, over link, handler message.HandlerFunc, edits ...option) *served {
	ours, theirs := over(t)
	s := &served{peer: newPeer(t, theirs), socket: ours, finished: make(chan outcome, 16), ended: make(chan error, 1)}
	s.server = NewServer(ours, nil, options(edits...), &service{handler, s.finished})
	var running sync.WaitGroup
	running.Go(func() {
		s.ended <- s.server.Serve()
		ours.Close()
	})
	t.Cleanup(func() {
		socket.Reset(theirs)
		running.Wait()
	})
	return s
}

func reply(status int, length int64, body message.Body) *message.Response {
	resp := message.NewResponse(status)
	resp.ContentLength, resp.Body = length, body
	return resp
}

func text(body string) *message.Response {
	return reply(200, int64(len(body)), message.BytesBody([]byte(body)))
}

func sayOK(*message.Request) (*message.Response, error) { return text("ok"), nil }

const (
	get       = "GET / HTTP/1.1\r\nhost: a\r\n\r\n"
	okReply   = "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"
	lastReply = "HTTP/1.1 200 OK\r\ncontent-length: 2\r\nconnection: close\r\n\r\nok"
)

// echo streams the request's body back.
func echo(req *message.Request) (*message.Response, error) {
	return reply(200, req.ContentLength, req.Body), nil
}

// awaitCancel is a service that is still waiting when its request is cancelled.
func awaitCancel(req *message.Request) (*message.Response, error) {
	<-req.Context().Done()
	return nil, req.Err()
}

type step struct {
	chunk string
	err   error
}

// fedBody yields the steps that the test feeds it.
type fedBody struct {
	steps   chan step
	trailer *message.Header
	closed  chan struct{}
}

func feed(steps ...step) *fedBody {
	b := &fedBody{steps: make(chan step, 16), closed: make(chan struct{})}
	for _, s := range steps {
		b.steps <- s
	}
	return b
}

func (b *fedBody) Next() ([]byte, error) {
	s := <-b.steps
	return []byte(s.chunk), s.err
}

func (b *fedBody) Ready() bool              { return len(b.steps) > 0 }
func (b *fedBody) Trailer() *message.Header { return b.trailer }
func (b *fedBody) Close()                   { close(b.closed) }

func header(pairs ...string) *message.Header {
	var h message.Header
	for i := 0; i < len(pairs); i += 2 {
		h.Add(pairs[i], pairs[i+1])
	}
	return &h
}

func describe(h *message.Header) string {
	if h == nil {
		return ""
	}
	var fields []string
	for _, f := range h.Fields() {
		fields = append(fields, f.Name+"="+f.Value)
	}
	return strings.Join(fields, " ")
}

func readAll(body message.Body) (string, error) {
	data, err := message.ReadAll(body, 1<<30)
	return string(data), err
}

// owner records what a client tells its pool.
type owner struct {
	streamEnded chan struct{}
	closed      chan error
	gone        chan struct{}
}

func newOwner() *owner {
	return &owner{streamEnded: make(chan struct{}, 16), closed: make(chan error, 1), gone: make(chan struct{})}
}

func (o *owner) StreamEnded() {
	o.CapacityChanged()
	select {
	case o.streamEnded <- struct{}{}:
	default:
	}
}

func (o *owner) CapacityChanged() {
	select {
	case <-o.gone:
		panic("the owner was called after Closed")
	default:
	}
}

func (o *owner) Closed(err error) {
	o.closed <- err
	close(o.gone)
}

// dialled is a client under test, as its upstream sees it.
type dialled struct {
	*peer
	*owner
	client codec.ClientConn
}

func dial(t *testing.T, over link, edits ...option) *dialled {
	ours, theirs := over(t)
	d := &dialled{peer: newPeer(t, theirs), owner: newOwner()}
	d.client = NewClient(ours, options(edits...), d.owner)
	t.Cleanup(func() {
		socket.Reset(theirs)
		d.client.Close()
		receive(t, d.gone)
	})
	return d
}

func request(t *testing.T, method string, length int64, body message.Body) *message.Request {
	ctx, cancel := context.WithCancel(t.Context())
	t.Cleanup(cancel)
	req := message.NewRequest(ctx, method, "a", "/")
	req.ContentLength, req.Body = length, body
	return req
}

func getRequest(t *testing.T) *message.Request { return request(t, "GET", message.UnknownLength, nil) }

type result struct {
	resp *message.Response
	err  error
}

func (d *dialled) reserve() {
	d.t.Helper()
	if !d.client.Reserve() {
		d.t.Fatal("the connection refuses a request")
	}
}

// start begins a RoundTrip, and leaves the test free to play the upstream.
func (d *dialled) start(req *message.Request) <-chan result {
	d.t.Helper()
	d.reserve()
	results := make(chan result, 1)
	go func() {
		resp, err := d.client.RoundTrip(req)
		results <- result{resp, err}
	}()
	return results
}

func (d *dialled) succeed(results <-chan result) *message.Response {
	d.t.Helper()
	r := receive(d.t, results)
	check(d.t, r.err)
	return r.resp
}

// exchange carries one plain request.
func (d *dialled) exchange() {
	d.t.Helper()
	results := d.start(getRequest(d.t))
	d.expect(get)
	d.send(okReply)
	d.succeed(results).Close()
}
