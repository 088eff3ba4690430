// Package clienthello reads the start of a TLS handshake without answering it.
package clienthello

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
)

var errSeen = errors.New("the ClientHello has been seen")

// Read returns nil if r fails or holds something else. It uses the parser that a handshake
// here would, so the two cannot disagree about the name. It may read past the hello.
func Read(r io.Reader) (hello *tls.ClientHelloInfo) {
	_ = tls.Server(muteConn{reader: r}, &tls.Config{GetConfigForClient: func(seen *tls.ClientHelloInfo) (*tls.Config, error) {
		hello = seen
		return nil, errSeen
	}}).Handshake()
	return hello
}

// muteConn drops what is written. A handshake that ends at the hello calls no other method.
type muteConn struct {
	net.Conn
	reader io.Reader
}

func (c muteConn) Read(p []byte) (int, error) { return c.reader.Read(p) }
func (muteConn) Write(p []byte) (int, error)  { return len(p), nil }
