package http2

import (
	"crypto/tls"
	"net"
	"testing"
)

// filteredConn is how a cluster's network filter wraps a TLS connection.
type filteredConn struct{ *tls.Conn }

func (c filteredConn) NetConn() net.Conn { return c.Conn }

type closeRecorder struct {
	net.Conn
	closed bool
}

func (c *closeRecorder) Close() error {
	c.closed = true
	return nil
}

func TestTheSocketBeneathWrappedTLSIsClosed(t *testing.T) {
	socket := new(closeRecorder)
	if closeBeneathTLS(filteredConn{tls.Client(socket, new(tls.Config))}); !socket.closed {
		t.Error("the socket is still open")
	}
}
