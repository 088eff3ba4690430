//go:build unix

package socket

import "syscall"

func (o Option) set(fd uintptr) error {
	return syscall.SetsockoptString(int(fd), o.Level, o.Name, o.Value)
}
