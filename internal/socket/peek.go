package socket

import (
	"net"
	"slices"
)

// minPeek holds most request lines, and with one doubling most ClientHellos.
const minPeek = 1 << 10

// Peeker is a connection whose first bytes can be looked at, and then still be read.
type Peeker struct {
	net.Conn
	unread []byte
}

// Peek waits until n bytes are unread, and returns all that are. With an error there are fewer.
func (p *Peeker) Peek(n int) ([]byte, error) {
	for len(p.unread) < n {
		if len(p.unread) == cap(p.unread) {
			p.unread = slices.Grow(p.unread, max(len(p.unread), minPeek))
		}
		read, err := p.Conn.Read(p.unread[len(p.unread):cap(p.unread)])
		if p.unread = p.unread[:len(p.unread)+read]; err != nil && len(p.unread) < n {
			return p.unread, err
		}
	}
	return p.unread, nil
}

// Discard drops n bytes that Peek has returned.
func (p *Peeker) Discard(n int) { p.unread = p.unread[n:] }

// Rest returns the connection to go on with, which is the bare one if nothing is unread.
func (p *Peeker) Rest() net.Conn {
	if len(p.unread) == 0 {
		return p.Conn
	}
	return p
}

func (p *Peeker) Read(into []byte) (int, error) {
	if len(p.unread) == 0 {
		return p.Conn.Read(into)
	}
	n := copy(into, p.unread)
	if p.unread = p.unread[n:]; len(p.unread) == 0 {
		p.unread = nil
	}
	return n, nil
}

// CloseWrite is that of the connection beneath.
func (p *Peeker) CloseWrite() error { return CloseWrite(p.Conn) }

// NetConn returns the connection beneath.
func (p *Peeker) NetConn() net.Conn { return p.Conn }
