package socket

import (
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sendling/sendling/internal/buffer"
)

// The sizes of the pieces in which a pipe holds what has not been read.
const (
	minPipeChunk = 4 << 10
	maxPipeChunk = 64 << 10
)

// Pipe returns the two ends of a connection in memory, with the given addresses. They
// behave as TCP does, CloseWrite and [Reset] included. Each direction holds at most limit
// unread bytes, which must be positive, and no memory while it has none.
func Pipe(limit int, clientAddr, serverAddr net.Addr) (client, server net.Conn) {
	up, down := newLane(limit), newLane(limit)
	return &pipeConn{in: down, out: up, local: clientAddr, remote: serverAddr},
		&pipeConn{in: up, out: down, local: serverAddr, remote: clientAddr}
}

// lane is one direction of a pipe.
type lane struct {
	mu      sync.Mutex
	changed sync.Cond

	// chunks hold the unread bytes, from offset in the first.
	chunks                []*buffer.Buffer
	offset, unread, limit int
	// writing keeps a Write that waits for room from being mixed with another.
	writing        bool
	reader, writer laneEnd
}

type laneEnd struct {
	// closed is what this end's own calls fail with, and told what the other end's do.
	closed, told error
	deadline     time.Time
	timer        *time.Timer
}

func newLane(limit int) *lane {
	l := &lane{limit: limit}
	l.changed.L = &l.mu
	return l
}

func (e *laneEnd) interruption() error {
	if e.closed == nil && !e.deadline.IsZero() && time.Until(e.deadline) <= 0 {
		return os.ErrDeadlineExceeded
	}
	return e.closed
}

func (l *lane) read(p []byte, wait bool) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(p) == 0 {
		return 0, l.reader.interruption()
	}
	if err := l.awaitInput(wait); err != nil {
		return 0, err
	}
	return l.take(p), nil
}

func (l *lane) lend() (*buffer.Buffer, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := l.awaitInput(true); err != nil {
		return nil, err
	}
	first := l.chunks[0]
	first.B = slices.Delete(first.B, 0, l.offset)
	l.chunks, l.offset, l.unread = slices.Delete(l.chunks, 0, 1), 0, l.unread-len(first.B)
	l.changed.Broadcast()
	return first, nil
}

func (l *lane) awaitInput(wait bool) error {
	for {
		switch err := l.reader.interruption(); {
		case err != nil, l.unread > 0:
			return err
		case l.writer.told != nil:
			return l.writer.told
		case !wait:
			return os.ErrDeadlineExceeded
		}
		l.changed.Wait()
	}
}

func (l *lane) take(p []byte) (n int) {
	for n < len(p) && len(l.chunks) > 0 {
		first := l.chunks[0]
		copied := copy(p[n:], first.B[l.offset:])
		n += copied
		if l.offset += copied; l.offset == len(first.B) {
			first.Release()
			l.chunks, l.offset = slices.Delete(l.chunks, 0, 1), 0
		}
	}
	l.unread -= n
	l.changed.Broadcast()
	return n
}

func (l *lane) write(p []byte) (n int, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var ourTurn bool
	defer func() {
		if ourTurn {
			l.writing = false
			l.changed.Broadcast()
		}
	}()
	for {
		if err := l.writer.interruption(); err != nil {
			return n, err
		}
		if l.reader.told != nil {
			return n, l.reader.told
		}
		if ourTurn || !l.writing {
			ourTurn, l.writing = true, true
			fits := min(len(p)-n, l.limit-l.unread)
			l.put(p[n : n+fits])
			if n += fits; n == len(p) {
				return n, nil
			}
		}
		l.changed.Wait()
	}
}

func (l *lane) put(p []byte) {
	if len(p) == 0 {
		return
	}
	l.unread += len(p)
	for len(p) > 0 {
		if n := len(l.chunks); n == 0 || len(l.chunks[n-1].B) == cap(l.chunks[n-1].B) {
			l.chunks = append(l.chunks, buffer.Get(min(max(len(p), minPipeChunk), maxPipeChunk)))
		}
		last := l.chunks[len(l.chunks)-1]
		fits := min(len(p), cap(last.B)-len(last.B))
		last.B, p = append(last.B, p[:fits]...), p[fits:]
	}
	l.changed.Broadcast()
}

func (l *lane) setDeadline(e *laneEnd, deadline time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if e.timer != nil {
		e.timer.Stop()
	}
	if e.deadline = deadline; deadline.IsZero() || e.closed != nil {
		return
	}
	switch left := time.Until(deadline); {
	case left <= 0:
		l.changed.Broadcast()
	case e.timer == nil:
		e.timer = time.AfterFunc(left, l.wake)
	default:
		e.timer.Reset(left)
	}
}

func (l *lane) wake() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.changed.Broadcast()
}

// close ends e. What the other end was told first stands, as an end of file does before a reset.
func (l *lane) close(e *laneEnd, closed, told error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if e.closed = closed; e.told == nil {
		e.told = told
	}
	if e.timer != nil {
		e.timer.Stop()
	}
	if l.reader.closed != nil {
		for _, chunk := range l.chunks {
			chunk.Release()
		}
		l.chunks, l.offset, l.unread = nil, 0, 0
	}
	l.changed.Broadcast()
}

type pipeConn struct {
	in, out       *lane
	local, remote net.Addr
	closed        atomic.Bool
	// probing makes a Read that would wait time out instead.
	probing atomic.Bool
}

func (c *pipeConn) Read(p []byte) (int, error) {
	n, err := c.in.read(p, !c.probing.Load())
	return n, c.failure("read", err)
}

// Lend implements [Lender].
func (c *pipeConn) Lend(int) (*buffer.Buffer, error) {
	chunk, err := c.in.lend()
	return chunk, c.failure("read", err)
}

func (c *pipeConn) Write(p []byte) (int, error) {
	n, err := c.out.write(p)
	return n, c.failure("write", err)
}

// CloseWrite has the peer read an end of file after what was written.
func (c *pipeConn) CloseWrite() error {
	if c.closed.Load() {
		return c.failure("close", net.ErrClosed)
	}
	c.out.close(&c.out.writer, syscall.EPIPE, io.EOF)
	return nil
}

func (c *pipeConn) Close() error { return c.close(io.EOF, syscall.EPIPE) }

// Reset has the peer read ECONNRESET after what was written.
func (c *pipeConn) Reset() { _ = c.close(syscall.ECONNRESET, syscall.ECONNRESET) }

func (c *pipeConn) close(toReads, toWrites error) error {
	if c.closed.Swap(true) {
		return c.failure("close", net.ErrClosed)
	}
	c.in.close(&c.in.reader, net.ErrClosed, toWrites)
	c.out.close(&c.out.writer, net.ErrClosed, toReads)
	return nil
}

func (c *pipeConn) LocalAddr() net.Addr  { return c.local }
func (c *pipeConn) RemoteAddr() net.Addr { return c.remote }

func (c *pipeConn) SetDeadline(t time.Time) error {
	return errors.Join(c.SetReadDeadline(t), c.SetWriteDeadline(t))
}

func (c *pipeConn) SetReadDeadline(t time.Time) error {
	c.in.setDeadline(&c.in.reader, t)
	return nil
}

func (c *pipeConn) SetWriteDeadline(t time.Time) error {
	c.out.setDeadline(&c.out.writer, t)
	return nil
}

func (c *pipeConn) checkIdle(top net.Conn) error {
	c.probing.Store(true)
	defer c.probing.Store(false)
	return AwaitActivity(top, make([]byte, 1))
}

func (c *pipeConn) pendingError() error {
	if c.closed.Load() {
		return c.failure("read", net.ErrClosed)
	}
	c.out.mu.Lock()
	defer c.out.mu.Unlock()
	if errors.Is(c.out.reader.told, syscall.ECONNRESET) {
		return c.failure("read", syscall.ECONNRESET)
	}
	return nil
}

// failure gives err the form that package net would.
func (c *pipeConn) failure(op string, err error) error {
	if err == nil || errors.Is(err, io.EOF) {
		return err
	}
	return &net.OpError{Op: op, Net: "pipe", Source: c.local, Addr: c.remote, Err: err}
}
