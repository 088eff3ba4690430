package unified

import (
	"net"
	"net/netip"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
)

// Inputs is a set of kinds of input.
type Inputs uint16

// Each kind says what it needs of [Data].
const (
	// Addresses are the two IP addresses and ports: of Request, of Conn, or else Local and Remote.
	Addresses Inputs = 1 << iota
	// Connection is the socket's own peer, the source type, SNI, filter state and dynamic
	// metadata, of Request or else of Conn.
	Connection
	// Handshake is the transport and application protocols of Arrival.
	Handshake
	// Certificate is the client's names. They are pending on a connection without TLS, as in Envoy.
	Certificate
	// Request is its headers, its query and CEL's attributes.
	Request
	// Response is its headers, its status and whether it is local. It is pending while Response is nil.
	Response
	// ResponseTrailers is pending while ResponseTrailer is nil.
	ResponseTrailers
	// Endpoint is EndpointMetadata, LocalityMetadata and State.
	Endpoint
	// Runtime is a fraction under a runtime key. Every place has it.
	Runtime
)

// The inputs of the usual places.
const (
	// ArrivalInputs choose a filter chain.
	ArrivalInputs = Addresses | Connection | Handshake
	// ConnectionInputs are a network filter's.
	ConnectionInputs = Addresses | Connection | Certificate
	// RequestInputs are an HTTP filter's before it passes the request on.
	RequestInputs = ConnectionInputs | Request
)

// Data is what a matcher looks at. A caller fills in what its [Place.Inputs] need.
type Data struct {
	// Conn defaults to that of Request or of Arrival.
	Conn    *message.Conn
	Arrival *message.Arrival
	// Local and Remote are a datagram's.
	Local, Remote net.Addr

	Request         *message.Request
	Response        *message.Response
	ResponseTrailer *message.Header

	EndpointMetadata, LocalityMetadata map[string]*structpb.Struct

	// Final takes a certificate or a query that cannot be there for a missing one, so that
	// the matcher goes on to its other rules rather than stay [Pending].
	Final bool
}

func (d *Data) unavailable() (string, Result) {
	if d.Final {
		return "", NoMatch
	}
	return "", Pending
}

// conn is nil for a datagram, and for a request of the proxy's own.
func (d *Data) conn() *message.Conn {
	switch {
	case d.Conn != nil:
		return d.Conn
	case d.Request != nil:
		return d.Request.Info.Conn
	case d.Arrival != nil:
		return d.Arrival.Conn
	}
	return nil
}

func (d *Data) destination() netip.AddrPort {
	if conn := d.conn(); conn != nil {
		return socket.AddrPort(conn.LocalAddr())
	}
	return socket.AddrPort(d.Local)
}

// source follows x-forwarded-for as far as the connection manager trusts it.
func (d *Data) source() netip.AddrPort {
	peer := socket.AddrPort(d.Remote)
	if conn := d.conn(); conn != nil {
		peer = socket.AddrPort(conn.RemoteAddr())
	}
	if d.Request != nil {
		if client := d.Request.Info.ClientIP.Unmap().WithZone(""); client.IsValid() && client != peer.Addr() {
			return netip.AddrPortFrom(client, 0)
		}
	}
	return peer
}

func (d *Data) directSource() netip.AddrPort {
	switch conn := d.conn(); {
	case conn == nil:
		return netip.AddrPort{}
	case conn.Conn == nil:
		return socket.AddrPort(conn.Remote)
	default:
		return socket.AddrPort(conn.Conn.RemoteAddr())
	}
}

func (d *Data) isLocal() bool {
	conn := d.conn()
	if conn == nil {
		return false
	}
	if source := d.source().Addr(); source.IsValid() {
		return source.IsLoopback() || source == d.destination().Addr()
	}
	_, isPipe := conn.RemoteAddr().(*net.UnixAddr)
	return isPipe
}

func (d *Data) filterState() message.State {
	if d.Request != nil {
		return d.Request.Info.State
	}
	if conn := d.conn(); conn != nil {
		return conn.State
	}
	return nil
}

func (d *Data) dynamicMetadata() map[string]*structpb.Struct {
	if d.Request != nil {
		return d.Request.Info.Metadata
	}
	if conn := d.conn(); conn != nil {
		return conn.Metadata
	}
	return nil
}
