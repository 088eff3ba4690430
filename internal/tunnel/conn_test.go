package tunnel

import (
	"bytes"
	"crypto/rand"
	"io"
	"net"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/nettest"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/socket"
)

func TestConnContract(t *testing.T) {
	for _, end := range []string{"client", "server"} {
		t.Run(end, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, Options{}, Options{})
			nettest.TestConn(t, func() (net.Conn, net.Conn, func(), error) {
				a, b := r.pair()
				if end == "server" {
					a, b = b, a
				}
				return a, b, func() { _, _ = a.Close(), b.Close() }, nil
			})
		})
	}
}

// bothWays runs test with the client's end first, and then with the server's.
func bothWays(t *testing.T, name string, test func(t *testing.T, r *rig, near, far *Conn)) {
	bubble(t, name+"/client", func(t *testing.T) {
		r := newRig(t, Options{}, Options{})
		client, server := r.pair()
		test(t, r, client, server)
	})
	bubble(t, name+"/server", func(t *testing.T) {
		r := newRig(t, Options{}, Options{})
		client, server := r.pair()
		test(t, r, server, client)
	})
}

// flood writes until that fails.
func flood(to net.Conn) <-chan error {
	failed := make(chan error, 1)
	go func() {
		for block := make([]byte, 32<<10); ; {
			if _, err := to.Write(block); err != nil {
				failed <- err
				return
			}
		}
	}()
	return failed
}

func TestEndings(t *testing.T) {
	bothWays(t, "half-close", func(t *testing.T, _ *rig, near, far *Conn) {
		send(t, near, "question")
		wantErr(t, socket.CloseWrite(near), nil)
		wantRest(t, far, "question", nil)
		_, err := near.Write([]byte("more"))
		wantErr(t, err, syscall.EPIPE)
		time.Sleep(2 * time.Hour)
		send(t, far, "answer")
		wantErr(t, far.Close(), nil)
		wantRest(t, near, "answer", nil)
	})
	bothWays(t, "close keeps its last bytes for a late reader", func(t *testing.T, _ *rig, near, far *Conn) {
		send(t, near, "last")
		wantErr(t, near.Close(), nil)
		time.Sleep(2 * codec.FinalReplyGrace)
		wantRest(t, far, "last", nil)
		_, err := far.Write([]byte("unwanted"))
		wantErr(t, err, syscall.EPIPE)
	})
	bothWays(t, "close frees a sender at once", func(t *testing.T, _ *rig, near, far *Conn) {
		failed, start := flood(far), time.Now()
		synctest.Wait()
		wantErr(t, near.Close(), nil)
		wantErr(t, <-failed, syscall.EPIPE)
		equal(t, "wait", time.Since(start), 0)
	})
	bothWays(t, "reset", func(t *testing.T, _ *rig, near, far *Conn) {
		failed := flood(far)
		send(t, near, "partial")
		socket.Reset(near)
		wantErr(t, <-failed, syscall.ECONNRESET)
		wantErr(t, socket.PendingError(far), syscall.ECONNRESET)
		wantRest(t, far, "partial", syscall.ECONNRESET)
	})
	bothWays(t, "a lost connection is no end of file", func(t *testing.T, r *rig, near, _ *Conn) {
		r.pool.Close()
		wantRest(t, near, "", syscall.ECONNRESET)
	})
	bothWays(t, "a write goes on after its deadline is lifted", func(t *testing.T, _ *rig, near, far *Conn) {
		data := make([]byte, 1<<20)
		_, _ = rand.Read(data)
		_ = near.SetWriteDeadline(time.Now().Add(time.Second))
		n, err := near.Write(data)
		wantErr(t, err, os.ErrDeadlineExceeded)
		_ = near.SetWriteDeadline(time.Time{})
		go func() {
			_, _ = near.Write(data[n:])
			_ = near.Close()
		}()
		got, _ := io.ReadAll(far)
		equal(t, "intact", bytes.Equal(got, data), true)
	})
	for code, end := range map[http2.ErrCode]error{
		http2.ErrCodeNo: nil, http2.ErrCodeCancel: nil, http2.ErrCodeConnect: syscall.ECONNRESET, http2.ErrCodeInternal: syscall.ECONNRESET,
	} {
		bubble(t, code.String(), func(t *testing.T) {
			r := newRig(t, Options{}, Options{})
			r.firstPeer(onRequest(func(framer *http2.Framer, id uint32) {
				answer200(framer, id)
				_ = framer.WriteData(id, false, []byte("last"))
				_ = framer.WriteRSTStream(id, code)
			}))
			wantRest(t, r.open(), "last", end)
		})
	}
}

func TestProbing(t *testing.T) {
	for name, tt := range map[string]struct {
		act  func(*Conn)
		want error
	}{
		"silent": {func(*Conn) {}, nil},
		"data":   {func(c *Conn) { _, _ = c.Write([]byte("x")) }, socket.ErrUnexpectedData},
		"closed": {func(c *Conn) { _ = c.Close() }, io.EOF},
		"reset":  {(*Conn).Reset, syscall.ECONNRESET},
	} {
		bothWays(t, name, func(t *testing.T, _ *rig, near, far *Conn) {
			equal(t, "CanProbe", socket.CanProbe(near), true)
			tt.act(far)
			synctest.Wait()
			wantErr(t, socket.CheckIdle(near), tt.want)
			if tt.want == nil {
				_ = near.SetReadDeadline(time.Now().Add(time.Second))
				wantErr(t, socket.AwaitActivity(near, make([]byte, 1)), nil)
				_ = near.SetReadDeadline(time.Time{})
				wantCarried(t, far, near)
			}
		})
	}
}

func TestIdleTunnelsHaveNoGoroutines(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, Options{}, Options{})
		before := runtime.NumGoroutine()
		for range 100 {
			client, server := r.pair()
			wantCarried(t, client, server)
		}
		time.Sleep(time.Minute)
		synctest.Wait()
		// Each end of the connection has a reader and a writer. The count is the whole process's, so a few others may come and go.
		if added := runtime.NumGoroutine() - before; added >= 10 {
			t.Errorf("100 idle tunnels have %d goroutines", added)
		}
	})
}

func TestAbortedDownloadsFreeTheirStreams(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, Options{MaxStreams: 1}, Options{MaxStreams: 1})
		for range 100 {
			client, server := r.pair()
			failed := flood(server)
			_, err := io.CopyN(io.Discard, client, 1000)
			wantErr(t, err, nil)
			_ = client.Close()
			wantErr(t, <-failed, syscall.EPIPE)
			_ = server.Close()
			synctest.Wait()
		}
		client, server := r.pair()
		wantCarried(t, server, client)
		equal(t, "dials", r.dials.Load(), 1)
	})
}

func TestTinyWrites(t *testing.T) {
	bothWays(t, "in order", func(t *testing.T, r *rig, near, far *Conn) {
		otherClient, otherServer := r.pair()
		data := make([]byte, 300_000)
		_, _ = rand.Read(data)
		go func() {
			for i := 0; i < len(data); i += 3 {
				_, _ = near.Write(data[i : i+3])
			}
			_ = near.CloseWrite()
		}()
		got, err := io.ReadAll(far)
		wantErr(t, err, nil)
		equal(t, "intact", bytes.Equal(got, data), true)
		wantCarried(t, otherClient, otherServer)
		equal(t, "dials", r.dials.Load(), 1)
	})
	bubble(t, "from a peer that frames and credits each byte", func(t *testing.T) {
		const size = 20_000
		r := newRig(t, Options{}, Options{})
		r.firstPeer(script(func(framer *http2.Framer, frame http2.Frame) {
			switch id := frame.Header().StreamID; frame := frame.(type) {
			case *http2.HeadersFrame:
				answer200(framer, id)
			case *http2.DataFrame:
				for _, b := range frame.Data() {
					_ = framer.WriteWindowUpdate(0, 1)
					_ = framer.WriteWindowUpdate(id, 1)
					_ = framer.WriteData(id, false, nil)
					_ = framer.WriteData(id, false, nil)
					_ = framer.WriteData(id, false, []byte{b})
				}
			}
		}))
		conn, text := r.open(), string(bytes.Repeat([]byte("0123456789"), size/10))
		send(t, conn, text)
		wantRest(t, io.LimitReader(conn, size), text, nil)
	})
}

func TestPausedReadersStallNobodyElse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const transfers, size, block = 8, 8 << 20, 32 << 10
		r := newRig(t, Options{}, Options{})
		smallClient, smallServer := r.pair()
		var readers, writers []*Conn
		for i := range transfers {
			reader, writer := r.pair()
			if i%2 == 0 {
				reader, writer = writer, reader
			}
			readers, writers = append(readers, reader), append(writers, writer)
		}
		var taken atomic.Int64
		var writing sync.WaitGroup
		for _, writer := range writers {
			writing.Go(func() {
				data := make([]byte, block)
				for range size / block {
					n, _ := writer.Write(data)
					taken.Add(int64(n))
				}
				_ = writer.Close()
			})
		}
		time.Sleep(time.Hour)
		equal(t, "bytes taken while paused", taken.Load(), transfers*256<<10)
		wantCarried(t, smallClient, smallServer)
		wantCarried(t, smallServer, smallClient)
		equal(t, "dials", r.dials.Load(), 1)
		for _, reader := range readers {
			n, err := io.Copy(io.Discard, reader)
			wantErr(t, err, nil)
			equal(t, "bytes after resuming", n, size)
		}
		writing.Wait()
	})
}
