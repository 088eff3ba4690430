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
