//go:build unix && !linux && !darwin

package child

import "syscall"

// Protect keeps this process from being dumped. It can still be traced.
func Protect() error { return syscall.Setrlimit(syscall.RLIMIT_CORE, &syscall.Rlimit{}) }

func dieWithParent(*syscall.SysProcAttr) {}
