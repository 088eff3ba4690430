//go:build unix

package tcpproxy

import (
	"net"
	"syscall"
)

// isDisconnected reports whether conn has no peer left, so that no write to it can block.
func isDisconnected(conn net.Conn) (disconnected bool) {
	socket, ok := beneathTLS(conn).(syscall.Conn)
	if !ok {
		return false
	}
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_, err := syscall.Getpeername(int(fd))
			disconnected = err != nil
		})
	}
	return disconnected
}
