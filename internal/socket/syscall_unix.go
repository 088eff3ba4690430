//go:build unix && (race || !linux)

package socket

import (
	"errors"
	"syscall"
)

// Race builds use these on Linux too: they tell the detector what the kernel touched.

func receive(fd uintptr, p []byte) (int, syscall.Errno) { return withErrno(syscall.Read(int(fd), p)) }

func send(fd uintptr, p []byte) (int, syscall.Errno) { return withErrno(syscall.Write(int(fd), p)) }

func withErrno(n int, err error) (int, syscall.Errno) {
	errno, _ := errors.AsType[syscall.Errno](err)
	return n, errno
}
