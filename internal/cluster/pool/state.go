package pool

import (
	"net"

	"github.com/sendling/sendling/internal/message"
)

// WithState is how a [DialFunc] gives a connection filter state, which may be nil. The pool takes the two apart again.
func WithState(conn net.Conn, state *message.LateState) net.Conn {
	if conn == nil || state == nil {
		return conn
	}
	return &statefulConn{conn, state}
}

type statefulConn struct {
	net.Conn
	state *message.LateState
}

func splitState(conn net.Conn) (net.Conn, *message.LateState) {
	if both, ok := conn.(*statefulConn); ok {
		return both.Conn, both.state
	}
	return conn, nil
}

// StateOf returns the filter state of a connection from [Pool.Open], or nil.
func StateOf(conn net.Conn) *message.LateState {
	if opened, ok := conn.(*opaqueConn); ok {
		return opened.state
	}
	return nil
}
