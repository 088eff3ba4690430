//go:build unix

package socket

import (
	"bytes"
	"crypto/rand"
	"crypto/tls"
	"io"
	"net"
	"os"
	"syscall"
	"testing"

	"github.com/sendling/sendling/internal/devca"
)

// countedWrites counts the calls of its socket's RawConn.Write.
type countedWrites struct {
	syscall.RawConn
	calls int
}

func (c *countedWrites) Write(step func(uintptr) bool) error {
	c.calls++
	return c.RawConn.Write(step)
}

func connectTLS(t *testing.T) (ours, theirs *tls.Conn) {
	ca, err := devca.New("test")
	check(t, err)
	leaf, err := ca.Issue(devca.Subject{CommonName: "test"})
	check(t, err)
	pair, err := tls.X509KeyPair(leaf.CertPEM, leaf.KeyPEM)
	check(t, err)
	server, client := connectTCP(t)
	ours = tls.Server(server, &tls.Config{Certificates: []tls.Certificate{pair}})
	theirs = tls.Client(client, &tls.Config{InsecureSkipVerify: true})
	shaken := make(chan error)
	go func() { shaken <- theirs.Handshake() }()
	check(t, ours.Handshake())
	check(t, <-shaken)
	return ours, theirs
}

func TestManyRecordsLeaveInOneCall(t *testing.T) {
	ours, theirs := connectTLS(t)
	socket := ours.NetConn().(*rawConn)
	writes := &countedWrites{RawConn: socket.raw}
	socket.raw = writes
	// The second size leaves a last record that is shorter than the others' overhead.
	for _, c := range []struct{ size, maxCalls int }{{100 << 10, 1}, {200 << 10, 2}, {4*fullRecord + 1, 2}, {1, 1}} {
		sent, got := make([]byte, c.size), make(chan []byte)
		_, _ = rand.Read(sent)
		go func() {
			all, _ := io.ReadAll(io.LimitReader(theirs, int64(c.size)))
			got <- all
		}()
		writes.calls = 0
		n, err := Batched(ours).Write(sent)
		check(t, err)
		if n != c.size || !bytes.Equal(<-got, sent) || writes.calls > c.maxCalls {
			t.Errorf("%d of %d bytes were written, in %d calls", n, c.size, writes.calls)
		}
	}
}

func TestABatchedReadWaitsOnlyForItsFirstRecord(t *testing.T) {
	ours, theirs := connectTLS(t)
	sent := make([]byte, 1<<20)
	_, _ = rand.Read(sent)
	go func() { _, _ = theirs.Write(sent) }()
	var got []byte
	// The peer stays open, so a read that waited to fill the room would never return.
	for room := make([]byte, 2<<20); len(got) < len(sent); {
		n, err := Batched(ours).Read(room)
		check(t, err)
		got = append(got, room[:n]...)
	}
	if !bytes.Equal(got, sent) {
		t.Error("the bytes differ")
	}
	check(t, theirs.Close())
	_, err := Batched(ours).Read(sent)
	expect(t, err, io.EOF)
}

func TestAFailedBatchIsReported(t *testing.T) {
	ours, _ := connectTLS(t)
	check(t, ours.SetWriteDeadline(LongAgo()))
	_, err := Batched(ours).Write(make([]byte, 64<<10))
	expect(t, err, os.ErrDeadlineExceeded)
}

func TestLendingAndReadingTakeTurns(t *testing.T) {
	for name, connect := range map[string]func(*testing.T) (net.Conn, net.Conn){
		"socket": connectTCP,
		"pipe":   func(*testing.T) (net.Conn, net.Conn) { return Pipe(1<<10, InternalAddr("a"), InternalAddr("b")) },
	} {
		ours, theirs := connect(t)
		_, err := theirs.Write([]byte("abcdef"))
		check(t, err)
		check(t, CloseWrite(theirs))
		_, err = io.ReadFull(ours, make([]byte, 2))
		check(t, err)
		lent, err := LenderOf(ours).Lend(100)
		if check(t, err); string(lent.B) != "cdef" {
			t.Errorf("%s lent %q", name, lent.B)
		}
		_, err = LenderOf(ours).Lend(100)
		expect(t, err, io.EOF)
	}
	if secure, _ := connectTLS(t); LenderOf(secure) != nil {
		t.Error("records would be lent in place of their text")
	}
}
