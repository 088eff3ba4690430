//go:build !unix

package socket

import "net"

// Wrap returns conn, since this system has no non-blocking sockets to work with.
func Wrap(conn net.Conn) net.Conn { return conn }
