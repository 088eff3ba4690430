package http2

import (
	"errors"
	"io"
	"net"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/net/http2"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
)

type option func(*codec.Options)

func options(changes ...option) *codec.Options {
	opts := codec.DefaultOptions()
	for _, change := range changes {
		change(&opts)
	}
	return &opts
}

func allowConnect(o *codec.Options) { o.HTTP2.AllowConnect = true }

func maxStreams(n uint32) option {
	return func(o *codec.Options) { o.HTTP2.MaxConcurrentStreams = n }
}

// outcome is what a service saw in Finish.
type outcome struct {
	status         int
	err, cause     error
	received, sent int64
	ended          bool
	details        string
}

type service struct {
	message.HandlerFunc
	// finished keeps the first outcomes.
	finished chan outcome
}

func newService(handle message.HandlerFunc) *service {
	return &service{handle, make(chan outcome, 256)}
}

func (*service) Reject(req *message.Request, why *codec.BadRequest) *message.Response {
	return message.LocalReply(req, why.Status, why.Body, why.Details)
}

func (s *service) Finish(req *message.Request, resp *message.Response, err error) {
	info := req.Info
	o := outcome{0, err, req.Err(), info.BytesReceived.Load(), info.BytesSent.Load(), info.RequestEnded.Load(), info.Details}
	if resp != nil {
		o.status = resp.Status
	}
	select {
	case s.finished <- o:
	default:
	}
}

func respond(status int, body message.Body) (*message.Response, error) {
	resp := message.NewResponse(status)
	resp.Body = body
	return resp, nil
}

func text(s string) message.Body { return message.BytesBody([]byte(s)) }

func hello(*message.Request) (*message.Response, error) { return respond(200, text("hello")) }

func echo(req *message.Request) (*message.Response, error) { return respond(200, req.Body) }

func hang(req *message.Request) (*message.Response, error) {
	<-req.Context().Done()
	return nil, req.Err()
}

func readAll(body message.Body) (string, error) {
	data, err := message.ReadAll(body, 1<<30)
	return string(data), err
}

func swallow(req *message.Request) (*message.Response, error) {
	if _, err := io.Copy(io.Discard, message.BodyReader(req.Body)); err != nil {
		return nil, err
	}
	return respond(200, nil)
}

// feed is a body that a test writes as it goes.
type feed struct {
	chunks  chan string
	end     error
	trailer *message.Header
	closed  atomic.Bool
}

func newFeed(chunks ...string) *feed {
	f := &feed{chunks: make(chan string, len(chunks)+8), end: io.EOF}
	for _, chunk := range chunks {
		f.chunks <- chunk
	}
	return f
}

func (f *feed) endWith(err error) *feed {
	f.end = err
	close(f.chunks)
	return f
}

func (f *feed) Next() ([]byte, error) {
	if chunk, open := <-f.chunks; open {
		return []byte(chunk), nil
	}
	return nil, f.end
}

func (f *feed) Ready() bool              { return len(f.chunks) > 0 }
func (f *feed) Trailer() *message.Header { return f.trailer }
func (f *feed) Close()                   { f.closed.Store(true) }

func request(method string, extra ...string) []string {
	return append([]string{":method", method, ":scheme", "https", ":authority", "example.test", ":path", "/"}, extra...)
}

func connect() []string { return []string{":method", "CONNECT", ":authority", "example.test:443"} }

// rawClient is a peer facing our server.
type rawClient struct {
	*peer
	*service
	server   codec.ServerConn
	served   chan error
	settings map[http2.SettingID]uint32
}

// dialSilently has neither read nor written anything.
func dialSilently(t *testing.T, handle message.HandlerFunc, changes ...option) *rawClient {
	near, far := net.Pipe()
	c := &rawClient{peer: newPeer(t, near), service: newService(handle), served: make(chan error, 1)}
	c.server = NewServer(far, []byte(Preface[:4]), options(changes...), c.service)
	done := make(chan struct{})
	go func() {
		defer close(done)
		c.served <- c.server.Serve()
		far.Close()
	}()
	t.Cleanup(func() {
		near.Close()
		<-done
	})
	return c
}

func (c *rawClient) greet() {
	c.raw(Preface[4:])
	_ = c.WriteSettings()
}

func dial(t *testing.T, handle message.HandlerFunc, changes ...option) *rawClient {
	c := dialSilently(t, handle, changes...)
	c.listen()
	c.greet()
	c.settings = c.take(http2.FrameSettings, 0)[0].settings
	_ = c.WriteSettingsAck()
	return c
}

func (c *rawClient) get(id uint32)  { c.headers(id, true, request("GET")...) }
func (c *rawClient) post(id uint32) { c.headers(id, false, request("POST")...) }

func (c *rawClient) outcome() outcome {
	c.t.Helper()
	return received(c.t, c.finished)
}

type owner struct {
	ended, changed atomic.Int64
	closed         chan error
}

func newOwner() *owner { return &owner{closed: make(chan error, 1)} }

func (o *owner) StreamEnded()     { o.ended.Add(1) }
func (o *owner) CapacityChanged() { o.changed.Add(1) }
func (o *owner) Closed(err error) { o.closed <- err }

// rawServer is a peer facing our client.
type rawServer struct {
	*peer
	client codec.ClientConn
	owner  *owner
}

// acceptSilently has not sent its SETTINGS.
func acceptSilently(t *testing.T, changes ...option) *rawServer {
	near, far := net.Pipe()
	s := &rawServer{peer: newPeer(t, near), owner: newOwner()}
	s.client = NewClient(far, options(changes...), s.owner)
	t.Cleanup(s.client.Close)
	preface := make([]byte, len(Preface))
	if _, err := io.ReadFull(near, preface); err != nil || string(preface) != Preface {
		t.Fatalf("preface = %q, %v", preface, err)
	}
	s.listen()
	return s
}

func accept(t *testing.T, changes ...option) *rawServer {
	s := acceptSilently(t, changes...)
	_ = s.WriteSettings()
	s.catchUp()
	return s
}

type result struct {
	resp *message.Response
	err  error
}

func newRequest(t *testing.T, method string, body message.Body) *message.Request {
	req := message.NewRequest(t.Context(), method, "example.test", "/")
	req.Body = body
	return req
}

// send starts a request, and returns once it can get no further.
func (s *rawServer) send(req *message.Request) <-chan result {
	s.t.Helper()
	if !s.client.Reserve() {
		s.t.Fatal("Reserve failed")
	}
	done := make(chan result, 1)
	go func() {
		resp, err := s.client.RoundTrip(req)
		done <- result{resp, err}
	}()
	synctest.Wait()
	return done
}

func (s *rawServer) get() <-chan result { return s.send(newRequest(s.t, "GET", nil)) }

func response(t *testing.T, from <-chan result) *message.Response {
	t.Helper()
	r := received(t, from)
	if r.err != nil {
		t.Fatalf("RoundTrip: %v", r.err)
	}
	return r.resp
}

func wantFailure(t *testing.T, err error, reason message.ResetReason, replayable bool) {
	t.Helper()
	failure, ok := errors.AsType[*message.UpstreamError](err)
	if !ok {
		t.Fatalf("error = %v, want an UpstreamError", err)
	}
	equal(t, "reason", failure.Reason, reason)
	equal(t, "replayable", failure.Replayable, replayable)
}

func wantErr(t *testing.T, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("error = %v, want %v", got, want)
	}
}

// pass lets time go by, and then whatever that set off.
func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}
