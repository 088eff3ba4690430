package socket

import (
	"net"

	"github.com/sendling/sendling/internal/buffer"
)

// Lender is a connection that can wait for input without holding a buffer.
type Lender interface {
	// Lend is a Read into a buffer that the caller then owns and releases. It has about size
	// bytes of room, or is one in which the input was queued. With an error there is none.
	Lend(size int) (*buffer.Buffer, error)
}

// Passthrough is a layer that changes no byte, so that its user may go straight to a [Lender] beneath.
type Passthrough interface {
	// Beneath returns nil if the layer has to see what passes.
	Beneath() net.Conn
}

// LenderOf returns what lends conn's input, or nil.
func LenderOf(conn net.Conn) Lender {
	for {
		switch layer := conn.(type) {
		case Lender:
			return layer
		case Passthrough:
			conn = layer.Beneath()
		default:
			return nil
		}
	}
}
