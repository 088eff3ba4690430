package socket

import (
	"errors"
	"net"
	"syscall"

	"golang.org/x/sys/unix"
)

const spliceSize = 512 << 10

// Splice moves bytes from one plain socket to another within the kernel. It holds two descriptors.
type Splice struct {
	from, to *rawConn
	// pipe holds unsent bytes between its writing end, pipe[1], and its reading end.
	pipe   [2]int
	unsent int
	err    error

	fillStep, drainStep func(fd uintptr) bool
}

// NewSplice returns nil if either connection is no plain socket, or the system has no pipe to spare.
func NewSplice(from, to net.Conn) *Splice {
	s := new(Splice)
	s.from, _ = LenderOf(from).(*rawConn)
	s.to, _ = LenderOf(to).(*rawConn)
	if s.from == nil || s.to == nil || unix.Pipe2(s.pipe[:], unix.O_CLOEXEC|unix.O_NONBLOCK) != nil {
		return nil
	}
	// A user who is over the quota gets pipes too small to be of use.
	if _, err := unix.FcntlInt(uintptr(s.pipe[0]), unix.F_SETPIPE_SZ, spliceSize); err != nil {
		s.Close()
		return nil
	}
	s.fillStep, s.drainStep = s.tryFill, s.tryDrain
	return s
}

// Fill waits for input, and reports whether it took any. If not, a Read says why: the kernel
// splices nothing at urgent data, as at the end of input.
func (s *Splice) Fill() bool { return s.from.raw.Read(s.fillStep) == nil && s.unsent > 0 }

func (s *Splice) tryFill(fd uintptr) bool {
	n, errno := splice(int(fd), s.pipe[1], spliceSize)
	if s.unsent = n; isConnectionFailure(errno) {
		s.from.noteBrokenInput(errno)
	}
	return errno != syscall.EAGAIN
}

// isConnectionFailure tells the socket's errors from a system's refusal to splice.
func isConnectionFailure(errno syscall.Errno) bool {
	switch errno {
	case 0, syscall.EAGAIN, syscall.EINVAL, syscall.ENOSYS, syscall.EPERM, syscall.ENOMEM:
		return false
	}
	return true
}

// Drain is a Write of what Fill took.
func (s *Splice) Drain() (int, error) {
	taken := s.unsent
	if err := s.to.raw.Write(s.drainStep); err != nil {
		s.err = err
	}
	return taken - s.unsent, s.err
}

func (s *Splice) tryDrain(fd uintptr) bool {
	s.to.brokenMu.Lock()
	defer s.to.brokenMu.Unlock()
	for s.unsent > 0 {
		switch n, errno := splice(s.pipe[0], int(fd), s.unsent); errno {
		case 0:
			s.unsent -= n
		case syscall.EAGAIN:
			return false
		default:
			s.err = s.to.failure("write", errno)
			s.to.noteBroken(errno)
			return true
		}
	}
	return true
}

// Close gives up the pipe.
func (s *Splice) Close() { _, _ = unix.Close(s.pipe[0]), unix.Close(s.pipe[1]) }

func splice(from, to, size int) (int, syscall.Errno) {
	for {
		n, err := unix.Splice(from, nil, to, nil, size, unix.SPLICE_F_NONBLOCK)
		if errno, _ := errors.AsType[syscall.Errno](err); errno != syscall.EINTR {
			return max(int(n), 0), errno
		}
	}
}
