package metadataexchange

import (
	"net"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/istio/peer"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
)

// Connect does not wait for the upstream's prefix, which would cost each connection a round trip.
func (f *filter) Connect(to *extension.Upstream, next func() (net.Conn, error)) (net.Conn, error) {
	conn, err := next()
	if err != nil {
		return nil, err
	}
	secured, ok := conn.(message.SecuredConn)
	if !ok || secured.ConnectionState().NegotiatedProtocol != f.protocol {
		f.notNegotiated.Inc()
		f.nameUpstream(to, conn, "")
		return conn, nil
	}
	f.send(conn)
	return &upstreamConn{Conn: conn, in: socket.Peeker{Conn: conn}, SecuredConn: secured, filter: f, to: to}, nil
}

// nameUpstream goes by the upstream's address if it has not named itself.
func (f *filter) nameUpstream(to *extension.Upstream, conn net.Conn, upstream peer.Text) {
	if index := f.workloads(); upstream == "" && index != nil {
		upstream = f.counted(index.Endpoint(conn.RemoteAddr().String(), to.HostMetadata))
	}
	if upstream != "" {
		to.State.Set(message.StateEntry{Key: peer.UpstreamKey, Value: string(upstream)})
	}
}

// upstreamConn takes the upstream's prefix off at the first read.
type upstreamConn struct {
	net.Conn
	message.SecuredConn
	in     socket.Peeker
	filter *filter
	// to is nil once the prefix is past.
	to *extension.Upstream
}

func (c *upstreamConn) Read(p []byte) (int, error) {
	if c.to != nil {
		upstream, err := c.filter.receive(&c.in)
		if err != nil {
			return 0, err
		}
		c.filter.nameUpstream(c.to, c.Conn, upstream)
		c.to = nil
	}
	return c.in.Read(p)
}

// CloseWrite is that of the connection beneath.
func (c *upstreamConn) CloseWrite() error { return socket.CloseWrite(c.Conn) }

// NetConn returns the connection beneath.
func (c *upstreamConn) NetConn() net.Conn { return c.Conn }
