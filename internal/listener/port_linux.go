package listener

import (
	"errors"
	"syscall"

	"golang.org/x/sys/unix"
)

// allowOverlap lets a socket have a port on every address while another has it on one.
// Linux needs both of them to agree.
func allowOverlap(raw syscall.RawConn) error {
	var err error
	controlErr := raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) })
	return errors.Join(controlErr, err)
}

// stopListening frees a socket's port at once. Closing alone does not while the process starts
// a command, which holds a copy of every descriptor until it execs.
func stopListening(raw syscall.RawConn) {
	// It fails only if the socket is closed already.
	_ = raw.Control(func(fd uintptr) { _ = unix.Shutdown(int(fd), unix.SHUT_RD) })
}
