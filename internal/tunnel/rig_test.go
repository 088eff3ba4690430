package tunnel

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"go.uber.org/goleak"
	"golang.org/x/net/http2"

	"github.com/sendling/sendling/internal/socket"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func bubble(t *testing.T, name string, test func(t *testing.T)) {
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
}

// rig is a pool whose dials reach a peer in memory.
type rig struct {
	t    testing.TB
	pool *Pool
	// peer serves the nth connection, counted from 1.
	peer  func(n int32, sock net.Conn)
	pipe  func() (client, server net.Conn)
	peers sync.WaitGroup
	// dials counts connections, and live those that the peer still serves.
	dials, live atomic.Int32
	// accepted yields the far end of each tunnel, if the peer is our own server.
	accepted chan *Conn
}

func newRig(t testing.TB, client, server Options) *rig {
	r := &rig{t: t, pool: NewPool(client), accepted: make(chan *Conn, 1000)}
	r.pipe = func() (net.Conn, net.Conn) { return socket.Pipe(64<<10, &net.TCPAddr{Port: 1}, &net.TCPAddr{Port: 2}) }
	r.peer = func(_ int32, sock net.Conn) { _ = NewServer(sock, server, r.accept).Serve() }
	t.Cleanup(func() {
		r.pool.Close()
		r.peers.Wait()
	})
	return r
}

func (r *rig) accept(in *Incoming) int {
	if conn, err := in.Accept(nil); err == nil {
		r.accepted <- conn
	}
	return 0
}

// firstPeer has peer serve the first connection only.
func (r *rig) firstPeer(peer func(net.Conn)) {
	rest := r.peer
	r.peer = func(n int32, sock net.Conn) {
		if n == 1 {
			peer(sock)
		} else {
			rest(n, sock)
		}
	}
}

func (r *rig) dial(context.Context) (net.Conn, error) {
	client, server := r.pipe()
	n := r.dials.Add(1)
	r.live.Add(1)
	r.peers.Go(func() {
		defer r.live.Add(-1)
		defer server.Close()
		r.peer(n, server)
	})
	return client, nil
}

func (r *rig) request() Request {
	return Request{Key: Key{NextHop: "peer"}, Dial: r.dial, Authority: "target.test:80"}
}

func (r *rig) open() *Conn {
	r.t.Helper()
	conn, err := r.pool.Open(r.t.Context(), r.request())
	wantErr(r.t, err, nil)
	return conn
}

func (r *rig) pair() (client, server *Conn) {
	r.t.Helper()
	return r.open(), <-r.accepted
}

// script is a peer that does no more than start HTTP/2 and call react for each frame.
func script(react func(*http2.Framer, http2.Frame), settings ...http2.Setting) func(net.Conn) {
	return func(sock net.Conn) {
		_, _ = io.ReadFull(sock, make([]byte, len(http2.ClientPreface)))
		framer := http2.NewFramer(sock, sock)
		_ = framer.WriteSettings(settings...)
		for {
			frame, err := framer.ReadFrame()
			if err != nil {
				return
			}
			react(framer, frame)
		}
	}
}

func onRequest(react func(framer *http2.Framer, id uint32)) func(net.Conn) {
	return script(func(framer *http2.Framer, frame http2.Frame) {
		if frame.Header().Type == http2.FrameHeaders {
			react(framer, frame.Header().StreamID)
		}
	})
}

func answer200(framer *http2.Framer, id uint32) {
	const status200 = 0x88
	_ = framer.WriteHeaders(http2.HeadersFrameParam{StreamID: id, BlockFragment: []byte{status200}, EndHeaders: true})
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

func wantErr(t testing.TB, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Fatalf("got the error %v, want %v", got, want)
	}
}

func send(t testing.TB, to net.Conn, text string) {
	t.Helper()
	_, err := io.WriteString(to, text)
	wantErr(t, err, nil)
}

// wantRest reads from to its end, which is nil if it is orderly.
func wantRest(t testing.TB, from io.Reader, text string, end error) {
	t.Helper()
	got, err := io.ReadAll(from)
	wantErr(t, err, end)
	equal(t, "read", string(got), text)
}

func wantCarried(t testing.TB, from, to net.Conn) {
	t.Helper()
	send(t, from, "hello")
	wantRest(t, io.LimitReader(to, 5), "hello", nil)
}
