//go:build !unix

package socket

import (
	"io"
	"net"
)

// Wrap returns conn, since this system has no non-blocking sockets to work with.
func Wrap(conn net.Conn) net.Conn { return conn }

// Batched returns conn, for the same reason.
func Batched(conn net.Conn) io.ReadWriter { return conn }
