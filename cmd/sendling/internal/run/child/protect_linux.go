package child

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// Protect keeps this process from being traced or dumped, which also closes its files in /proc.
func Protect() error { return unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0) }

func dieWithParent(attributes *syscall.SysProcAttr) { attributes.Pdeathsig = syscall.SIGKILL }
