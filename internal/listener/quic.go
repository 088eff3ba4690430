package listener

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"net"
	"sync"
	"sync/atomic"

	"github.com/quic-go/quic-go"

	"github.com/sendling/sendling/internal/codec/http3"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/transport"
)

// A handshake costs memory before its client has shown that the source address is its own.
// Beyond the first limit clients must show that first, and beyond the second they are refused.
const (
	maxUnprovenHandshakes = 256
	maxHandshakes         = 4096
)

// transportQUIC is what filter_chain_match.transport_protocol sees.
const transportQUIC = "quic"

var (
	errNotAccepting = errors.New("the listener takes no connections")
	errNoChain      = errors.New("no filter chain matches the connection")
)

// quicSocket serves one UDP socket, for every version of its listener.
type quicSocket struct {
	*boundSocket
	handshakes atomic.Int64
}

// serveQUIC takes no new connection once b.open has ended, and returns when it has none left
// or the socket is closed under it.
func (b *boundSocket) serveQUIC() {
	q := &quicSocket{boundSocket: b}
	endpoint := &quic.Transport{
		Conn:                b.packets,
		StatelessResetKey:   new(quic.StatelessResetKey),
		VerifySourceAddress: func(net.Addr) bool { return q.handshakes.Load() >= maxUnprovenHandshakes },
		ConnContext:         q.arrive,
	}
	_, _ = rand.Read(endpoint.StatelessResetKey[:])
	defer endpoint.Close()
	// Unlike ListenEarly, Listen accepts no early data, which an eavesdropper could replay.
	accepting, err := endpoint.Listen(
		&tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) { return arrivalOf(hello.Context()).greet(hello) }},
		&quic.Config{Versions: []quic.Version{quic.Version1}, GetConfigForClient: q.admit})
	if err != nil {
		if l := b.awaitTarget(); l != nil {
			l.settings.log.Error("cannot serve QUIC", "error", err)
		}
		return
	}
	defer context.AfterFunc(b.open, func() { _ = accepting.Close() })()

	var connections sync.WaitGroup
	defer connections.Wait()
	for {
		conn, err := accepting.Accept(context.Background())
		if err != nil {
			return
		}
		if a := arrivalOf(conn.Context()); a.claim() {
			q.handshakes.Add(-1)
			connections.Go(func() { a.serve(conn) })
		}
	}
}

// admit refuses a client's first packet, or returns the settings for its connection.
func (q *quicSocket) admit(*quic.ClientInfo) (*quic.Config, error) {
	l := q.target.Load()
	if l == nil || l.settings.quic.rejects || !l.settings.quic.enabled.Load() ||
		q.handshakes.Load() >= maxHandshakes || l.settings.limits.actions.StopAcceptingConnections.Applies() {
		return nil, errNotAccepting
	}
	return l.settings.quic.config, nil
}

// arrive is given a context that ends with the connection.
func (q *quicSocket) arrive(ctx context.Context, client *quic.ClientInfo) (context.Context, error) {
	q.handshakes.Add(1)
	a := &quicArrival{socket: q.boundSocket}
	a.claim = context.AfterFunc(ctx, func() {
		q.handshakes.Add(-1)
		a.abandon(context.Cause(ctx), client.RemoteAddr)
	})
	return context.WithValue(ctx, arrivalKey{}, a), nil
}

type arrivalKey struct{}

func arrivalOf(ctx context.Context) *quicArrival { return ctx.Value(arrivalKey{}).(*quicArrival) }

// quicArrival is a connection during its handshake. It ends in abandon, unless claim reports true.
type quicArrival struct {
	socket *boundSocket
	claim  func() bool

	mu        sync.Mutex
	abandoned bool
	// These are set once the connection has entered a chain.
	chain     *chain
	limits    *limits
	conn      *message.Conn
	handshake *transport.QUICHandshake
}

// greet picks the filter chain, whose certificates and CA bundle then settle the handshake.
func (a *quicArrival) greet(hello *tls.ClientHelloInfo) (_ *tls.Config, err error) {
	defer a.socket.manager.panics.Recover(func(fault error) { err = fault })
	a.mu.Lock()
	defer a.mu.Unlock()
	ends := addressedConn{local: http3.Addr(hello.Conn.LocalAddr()), remote: http3.Addr(hello.Conn.RemoteAddr())}
	a.conn = &message.Conn{Conn: ends, ServerName: hello.ServerName}
	// A chain retires only after the target has changed.
	for l := a.socket.target.Load(); l != nil && !a.abandoned; l = a.socket.target.Load() {
		c := l.chainFor(&message.Arrival{Conn: a.conn, Transport: transportQUIC, Protocols: hello.SupportedProtos})
		if c == nil {
			return nil, errNoChain
		}
		if c.enter() {
			a.chain, a.limits, a.handshake = c, l.settings.limits, c.overQUIC.NewQUICHandshake()
			return a.handshake.Configure(hello)
		}
	}
	return nil, errNotAccepting
}

// addressedConn stands for a connection of which only the addresses are known.
type addressedConn struct {
	net.Conn
	local, remote net.Addr
}

func (c addressedConn) LocalAddr() net.Addr  { return c.local }
func (c addressedConn) RemoteAddr() net.Addr { return c.remote }

func (a *quicArrival) abandon(cause error, client net.Addr) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.abandoned = true; a.chain != nil {
		a.handshake.Failed(cause, client)
		a.chain.leave()
	}
}

// serve counts the connection against the limits only now, since until now its address could be forged.
func (a *quicArrival) serve(accepted *quic.Conn) {
	secured, conn := http3.Wrap(accepted), a.conn
	conn.Conn = secured
	a.handshake.Succeeded(conn, secured.ConnectionState())
	if !a.limits.enter() {
		secured.Reset()
		a.chain.leave()
		return
	}
	defer a.limits.leave()
	a.chain.serve(conn)
}
