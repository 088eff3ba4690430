//go:build unix

package socket

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/sendling/sendling/internal/buffer"
)

// Wrap prepares a TCP or Unix socket for this package's functions. It goes beneath any
// TLS. Other kinds of connection are returned as they are.
func Wrap(conn net.Conn) net.Conn {
	socket, ok := conn.(stream)
	if !ok {
		return conn
	}
	if _, wrapped := conn.(*rawConn); wrapped {
		return conn
	}
	raw, err := socket.SyscallConn()
	if err != nil {
		return conn
	}
	c := &rawConn{stream: socket, raw: raw}
	c.in.step, c.out.step, c.exchangeStep = c.tryRead, c.tryWrite, c.tryExchange
	return c
}

type stream interface {
	net.Conn
	syscall.Conn
	CloseWrite() error
}

// rawConn makes its own system calls, and leaves the waiting to the runtime's poller.
type rawConn struct {
	stream
	raw          syscall.RawConn
	in, out      transfer
	exchangeStep func(fd uintptr) bool
	// A read with a lendSize finds its own buffer, and leaves it in lent. The lock of in guards both.
	lendSize int
	lent     *buffer.Buffer
	// Writes are gathered while more are expected. The lock of out guards both.
	expected int
	gathered *buffer.Buffer
	// probing makes a Read that would wait time out instead.
	probing atomic.Bool
	scratch [1]byte

	// The kernel reports a broken connection once. Later reads get an end of file that would pass
	// for an orderly one, so the error is kept for them. TLS does not keep it if it is a timeout.
	brokenMu sync.Mutex
	broken   syscall.Errno
}

// transfer holds one direction's arguments and results, which a closure would allocate.
type transfer struct {
	sync.Mutex
	step func(fd uintptr) (done bool)
	buf  []byte
	n    int
	err  error
}

func (t *transfer) begin(buf []byte) { t.buf, t.n, t.err = buf, 0, nil }

func (t *transfer) end(waitErr error) (int, error) {
	t.buf = nil
	if waitErr != nil {
		return t.n, waitErr
	}
	return t.n, t.err
}

func (c *rawConn) Read(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	c.in.Lock()
	defer c.in.Unlock()
	c.in.begin(p)
	return c.in.end(c.raw.Read(c.in.step))
}

// Lend implements [Lender].
func (c *rawConn) Lend(size int) (*buffer.Buffer, error) {
	c.in.Lock()
	defer c.in.Unlock()
	return c.lend(size, c.in.step)
}

func (c *rawConn) lend(size int, step func(fd uintptr) bool) (*buffer.Buffer, error) {
	c.in.begin(nil)
	c.lendSize = size
	_, err := c.in.end(c.raw.Read(step))
	lent := c.lent
	c.lent, c.lendSize = nil, 0
	return lent, err
}

func (c *rawConn) tryRead(fd uintptr) bool {
	if c.lendSize == 0 {
		return c.tryReadInto(fd, c.in.buf)
	}
	buf := buffer.Get(c.lendSize)
	done := c.tryReadInto(fd, buf.B[:cap(buf.B)])
	if c.in.n > 0 {
		buf.B, c.lent = buf.B[:c.in.n], buf
	} else {
		buf.Release()
	}
	return done
}

func (c *rawConn) tryReadInto(fd uintptr, p []byte) bool {
	n, errno := receive(fd, p)
	for errno == syscall.EINTR {
		n, errno = receive(fd, p)
	}
	switch {
	case errno == syscall.EAGAIN:
		if !c.probing.Load() {
			return false
		}
		c.in.err = os.ErrDeadlineExceeded // the one error that TLS recovers from
	case errno != 0:
		c.in.err = c.failure("read", errno)
		c.noteBrokenInput(errno)
	case n == 0:
		c.in.err = c.endOfInput()
	default:
		c.in.n = n
	}
	return true
}

func (c *rawConn) endOfInput() error {
	c.brokenMu.Lock()
	defer c.brokenMu.Unlock()
	if c.broken != 0 {
		return c.failure("read", c.broken)
	}
	return io.EOF
}

func (c *rawConn) Write(p []byte) (int, error) {
	c.out.Lock()
	defer c.out.Unlock()
	if c.gathered == nil && len(p) >= c.expected {
		c.expected = 0
		return c.write(p)
	}
	if err := c.gather(p); err != nil {
		return 0, err
	}
	return len(p), nil
}

func (c *rawConn) write(p []byte) (int, error) {
	c.out.begin(p)
	return c.out.end(c.raw.Write(c.out.step))
}

func (c *rawConn) tryWrite(fd uintptr) bool {
	c.brokenMu.Lock()
	defer c.brokenMu.Unlock()
	for c.out.n < len(c.out.buf) {
		switch n, errno := send(fd, c.out.buf[c.out.n:]); errno {
		case 0:
			c.out.n += n
		case syscall.EINTR:
		case syscall.EAGAIN:
			return false
		default:
			c.out.err = c.failure("write", errno)
			c.noteBroken(errno)
			return true
		}
	}
	return true
}

// noteBroken passes over EPIPE, which follows an end of file that was real.
func (c *rawConn) noteBroken(errno syscall.Errno) {
	if errno != syscall.EPIPE {
		c.broken = errno
	}
}

func (c *rawConn) noteBrokenInput(errno syscall.Errno) {
	c.brokenMu.Lock()
	defer c.brokenMu.Unlock()
	c.noteBroken(errno)
}

// Exchange implements [Exchanger]. The request may not be empty.
func (c *rawConn) Exchange(request []byte, replySize int) (written int, reply *buffer.Buffer, err error) {
	c.in.Lock()
	defer c.in.Unlock()
	c.out.Lock()
	defer c.out.Unlock()
	c.out.begin(request)
	reply, err = c.lend(replySize, c.exchangeStep)
	written, writeErr := c.out.end(nil)
	if writeErr != nil {
		err = writeErr
	}
	return written, reply, err
}

func (c *rawConn) tryExchange(fd uintptr) bool {
	if c.out.n > 0 {
		return c.tryRead(fd)
	}
	if c.tryReadInto(fd, c.scratch[:]) {
		if c.in.n > 0 {
			c.in.n, c.in.err = 0, ErrUnexpectedData
		}
		return true
	}
	// The poller is edge-triggered, so waiting is safe only because that read found nothing.
	return !c.tryWrite(fd) || c.out.err != nil
}

func (c *rawConn) checkIdle(top net.Conn) error {
	c.probing.Store(true)
	defer c.probing.Store(false)
	return AwaitActivity(top, c.scratch[:])
}

func (c *rawConn) pendingError() error {
	c.brokenMu.Lock()
	defer c.brokenMu.Unlock()
	var code int
	var err error
	if closed := c.raw.Control(func(fd uintptr) {
		code, err = syscall.GetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_ERROR)
	}); closed != nil {
		return closed
	}
	if code != 0 {
		c.noteBroken(syscall.Errno(code))
		return c.failure("read", syscall.Errno(code))
	}
	return err
}

// SetLinger is that of a TCP connection.
func (c *rawConn) SetLinger(seconds int) error {
	if tcp, ok := c.stream.(lingerer); ok {
		return tcp.SetLinger(seconds)
	}
	return errors.ErrUnsupported
}

// failure gives errno the form that package net would.
func (c *rawConn) failure(op string, errno syscall.Errno) error {
	local := c.LocalAddr()
	return &net.OpError{Op: op, Net: local.Network(), Source: local, Addr: c.RemoteAddr(), Err: os.NewSyscallError(op, errno)}
}
