package tunnel

import (
	"context"
	"errors"
	"io"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/sendling/sendling/internal/message"
)

func TestSharing(t *testing.T) {
	for name, tt := range map[string]struct {
		server         Options
		tunnels, dials int32
	}{
		"up to 100":        {Options{}, 100, 1},
		"beyond 100":       {Options{}, 201, 3},
		"the peer's limit": {Options{MaxStreams: 2}, 20, 10},
	} {
		bubble(t, name, func(t *testing.T) {
			r := newRig(t, Options{}, tt.server)
			var dialling atomic.Int32
			req := r.request()
			req.Dial = func(ctx context.Context) (net.Conn, error) {
				if dialling.Add(1) > 1 {
					t.Error("two dials at once")
				}
				defer dialling.Add(-1)
				time.Sleep(time.Second)
				return r.dial(ctx)
			}
			var opening sync.WaitGroup
			for range tt.tunnels {
				opening.Go(func() {
					if _, err := r.pool.Open(t.Context(), req); err != nil {
						t.Error(err)
					}
				})
			}
			opening.Wait()
			equal(t, "dials", r.dials.Load(), tt.dials)
		})
	}
	bubble(t, "not between keys", func(t *testing.T) {
		r := newRig(t, Options{}, Options{})
		for _, key := range []Key{
			{}, {Identity: "a"}, {Generation: 1}, {NextHop: "b"}, {Peers: JoinPeers("a", "b")}, {Peers: JoinPeers("b", "a", "b")},
		} {
			_, err := r.pool.Open(t.Context(), Request{Key: key, Dial: r.dial, Authority: "target.test:80"})
			wantErr(t, err, nil)
		}
		equal(t, "dials", r.dials.Load(), 5)
	})
	bubble(t, "not with a tunnel that holds all of the peer's window", func(t *testing.T) {
		r := newRig(t, Options{}, Options{})
		r.firstPeer(onRequest(answer200))
		flood(r.open())
		synctest.Wait()
		client, server := r.pair()
		wantCarried(t, client, server)
	})
	bubble(t, "not with an upload whose reader has paused", func(t *testing.T) {
		r := newRig(t, Options{}, Options{})
		flood(r.open())
		synctest.Wait()
		r.open()
		equal(t, "dials", r.dials.Load(), 2)
	})
	bubble(t, "with bulk transfers only once there are several connections", func(t *testing.T) {
		r := newRig(t, Options{}, Options{})
		for i := range int32(maxSpread + 2) {
			client, server := r.pair()
			equal(t, "dials", r.dials.Load(), min(i+1, maxSpread))
			go func() { _, _ = server.Write(make([]byte, 16<<20)) }()
			_, err := io.CopyN(io.Discard, client, 16<<20)
			wantErr(t, err, nil)
		}
	})
}

func TestRetries(t *testing.T) {
	refuse := onRequest(func(framer *http2.Framer, id uint32) { _ = framer.WriteRSTStream(id, http2.ErrCodeRefusedStream) })
	goAway := onRequest(func(framer *http2.Framer, _ uint32) { _ = framer.WriteGoAway(0, http2.ErrCodeNo, nil) })
	unwelcoming := func(sock net.Conn) {
		framer := http2.NewFramer(sock, sock)
		_, _ = framer.WriteSettings(), framer.WriteGoAway(0, http2.ErrCodeNo, nil)
		_, _ = io.Copy(io.Discard, sock)
	}
	for name, peer := range map[string]func(net.Conn){"REFUSED_STREAM": refuse, "GOAWAY": goAway, "GOAWAY at once": unwelcoming} {
		bubble(t, name, func(t *testing.T) {
			r := newRig(t, Options{}, Options{})
			r.firstPeer(peer)
			client, server := r.pair()
			wantCarried(t, client, server)
			equal(t, "dials", r.dials.Load(), 2)
		})
		bubble(t, name+" every time", func(t *testing.T) {
			r := newRig(t, Options{}, Options{})
			r.peer = func(_ int32, sock net.Conn) { peer(sock) }
			_, err := r.pool.Open(t.Context(), r.request())
			equal(t, "failed", err != nil, true)
			equal(t, "dials", r.dials.Load(), maxFreshFailures)
		})
	}
	for name, die := range map[string]func(net.Conn){
		"a pooled connection that closes": func(sock net.Conn) { _ = sock.Close() },
		"a pooled connection gone silent": func(net.Conn) {},
	} {
		bubble(t, name, func(t *testing.T) {
			r := newRig(t, Options{}, Options{})
			r.firstPeer(func(sock net.Conn) {
				onRequest(func(framer *http2.Framer, id uint32) {
					if id == 1 {
						answer200(framer, id)
					} else {
						die(sock)
					}
				})(sock)
			})
			first := r.open()
			client, server := r.pair()
			wantCarried(t, client, server)
			wantRest(t, first, "", syscall.ECONNRESET)
		})
	}
	bubble(t, "not after another reset", func(t *testing.T) {
		r := newRig(t, Options{}, Options{})
		r.firstPeer(onRequest(func(framer *http2.Framer, id uint32) { _ = framer.WriteRSTStream(id, http2.ErrCodeConnect) }))
		_, err := r.pool.Open(t.Context(), r.request())
		failure, ok := errors.AsType[*message.UpstreamError](err)
		equal(t, "remote reset", ok && failure.Reason == message.RemoteReset, true)
	})
}

func TestAnswers(t *testing.T) {
	bubble(t, "headers and refusals", func(t *testing.T) {
		r := newRig(t, Options{}, Options{})
		r.firstPeer(func(sock net.Conn) {
			_ = NewServer(sock, Options{}, func(in *Incoming) int {
				if !in.Header.Has("baggage") {
					return 401
				}
				var header message.Header
				header.Add("baggage", in.Authority+" "+in.Header.Get("baggage"))
				_, _ = in.Accept(&header)
				return 0
			}).Serve()
		})
		req := r.request()
		_, err := r.pool.Open(t.Context(), req)
		refusal, ok := errors.AsType[*RefusedError](err)
		equal(t, "refused with 401", ok && refusal.Status == 401, true)
		req.Header.Add("baggage", "a=b")
		conn, err := r.pool.Open(t.Context(), req)
		wantErr(t, err, nil)
		equal(t, "baggage", conn.Header.Get("baggage"), "target.test:80 a=b")
		equal(t, "dials", r.dials.Load(), 1)
	})
	bubble(t, "a credential is never indexed", func(t *testing.T) {
		r := newRig(t, Options{}, Options{})
		var fields []hpack.HeaderField
		r.firstPeer(script(func(framer *http2.Framer, frame http2.Frame) {
			if headers, ok := frame.(*http2.HeadersFrame); ok {
				fields, _ = hpack.NewDecoder(4096, nil).DecodeFull(headers.HeaderBlockFragment())
				answer200(framer, headers.StreamID)
			}
		}))
		req := r.request()
		req.Header.AddField(message.Field{Name: "authorization", Value: "Bearer x", Secrecy: message.Credential})
		_, err := r.pool.Open(t.Context(), req)
		wantErr(t, err, nil)
		equal(t, "fields", len(fields), 3)
		equal(t, "last", fields[2], hpack.HeaderField{Name: "authorization", Value: "Bearer x", Sensitive: true})
	})
	bubble(t, "bad requests are not sent", func(t *testing.T) {
		r := newRig(t, Options{}, Options{})
		broken := r.request()
		broken.Header.Add("authorization", "hidden\r\nx: y")
		for _, req := range []Request{broken, {Authority: "no-port"}, {Authority: ":80"}, {Authority: "a b:80"}, {Authority: "a:http"}} {
			_, err := r.pool.Open(t.Context(), req)
			equal(t, "failed discreetly", err != nil && !strings.Contains(err.Error(), "hidden"), true)
		}
		equal(t, "dials", r.dials.Load(), 0)
	})
	bubble(t, "giving up reaches the handler", func(t *testing.T) {
		r, late := newRig(t, Options{}, Options{}), make(chan error, 1)
		r.firstPeer(func(sock net.Conn) {
			_ = NewServer(sock, Options{}, func(in *Incoming) int {
				<-in.Context().Done()
				_, err := in.Accept(nil)
				late <- err
				return 0
			}).Serve()
		})
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := r.pool.Open(ctx, r.request())
		wantErr(t, err, context.DeadlineExceeded)
		wantErr(t, <-late, message.ErrClientReset)
	})
}

func TestLifeOfConnections(t *testing.T) {
	liveAfter := func(r *rig, wait time.Duration) int32 {
		time.Sleep(wait)
		synctest.Wait()
		return r.live.Load()
	}
	bubble(t, "idle for 5 minutes", func(t *testing.T) {
		r := newRig(t, Options{}, Options{})
		client, server := r.pair()
		equal(t, "with a tunnel", liveAfter(r, time.Hour), 1)
		_, _ = client.Close(), server.Close()
		equal(t, "before", liveAfter(r, 5*time.Minute-time.Second), 1)
		equal(t, "after", liveAfter(r, 2*time.Second), 0)
		equal(t, "remembered", len(r.pool.groups)+len(r.pool.links), 0)
	})
	bubble(t, "an unanswered PING", func(t *testing.T) {
		r, start := newRig(t, Options{}, Options{}), time.Now()
		r.firstPeer(onRequest(answer200))
		wantRest(t, r.open(), "", syscall.ECONNRESET)
		equal(t, "wait", time.Since(start), 30*time.Second)
	})
	bubble(t, "retired", func(t *testing.T) {
		r := newRig(t, Options{}, Options{})
		client, server := r.pair()
		r.pool.Retire(func(key Key) bool { return key.NextHop == "another" })
		r.open().Reset()
		equal(t, "dials", r.dials.Load(), 1)
		r.pool.Retire(func(key Key) bool { return key.NextHop == "peer" })
		r.open()
		equal(t, "connections", liveAfter(r, time.Hour), 2)
		wantCarried(t, client, server)
		_, _ = client.Close(), server.Close()
		equal(t, "connections after the old tunnel", liveAfter(r, 2*time.Second), 1)
	})
	bubble(t, "retired while it is dialled", func(t *testing.T) {
		r := newRig(t, Options{}, Options{})
		req := r.request()
		req.Dial = func(ctx context.Context) (net.Conn, error) {
			r.pool.Retire(func(Key) bool { return r.dials.Load() < maxFreshFailures })
			return r.dial(ctx)
		}
		_, err := r.pool.Open(t.Context(), req)
		wantErr(t, err, nil)
		equal(t, "dials", r.dials.Load(), maxFreshFailures+1)
		equal(t, "connections", liveAfter(r, 2*time.Second), 1)
	})
	bubble(t, "a dial outlasts its first caller, but not its timeout", func(t *testing.T) {
		r, start := newRig(t, Options{}, Options{}), time.Now()
		r.firstPeer(func(sock net.Conn) { _, _ = io.Copy(io.Discard, sock) })
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Second, cancel)
		_, err := r.pool.Open(ctx, r.request())
		wantErr(t, err, context.Canceled)
		_, err = r.pool.Open(t.Context(), r.request())
		wantErr(t, err, context.DeadlineExceeded)
		equal(t, "wait", time.Since(start), 10*time.Second)
		r.open()
	})
	bubble(t, "shutdown", func(t *testing.T) {
		r := newRig(t, Options{}, Options{})
		client, server := r.pair()
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		done := make(chan error)
		go func() { done <- r.pool.Shutdown(ctx) }()
		time.Sleep(time.Second)
		_, err := r.pool.Open(t.Context(), r.request())
		wantErr(t, err, ErrClosed)
		wantCarried(t, client, server)
		wantErr(t, <-done, context.DeadlineExceeded)
		wantRest(t, server, "", syscall.ECONNRESET)
	})
}
