package child

import (
	"errors"
	"syscall"

	"golang.org/x/sys/unix"
)

// Protect keeps this process from being traced or dumped.
func Protect() error {
	return errors.Join(unix.PtraceDenyAttach(), unix.Setrlimit(unix.RLIMIT_CORE, &unix.Rlimit{}))
}

// dieWithParent does nothing, since macOS has no such signal.
func dieWithParent(*syscall.SysProcAttr) {}
