package relay

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
)

func sockets(t *testing.T) (ours, theirs net.Conn) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	theirs, dialErr := net.Dial("tcp", listener.Addr().String())
	ours, err = listener.Accept()
	if err := errors.Join(err, dialErr); err != nil {
		t.Fatal(err)
	}
	return socket.Wrap(ours), theirs
}

func openPipes() (n int) {
	descriptors, _ := filepath.Glob("/proc/self/fd/*")
	for _, descriptor := range descriptors {
		if target, _ := os.Readlink(descriptor); strings.HasPrefix(target, "pipe:") {
			n++
		}
	}
	return n
}

// splicingRig returns a relay between sockets, in the middle of splicing what the client sends.
func splicingRig(t *testing.T) (r *rig, pipesBefore int) {
	r, pipesBefore = &rig{over: make(chan struct{})}, openPipes()
	var front, back net.Conn
	front, r.client = sockets(t)
	back, r.server = sockets(t)
	go func() {
		defer close(r.over)
		direct(&r.life, front, back, Meters{Received: func(n int) { r.received.Add(int64(n)) }})
		_ = front.Close()
	}()
	t.Cleanup(func() {
		_, _ = r.client.Close(), r.server.Close()
		<-r.over
		if left := openPipes() - pipesBefore; left != 0 {
			t.Errorf("%d ends of pipes were left open", left)
		}
	})
	sent, got := randomBytes(4<<20), make([]byte, 4<<20)
	for range 100 {
		go func() { _, _ = r.client.Write(sent) }()
		if _, err := io.ReadFull(r.server, got); err != nil || !bytes.Equal(got, sent) {
			t.Fatalf("the bytes differ, or %v", err)
		}
		if openPipes() > pipesBefore {
			return r, pipesBefore
		}
	}
	t.Fatal("a bulk transfer was never spliced")
	return nil, 0
}

func TestASplicedTransferIsWholeCountedAndHalfCloses(t *testing.T) {
	r, _ := splicingRig(t)
	sendAll(t, r.client, r.server, randomBytes(8<<20))
	sendAll(t, r.server, r.client, randomBytes(8<<20))
	<-r.over
	if n := r.received.Load(); n < 12<<20 || n%(4<<20) != 0 || r.life.Err() != nil {
		t.Errorf("%d bytes were counted, and the relay ended with %v", n, r.life.Err())
	}
}

func TestAnIdleRelayGivesUpItsPipe(t *testing.T) {
	r, pipesBefore := splicingRig(t)
	for start := time.Now(); openPipes() > pipesBefore; time.Sleep(10 * time.Millisecond) {
		if time.Since(start) > time.Minute {
			t.Fatal("the pipe is still open")
		}
	}
	sendAll(t, r.client, r.server, randomBytes(1<<10))
}

func TestAResetIsPassedOnWhileSplicing(t *testing.T) {
	r, _ := splicingRig(t)
	socket.Reset(r.client)
	wantReset(t, r.server)
}

func TestTheIdleTimeoutEndsASplice(t *testing.T) {
	r, _ := splicingRig(t)
	r.life.Cancel(message.IdleTimeout)
	<-r.over
}

func TestUrgentDataDoesNotCutASpliceShort(t *testing.T) {
	r, _ := splicingRig(t)
	raw, _ := r.client.(*net.TCPConn).SyscallConn()
	_ = raw.Write(func(fd uintptr) bool { return syscall.Sendto(int(fd), []byte("!"), syscall.MSG_OOB, nil) == nil })
	sendAll(t, r.client, r.server, randomBytes(1<<10))
}
