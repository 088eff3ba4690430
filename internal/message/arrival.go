package message

// The values of [Arrival.Transport].
const (
	TransportRaw = "raw_buffer"
	TransportTLS = "tls"
)

// Arrival is a connection that has no filter chain yet, and what is known of it for choosing one.
type Arrival struct {
	// Conn must not be read or written. Filters may set its Local, Remote and ServerName.
	Conn *Conn
	// Peek waits for the client's first n bytes, and returns those and any more that have
	// come. They stay unread. With an error it returns fewer.
	Peek func(n int) ([]byte, error)
	// Diverted says that the socket's own address is not the one that was listened on, as after a TPROXY rule.
	Diverted bool

	Transport string
	// Protocols are the application protocols that the client offers, in its order.
	Protocols []string
	// Consumed counts the bytes that filters have taken off the start.
	Consumed int
}

// Consume takes off n bytes that Peek has returned, so that nothing else sees them.
func (a *Arrival) Consume(n int) {
	peek := a.Peek
	a.Consumed += n
	a.Peek = func(more int) ([]byte, error) {
		data, err := peek(n + more)
		return data[n:], err
	}
}

// ListenerFilter looks at a connection before its filter chain is chosen.
type ListenerFilter interface {
	// Inspect returns an error to have the connection closed. It wraps or returns any error of Peek.
	Inspect(*Arrival) error
}
