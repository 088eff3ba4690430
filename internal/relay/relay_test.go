package relay

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// rig is a relay between a client and a server, on connections in memory.
type rig struct {
	client, server net.Conn
	life           message.Lifetime
	received, sent atomic.Int64
	over           chan struct{}
}

type relayFunc func(life *message.Lifetime, client, upstream net.Conn, meters Meters)

func direct(life *message.Lifetime, client, upstream net.Conn, meters Meters) {
	Conns(life, client, upstream, meters)
	_ = upstream.Close()
}

// tunnelled joins the two ends of a tunnel, with no codec between them.
func tunnelled(life *message.Lifetime, client, upstream net.Conn, meters Meters) {
	answered := make(chan struct{})
	answer := func(req *message.Request) (*message.Response, error) {
		return Answer(req, upstream, Meters{}, func(error) { close(answered) }), nil
	}
	tunnel, err := Open(life, message.HandlerFunc(answer), newConnect())
	if err != nil {
		panic(err)
	}
	tunnel.Relay(client, meters)
	tunnel.Close()
	<-answered
}

func newConnect() *message.Request {
	return &message.Request{Method: "CONNECT", Authority: "db.test:5432", Info: new(message.Info)}
}

func pipe() (net.Conn, net.Conn) {
	return socket.Pipe(4<<10, socket.InternalAddr("a"), socket.InternalAddr("b"))
}

// forEachRelay fails the test if the relay is still running when test returns.
func forEachRelay(t *testing.T, test func(*testing.T, *rig)) {
	for name, relay := range map[string]relayFunc{"direct": direct, "tunnelled": tunnelled} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				r := &rig{over: make(chan struct{})}
				var front, back net.Conn
				r.client, front = pipe()
				back, r.server = pipe()
				go func() {
					defer close(r.over)
					relay(&r.life, front, back, Meters{
						Received: func(n int) { r.received.Add(int64(n)) },
						Sent:     func(n int) { r.sent.Add(int64(n)) },
					})
					_ = front.Close()
				}()
				synctest.Wait()
				test(t, r)
				select {
				case <-r.over:
				case <-time.After(time.Minute):
					t.Error("the relay did not end")
				}
				r.life.Cancel(message.ErrExchangeOver)
				socket.Reset(r.client)
				socket.Reset(r.server)
			})
		})
	}
}

// fromEachEnd runs test with the client as near, and again with the server.
func fromEachEnd(t *testing.T, test func(t *testing.T, r *rig, near, far net.Conn)) {
	t.Run("client", func(t *testing.T) {
		forEachRelay(t, func(t *testing.T, r *rig) { test(t, r, r.client, r.server) })
	})
	t.Run("server", func(t *testing.T) {
		forEachRelay(t, func(t *testing.T, r *rig) { test(t, r, r.server, r.client) })
	})
}

func randomBytes(n int) []byte {
	data := make([]byte, n)
	_, _ = rand.Read(data)
	return data
}

func sendAll(t *testing.T, from, to net.Conn, data []byte) {
	t.Helper()
	go func() {
		_, _ = from.Write(data)
		_ = socket.CloseWrite(from)
	}()
	if got, err := io.ReadAll(to); err != nil || !bytes.Equal(got, data) {
		t.Errorf("read %d bytes and %v, want the %d that were sent", len(got), err, len(data))
	}
}

func wantReset(t *testing.T, conn net.Conn) {
	t.Helper()
	if _, err := io.Copy(io.Discard, conn); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("read ended with %v, want a reset", err)
	}
}

func flood(conn net.Conn) {
	for chunk := make([]byte, 1<<10); ; time.Sleep(time.Millisecond) {
		if _, err := conn.Write(chunk); err != nil {
			return
		}
	}
}

func TestHalfCloseLeavesTheOtherDirectionOpen(t *testing.T) {
	fromEachEnd(t, func(t *testing.T, r *rig, near, far net.Conn) {
		const size = 300_000
		sendAll(t, near, far, randomBytes(size))
		time.Sleep(time.Hour)
		sendAll(t, far, near, randomBytes(size))
		<-r.over
		if r.life.Err() != nil || r.received.Load() != size || r.sent.Load() != size {
			t.Errorf("ended with %v after %d and %d bytes", r.life.Err(), r.received.Load(), r.sent.Load())
		}
	})
}

func TestAbortIsPassedOn(t *testing.T) {
	fromEachEnd(t, func(t *testing.T, _ *rig, near, far net.Conn) {
		socket.Reset(near)
		wantReset(t, far)
	})
}

func TestAbortFreesABlockedWriter(t *testing.T) {
	fromEachEnd(t, func(t *testing.T, r *rig, near, far net.Conn) {
		var writer sync.WaitGroup
		writer.Go(func() { flood(far) })
		time.Sleep(time.Second)
		socket.Reset(near)
		writer.Wait()
		if <-r.over; r.life.Err() == nil {
			t.Error("the abort passed for an orderly end")
		}
	})
}

// An error message often comes just before a close, while its reader is still sending.
func TestLastWordsReachAPeerThatIsStillSending(t *testing.T) {
	fromEachEnd(t, func(t *testing.T, _ *rig, near, far net.Conn) {
		var writer sync.WaitGroup
		defer writer.Wait()
		_, _ = near.Write([]byte("too large"))
		_ = near.Close()
		writer.Go(func() { flood(far) })
		time.Sleep(lingerTime / 2)
		if got, err := io.ReadAll(far); string(got) != "too large" || err != nil {
			t.Errorf("read %q and %v", got, err)
		}
	})
}

func TestCancellingResetsBothEnds(t *testing.T) {
	forEachRelay(t, func(t *testing.T, r *rig) {
		r.life.Cancel(errors.New("no longer allowed"))
		wantReset(t, r.client)
		wantReset(t, r.server)
	})
}

func TestTrafficPutsOffTheIdleTimeout(t *testing.T) {
	fromEachEnd(t, func(t *testing.T, r *rig, near, _ net.Conn) {
		start := time.Now()
		r.life.SetIdleTimeout(time.Minute, start)
		time.Sleep(45 * time.Second)
		_, _ = near.Write([]byte("x"))
		if _, err := io.ReadAll(r.client); err != nil {
			t.Errorf("the client read %v, want an orderly end", err)
		}
		if took := time.Since(start); took != 105*time.Second || !errors.Is(r.life.Err(), message.IdleTimeout) {
			t.Errorf("ended after %v with %v", took, r.life.Err())
		}
	})
}

func TestRefusalEndsAWaitForTheBody(t *testing.T) {
	var consumer sync.WaitGroup
	refuse := func(req *message.Request) (*message.Response, error) {
		body := req.Body
		consumer.Go(func() {
			defer body.Close()
			if chunk, err := body.Next(); len(chunk) > 0 || err == nil || bodyedit.IsEnd(err) {
				t.Errorf("the body gave %q and %v, want a failure", chunk, err)
			}
		})
		return message.NewResponse(407), nil
	}
	var life message.Lifetime
	_, err := Open(&life, message.HandlerFunc(refuse), newConnect())
	consumer.Wait()
	if refusal, ok := errors.AsType[*Refusal](err); !ok || refusal.Status != 407 || life.Err() != nil {
		t.Errorf("Open = %v, and life ended with %v", err, life.Err())
	}
}
