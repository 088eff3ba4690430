package socket_test

import (
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/net/nettest"

	"github.com/sendling/sendling/internal/socket"
)

func newPipe(limit int) (client, server net.Conn) {
	return socket.Pipe(limit, socket.InternalAddr("client"), socket.InternalAddr("server"))
}

func TestPipeIsAConn(t *testing.T) {
	nettest.TestConn(t, func() (net.Conn, net.Conn, func(), error) {
		client, server := newPipe(100_000)
		return client, server, func() { _, _ = client.Close(), server.Close() }, nil
	})
}

func TestPipeHalfCloses(t *testing.T) {
	client, server := newPipe(16)
	for _, ends := range [][2]net.Conn{{client, server}, {server, client}} {
		_, _ = io.WriteString(ends[0], "last words")
		if err := socket.CloseWrite(ends[0]); err != nil {
			t.Fatal(err)
		}
		if got, err := io.ReadAll(ends[1]); string(got) != "last words" || err != nil {
			t.Errorf("read %q, %v", got, err)
		}
		if _, err := ends[0].Write([]byte{0}); !errors.Is(err, syscall.EPIPE) {
			t.Errorf("a write after CloseWrite: %v", err)
		}
	}
}

func TestPipeHoldsNoMoreThanItsLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, _ := newPipe(10)
		start := time.Now()
		_ = client.SetWriteDeadline(start.Add(time.Hour))
		if n, err := client.Write(make([]byte, 11)); n != 10 || !errors.Is(err, os.ErrDeadlineExceeded) || time.Since(start) != time.Hour {
			t.Errorf("wrote %d in %v: %v", n, time.Since(start), err)
		}
	})
}

func TestPipeKeepsWritesWhole(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, server := newPipe(3)
		first, second := bytes.Repeat([]byte("a"), 100), bytes.Repeat([]byte("b"), 100)
		for _, p := range [][]byte{first, second} {
			go func() { _, _ = client.Write(p) }()
			synctest.Wait()
		}
		got := make([]byte, 200)
		if _, err := io.ReadFull(server, got); err != nil || !bytes.Equal(got, append(first, second...)) {
			t.Errorf("read %s, %v", got, err)
		}
	})
}

func TestResetReachesAPipeBeneathTLS(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, server := newPipe(4)
		_, _ = io.WriteString(client, "sent")
		blocked := make(chan error)
		go func() {
			_, err := server.Write(make([]byte, 5))
			blocked <- err
		}()
		synctest.Wait()
		if err := socket.PendingError(server); err != nil {
			t.Errorf("pending before the reset: %v", err)
		}
		socket.Reset(tls.Client(client, nil))
		got, readErr := io.ReadAll(server)
		for _, err := range []error{<-blocked, readErr, socket.PendingError(server)} {
			if string(got) != "sent" || !errors.Is(err, syscall.ECONNRESET) {
				t.Errorf("read %q, and then %v", got, err)
			}
		}
	})
}

func TestCheckIdleSeesAllOfAPipe(t *testing.T) {
	client, server := newPipe(4)
	if err := socket.CheckIdle(client); err != nil {
		t.Errorf("while idle: %v", err)
	}
	_, _ = server.Write([]byte{0})
	_ = server.Close()
	for _, want := range []error{socket.ErrUnexpectedData, io.EOF} {
		if err := socket.CheckIdle(client); !errors.Is(err, want) {
			t.Errorf("got %v, want %v", err, want)
		}
	}
}
