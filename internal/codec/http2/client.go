package http2

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"

	"golang.org/x/net/http2"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
)

const (
	defaultResponseHeaderBytes = 60 << 10
	// streamsBeforeSettings is the lowest limit that RFC 9113 recommends to servers.
	streamsBeforeSettings = 100
	// clientStreamIDs is how many streams a connection has ids for.
	clientStreamIDs = (maxStreamID + 1) / 2
)

// client is the client's side of a connection.
type client struct {
	conn
	owner codec.ConnOwner
	// scheme is for requests that state none.
	scheme string
	// telling keeps calls to the owner in order. No method that the owner may call takes it.
	telling sync.Mutex
	tellers sync.WaitGroup

	// The connection's lock guards the rest.
	requestsLeft int
	capacity     int
	// proven is set once the upstream has answered a request.
	proven bool
	// peerLeft is set by the upstream's GOAWAY: io.EOF, unless that gave an error.
	peerLeft  error
	announced bool
	// news is what the owner has yet to hear.
	news struct {
		streamsEnded    int
		capacityChanged bool
	}
}

// NewClient returns the client's side of sock, which it owns. It does not block, and
// the connection can be used at once.
func NewClient(sock net.Conn, opts *codec.Options, owner codec.ConnOwner) codec.ClientConn {
	return newClient(sock, opts, owner)
}

func newClient(sock net.Conn, opts *codec.Options, owner codec.ConnOwner) *client {
	c := &client{owner: owner, scheme: "http", requestsLeft: clientStreamIDs}
	if _, secure := sock.(message.SecuredConn); secure {
		c.scheme = "https"
	}
	if opts.MaxRequests > 0 {
		c.requestsLeft = min(opts.MaxRequests, clientStreamIDs)
	}
	c.init(sock, opts, c, cmp.Or(opts.MaxResponseHeaderBytes, defaultResponseHeaderBytes))
	c.block.TrimValues = true
	c.capacity = c.streamLimit()
	_, _ = c.out.Write([]byte(Preface))
	c.queueSettings(http2.Setting{ID: http2.SettingEnablePush, Val: 0})
	go c.serve()
	return c
}

// closeBeneathTLS keeps TLS's Close from waiting to write an alert to a peer that is not reading.
// A cluster's filters may have wrapped the connection.
func closeBeneathTLS(conn net.Conn) {
	switch layer := conn.(type) {
	case *tls.Conn:
		_ = layer.NetConn().Close()
	case interface{ NetConn() net.Conn }:
		closeBeneathTLS(layer.NetConn())
	}
}

// serve carries the connection. Its last act is to tell the owner that it has closed.
func (c *client) serve() {
	c.run(c.readUpstream)
	if errors.Is(c.err, errDrained) {
		c.awaitPeerClose()
	}
	if c.out.err != nil {
		closeBeneathTLS(c.sock)
	}
	_ = c.sock.Close()

	c.mu.Lock()
	for c.active > 0 {
		c.changed.Wait()
	}
	c.mu.Unlock()
	c.tellers.Wait()
	c.settle()
	switch {
	case errors.Is(c.err, errClosed):
		c.owner.Closed(nil)
	case errors.Is(c.err, errDrained):
		c.owner.Closed(c.peerLeft)
	default:
		c.owner.Closed(c.err)
	}
}

func (c *client) Read(p []byte) (int, error) { return c.wire.Read(p) }

func (c *client) readUpstream() error {
	err := c.readLoop()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.announceEnd()
	switch {
	case c.peerLeft != nil && !errors.Is(c.peerLeft, io.EOF):
		return c.peerLeft
	case errors.Is(err, io.EOF) && len(c.streams) > 0:
		return io.ErrUnexpectedEOF
	}
	return err
}

// announceEnd has the owner hear, once, that the connection takes no more requests.
func (c *client) announceEnd() {
	if !c.announced {
		c.announced, c.news.capacityChanged = true, true
	}
}

// Reserve implements codec.ClientConn.
func (c *client) Reserve() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.draining || c.active >= c.capacity {
		return false
	}
	c.active++
	if c.requestsLeft--; c.requestsLeft == 0 {
		c.drain()
	}
	return true
}

// Drain implements codec.ClientConn.
func (c *client) Drain() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.drain()
}

// Close implements codec.ClientConn.
func (c *client) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.abort(errClosed)
}

func (c *client) drain() {
	if c.draining {
		return
	}
	c.draining = true
	c.announceEnd()
	c.tellers.Go(c.settle)
	if c.active == 0 {
		c.sayGoodbye()
	}
}

// sayGoodbye comes after the last stream, since some servers take GOAWAY to mean that
// we are gone. The writer then ends the connection.
func (c *client) sayGoodbye() {
	if c.err == nil {
		c.queueGoAway(0, http2.ErrCodeNo, "")
	}
}

func (c *client) idleTimeout() {
	c.drain()
	c.stop(errDrained)
}

func (c *client) streamLimit() int {
	return int(min(c.peer.maxStreams, c.opts.HTTP2.MaxConcurrentStreams, clientStreamIDs))
}

func (c *client) settingsChanged() {
	c.changed.Broadcast()
	if limit := c.streamLimit(); limit != c.capacity {
		c.capacity, c.news.capacityChanged, c.unsettled = limit, true, true
	}
}

func (c *client) peerGoingAway(lastID uint32, code http2.ErrCode) {
	if code != http2.ErrCodeNo {
		c.peerLeft = fmt.Errorf("%w with %v", errGoingAway, code)
	} else if c.peerLeft == nil {
		c.peerLeft = io.EOF
	}
	c.drain()
	c.changed.Broadcast()
	for id, s := range c.streams {
		if id > lastID {
			c.highestReset = max(c.highestReset, id)
			s.fail(errGoingAway)
		}
	}
}

func (c *client) headers(b *headerBlock) error {
	switch s := c.streams[b.id]; {
	case s == nil:
		return c.headersWithoutStream(b.id)
	case s.awaitingHeaders:
		s.exchange.(*call).receiveResponse(b)
	default:
		s.receiveTrailers(b)
	}
	return nil
}

func (*client) inspect(*headerBlock) {}

func (*client) drainAcknowledged() {}

// settle gives the owner its news. When it returns, the owner has heard of every stream
// that had ended, so a caller's next request never finds its last one still counted.
func (c *client) settle() {
	c.telling.Lock()
	defer c.telling.Unlock()
	c.mu.Lock()
	news := c.news
	c.news.streamsEnded, c.news.capacityChanged = 0, false
	c.mu.Unlock()
	if news.capacityChanged {
		c.owner.CapacityChanged()
	}
	for range news.streamsEnded {
		c.owner.StreamEnded()
	}
}
