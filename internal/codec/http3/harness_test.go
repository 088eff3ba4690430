package http3

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quic-go/qpack"
	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/quicvarint"
	"github.com/quic-go/quic-go/testutils/simnet"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/message"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s = %v, want %v", what, got, want)
	}
}

// simulate runs a test on a clock and a network of its own.
func simulate(t *testing.T, name string, test func(t *testing.T)) {
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
}

// connect returns the two ends of a connection over a simulated network.
func connect(t *testing.T, clientOpts, serverOpts codec.QUICOptions) (dialled, accepted *Conn) {
	network := &simnet.Simnet{Router: new(simnet.PerfectRouter)}
	endpoint := func(port int) *simnet.SimConn {
		return network.NewEndpoint(&net.UDPAddr{IP: net.IPv4(127, 0, 0, 1), Port: port}, simnet.NodeBiDiLinkSettings{Latency: time.Millisecond})
	}
	near, far := endpoint(1), &quic.Transport{Conn: endpoint(2)}
	ca := must(devca.New("root"))
	leaf := must(ca.Issue(devca.Subject{DNSNames: []string{"a.test"}}))
	listener := must(far.Listen(&tls.Config{Certificates: []tls.Certificate{leaf.TLS}, NextProtos: []string{"h3"}}, Config(&serverOpts)))
	dialled = must(Dial(t.Context(), near, listener.Addr(), &tls.Config{ServerName: "a.test", RootCAs: ca.Pool(), NextProtos: []string{"h3"}}, &clientOpts))
	accepted = Wrap(must(listener.Accept(t.Context())))
	t.Cleanup(func() {
		_, _, _, _, _ = dialled.Close(), accepted.Close(), far.Close(), far.Conn.Close(), network.Close()
		time.Sleep(time.Minute) // Lets every timer run out.
	})
	return dialled, accepted
}

// service records how each exchange ended.
type service struct {
	message.HandlerFunc
	finished chan error
}

func (*service) Reject(req *message.Request, why *codec.BadRequest) *message.Response {
	return message.LocalReply(req, why.Status, why.Body, why.Details)
}

func (s *service) Finish(_ *message.Request, _ *message.Response, err error) { s.finished <- err }

// echo answers with the request's body, once it has all of it.
func echo(req *message.Request) (*message.Response, error) {
	body, err := message.ReadAll(req.Body, 1<<20)
	if err != nil {
		return nil, err
	}
	resp := message.NewResponse(200)
	resp.Header, resp.Body = req.Header.Clone(), message.BytesBody(body)
	return resp, nil
}

type serverRig struct {
	codec.ServerConn
	*service
	// peer is the client's end.
	peer *Conn
}

func startServer(t *testing.T, opts codec.Options, handler message.HandlerFunc) *serverRig {
	dialled, accepted := connect(t, codec.DefaultOptions().HTTP3.QUIC, opts.HTTP3.QUIC)
	r := &serverRig{service: &service{handler, make(chan error, 100)}, peer: dialled}
	r.ServerConn = NewServer(accepted, nil, &opts, r.service)
	go func() { _ = r.Serve() }()
	return r
}

// send opens a request stream, writes the frames, and ends it.
func (r *serverRig) send(frames ...[]byte) *quic.Stream {
	stream := r.begin(frames...)
	_ = stream.Close()
	return stream
}

func (r *serverRig) begin(frames ...[]byte) *quic.Stream {
	stream := must(r.peer.quic.OpenStreamSync(context.Background()))
	_, _ = stream.Write(slices.Concat(frames...))
	return stream
}

// headers takes name, value, name, value.
func headers(pairs ...string) []byte {
	fields := newFieldEncoder()
	for pair := range slices.Chunk(pairs, 2) {
		fields.plain(pair[0], pair[1])
	}
	return appendFrame(nil, frameHeaders, fields.block)
}

func request(method string, pairs ...string) []byte {
	return headers(append([]string{":method", method, ":scheme", "https", ":authority", "a.test", ":path", "/"}, pairs...)...)
}

func data(text string) []byte { return appendFrame(nil, frameData, []byte(text)) }

func goAway(id uint64) []byte { return appendFrame(nil, frameGoAway, quicvarint.Append(nil, id)) }

// readFrame returns an error at the stream's end.
func readFrame(stream io.Reader) (kind uint64, payload []byte, err error) {
	reader := quicvarint.NewReader(stream)
	if kind, err = quicvarint.Read(reader); err != nil {
		return 0, nil, err
	}
	payload = make([]byte, must(quicvarint.Read(reader)))
	_, err = io.ReadFull(stream, payload)
	return kind, payload, err
}

// outcome is a response's status, or how its stream or connection was ended instead.
func outcome(stream *quic.Stream) string {
	_, block, err := readFrame(stream)
	if err != nil {
		return ending(err)
	}
	return must(qpack.NewDecoder().Decode(block)()).Value
}

func ending(err error) string {
	if code, ok := peerReset(err); ok {
		return wasReset(code)
	}
	if closed, ok := errors.AsType[*quic.ApplicationError](err); ok {
		return wasClosed(errorCode(closed.ErrorCode))
	}
	return err.Error()
}

func wasReset(code errorCode) string  { return fmt.Sprintf("reset with %#x", uint64(code)) }
func wasClosed(code errorCode) string { return fmt.Sprintf("closed with %#x", uint64(code)) }

// awaitClose waits for the end of a connection.
func awaitClose(conn *Conn) string {
	<-conn.quic.Context().Done()
	return ending(context.Cause(conn.quic.Context()))
}

// owner records what a client tells it.
type owner struct {
	ended, changed atomic.Int64
	closed         chan error
}

func (o *owner) StreamEnded()     { o.ended.Add(1) }
func (o *owner) CapacityChanged() { o.changed.Add(1) }
func (o *owner) Closed(err error) { o.closed <- err }

type clientRig struct {
	codec.ClientConn
	*owner
	t *testing.T
}

func startClient(t *testing.T, conn *Conn, opts codec.Options) *clientRig {
	r := &clientRig{owner: &owner{closed: make(chan error, 1)}, t: t}
	r.ClientConn = NewClient(conn, &opts, r.owner)
	return r
}

func (r *clientRig) newRequest(method string) *message.Request {
	return message.NewRequest(r.t.Context(), method, "a.test", "/")
}

func (r *clientRig) do(req *message.Request) (*message.Response, error) {
	if !r.Reserve() {
		r.t.Fatal("the connection has no room")
	}
	return r.RoundTrip(req)
}

// fetch returns the body of the response to req.
func (r *clientRig) fetch(req *message.Request) (string, error) {
	resp, err := r.do(req)
	if err != nil {
		return "", err
	}
	defer resp.Close()
	body, err := message.ReadAll(resp.Body, 1<<20)
	return string(body), err
}
