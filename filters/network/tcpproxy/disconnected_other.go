//go:build !unix

package tcpproxy

import "net"

// isDisconnected is not needed where a reset fails every later read.
func isDisconnected(net.Conn) bool { return false }
