package http1

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"

	"github.com/sendling/sendling/internal/buffer"
	"github.com/sendling/sendling/internal/socket"
)

// maxReadAhead bounds what is read from a client only to see whether it is still there.
const maxReadAhead = 64 << 10

var (
	errBeingRead     = errors.New("the connection is being read")
	errReadAheadFull = errors.New("too much has been read ahead")
)

// source is a client's input, which a watcher may read ahead of the parser. A parser that
// finds the watcher in a read waits for its result, so neither has to interrupt the other.
type source struct {
	conn  net.Conn
	input io.Reader
	// lender is nil if conn needs a buffer to wait.
	lender socket.Lender

	mu      sync.Mutex
	free    sync.Cond
	reading bool
	ahead   []byte
	// err is what the watcher met after ahead.
	err error
}

func (s *source) Read(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.reading && len(s.ahead) == 0 {
		s.free.Wait()
	}
	if len(s.ahead) > 0 {
		n := copy(p, s.ahead)
		if s.ahead = s.ahead[n:]; len(s.ahead) == 0 {
			s.ahead = nil
		}
		return n, nil
	}
	if s.err != nil {
		return 0, s.err
	}
	return s.readUnlocked(p)
}

func (s *source) readUnlocked(p []byte) (int, error) {
	s.reading = true
	s.mu.Unlock()
	n, err := s.input.Read(p)
	s.endRead()
	return n, err
}

// endRead takes the lock again.
func (s *source) endRead() {
	s.mu.Lock()
	s.reading = false
	s.free.Broadcast()
}

// lend is a Read into a buffer of its own, which is nil if nothing was read.
func (s *source) lend(size int) (buf *buffer.Buffer, err error) {
	s.mu.Lock()
	if s.lender != nil && !s.reading && len(s.ahead) == 0 && s.err == nil {
		s.reading = true
		s.mu.Unlock()
		buf, err = s.lender.Lend(size)
		s.endRead()
		s.mu.Unlock()
		return buf, err
	}
	s.mu.Unlock()
	buf = buffer.Get(size)
	n, err := s.Read(buf.B[:size])
	if n == 0 {
		buf.Release()
		return nil, err
	}
	buf.B = buf.B[:n]
	return buf, nil // the next read repeats any error
}

// readAhead waits for the client to do something, and reports whether that was to send.
func (s *source) readAhead() (sent bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.err != nil:
		return false, s.err
	case s.reading:
		return false, errBeingRead
	case len(s.ahead) >= maxReadAhead:
		return false, errReadAheadFull
	}
	// Most waits end with nothing, or with the next request.
	const firstRead = 1 << 10
	scratch := make([]byte, max(firstRead, len(s.ahead)))
	n, err := s.readUnlocked(scratch)
	s.ahead = append(s.ahead, scratch[:n]...)
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		s.err = err
	}
	return n > 0, err
}
