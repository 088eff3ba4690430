//go:build unix

package socket

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func expect(t *testing.T, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("error = %v, want %v", got, want)
	}
}

func connect(t *testing.T, network, address string) (ours, theirs net.Conn) {
	listener, err := net.Listen(network, address)
	check(t, err)
	defer listener.Close()
	theirs, err = net.Dial(network, listener.Addr().String())
	check(t, err)
	ours, err = listener.Accept()
	check(t, err)
	t.Cleanup(func() {
		ours.Close()
		theirs.Close()
	})
	return Wrap(ours), theirs
}

func connectTCP(t *testing.T) (ours, theirs net.Conn) { return connect(t, "tcp", "127.0.0.1:0") }

// eventually returns the first error of probe.
func eventually(probe func() error) (err error) {
	for start := time.Now(); err == nil && time.Since(start) < time.Minute; time.Sleep(time.Millisecond) {
		err = probe()
	}
	return err
}

func TestCarriesBulkAndHalfCloses(t *testing.T) {
	t.Chdir(t.TempDir()) // a Unix socket's path must be short
	for network, address := range map[string]string{"tcp": "127.0.0.1:0", "unix": "s"} {
		ours, theirs := connect(t, network, address)
		sent := bytes.Repeat([]byte("0123456789"), 1<<20)
		go func() {
			_, _ = io.Copy(theirs, theirs)
			theirs.Close()
		}()
		go func() {
			_, _ = ours.Write(sent)
			_ = CloseWrite(ours)
		}()
		got, err := io.ReadAll(ours)
		if err != nil || !bytes.Equal(got, sent) || !CanProbe(ours) {
			t.Errorf("%s: read %d of %d bytes (%v); CanProbe = %t", network, len(got), len(sent), err, CanProbe(ours))
		}
	}
}

func TestDeadlinesAndClose(t *testing.T) {
	ours, _ := connectTCP(t)
	check(t, ours.SetDeadline(LongAgo()))
	_, err := ours.Read(make([]byte, 1))
	expect(t, err, os.ErrDeadlineExceeded)
	_, err = ours.Write([]byte("x"))
	expect(t, err, os.ErrDeadlineExceeded)
	check(t, PendingError(ours))
	ours.Close()
	_, err = ours.Read(make([]byte, 1))
	expect(t, err, net.ErrClosed)
	expect(t, PendingError(ours), net.ErrClosed)
}

func TestCheckIdle(t *testing.T) {
	for want, disturb := range map[error]func(net.Conn){
		io.EOF:             func(c net.Conn) { c.Close() },
		ErrUnexpectedData:  func(c net.Conn) { _, _ = c.Write([]byte("x")) },
		syscall.ECONNRESET: Reset,
	} {
		ours, theirs := connectTCP(t)
		check(t, CheckIdle(ours))
		disturb(theirs)
		expect(t, eventually(func() error { return CheckIdle(ours) }), want)
	}
}

func TestPendingErrorSeesResetBehindData(t *testing.T) {
	ours, theirs := connectTCP(t)
	_, err := theirs.Write([]byte("unread"))
	check(t, err)
	Reset(theirs)
	expect(t, eventually(func() error { return PendingError(ours) }), syscall.ECONNRESET)
}

func TestResetSeenByAWriteIsNoEndOfFile(t *testing.T) {
	ours, theirs := connectTCP(t)
	Reset(theirs)
	expect(t, eventually(func() error {
		_, err := ours.Write([]byte("x"))
		return err
	}), syscall.ECONNRESET)
	_, err := ours.Read(make([]byte, 1))
	expect(t, err, syscall.ECONNRESET)
}

// A batched read may return an error along with data, and its caller then counts on the next to repeat it.
func TestResetSeenByAReadIsNoEndOfFileForTheNext(t *testing.T) {
	ours, theirs := connectTCP(t)
	Reset(theirs)
	_, err := ours.Read(make([]byte, 1))
	expect(t, err, syscall.ECONNRESET)
	_, err = ours.Read(make([]byte, 1))
	expect(t, err, syscall.ECONNRESET)
	_, err = LenderOf(ours).Lend(1)
	expect(t, err, syscall.ECONNRESET)
}

// stalledTLS is a layer whose own farewell times out.
type stalledTLS struct{ net.Conn }

func (s stalledTLS) NetConn() net.Conn { return s.Conn }
func (stalledTLS) CloseWrite() error   { return os.ErrDeadlineExceeded }

func TestCloseWriteFallsBackToTheSocket(t *testing.T) {
	ours, theirs := connectTCP(t)
	check(t, CloseWrite(stalledTLS{ours}))
	_, err := theirs.Read(make([]byte, 1))
	expect(t, err, io.EOF)
}

func TestExchange(t *testing.T) {
	ours, theirs := connectTCP(t)
	go func() {
		for buf := make([]byte, 1); ; {
			if _, err := theirs.Read(buf); err != nil {
				return
			}
			_, _ = theirs.Write(buf)
		}
	}()
	request := []byte{0}
	allocations := testing.AllocsPerRun(200, func() {
		request[0]++
		written, reply, err := ours.(Exchanger).Exchange(request, 8)
		if err != nil || written != 1 || !bytes.Equal(reply.B, request) {
			t.Fatalf("Exchange = %d, %v, %v", written, reply, err)
		}
		reply.Release()
	})
	if allocations != 0 {
		t.Errorf("Exchange allocates %v times", allocations)
	}
}

func TestExchangeStopsWhenTheSocketIsFull(t *testing.T) {
	ours, _ := connectTCP(t)
	request := make([]byte, 64<<20)
	written, reply, err := ours.(Exchanger).Exchange(request, 1)
	if written == 0 || written == len(request) || reply != nil || err != nil {
		t.Errorf("Exchange = %d, %v, %v", written, reply, err)
	}
}

func TestOtherConnections(t *testing.T) {
	ours, theirs := net.Pipe()
	if Wrap(ours) != ours || CanProbe(ours) {
		t.Error("a pipe is taken for a socket")
	}
	check(t, CheckIdle(ours))
	expect(t, CloseWrite(ours), errors.ErrUnsupported)
	Reset(theirs)
	expect(t, CheckIdle(ours), io.EOF)
}
