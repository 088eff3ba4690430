package extension

import (
	"net"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/message"
)

// InternalListeners are the listeners that have a name in place of an address.
type InternalListeners interface {
	// Connect hands the named listener a new connection, and returns our end of it, which
	// has CloseWrite. It takes no lock for configuration and does not block.
	Connect(name string, with Handover) (net.Conn, error)
}

// InternalBuffer is how many unread bytes each direction of a connection to an internal
// listener may hold. Zero is the default.
type InternalBuffer int

// IsFacility implements [Facility].
func (InternalBuffer) IsFacility() {}

// Handover is what a connection to an internal listener starts out knowing.
type Handover struct {
	Metadata map[string]*structpb.Struct
	State    message.State
	// Hops is the Hops of the client's connection on whose behalf this one is made. Callers
	// must fill it in, and pool by it: it is what ends a ring of internal listeners.
	Hops int
	// Caller is nil unless the listener may add to the state of the cluster's connection.
	Caller *message.LateState
}
