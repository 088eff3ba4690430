// Package relay carries a stream of bytes between two connections, or between a
// connection and the bodies of an HTTP tunnel.
//
// Everywhere, an orderly end of input is passed on as a half-close and leaves the other
// direction open without a timer, and anything else is passed on as a reset.
package relay

import (
	"errors"
	"syscall"
	"time"
)

// lingerTime is how long a peer has to take its last bytes, if it goes on sending to
// one that has closed.
const lingerTime = time.Second

// Meter is told of the bytes that pass in one direction. It may be nil.
type Meter func(n int)

func (m Meter) count(n int) {
	if m != nil && n > 0 {
		m(n)
	}
}

// Meters count both directions, as the client's side sees them.
type Meters struct{ Received, Sent Meter }

// errPeerLeft means that a connection's peer closed in good order before it had taken
// everything. What it sent can still be read.
var errPeerLeft = errors.New("the peer has closed the connection")

// peerLeft reports whether a write failed because the peer had closed in good order.
// Unlike after ECONNRESET, what it sent before then is still to be passed on.
func peerLeft(err error) bool { return errors.Is(err, syscall.EPIPE) }
