package hbone

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/panics"
	"github.com/sendling/sendling/internal/tunnel"
)

const (
	handshakeTimeout = 10 * time.Second
	// acceptPause follows a failure to accept, as when the process is out of descriptors.
	acceptPause = 100 * time.Millisecond
)

// ListenConfig configures [Listen].
type ListenConfig struct {
	Trust Trust
	// Authorize, if not nil, decides on each tunnel of a trusted peer before it is answered.
	// An error refuses it with 401, or with the status of a *[RefusedError], and its text is
	// not sent. It is called concurrently. ctx ends if the peer gives up. A panic refuses it with 503.
	Authorize func(ctx context.Context, req *Request) error
	// Logger, if not nil, is told why connections fail.
	Logger *slog.Logger
}

// Request is a peer's request for a tunnel.
type Request struct {
	// PeerIdentity and Target are what the [Conn] would report. Target is the peer's own text.
	PeerIdentity, Target string
	// Header holds the request's headers, such as Authorization and Baggage.
	Header     http.Header
	RemoteAddr net.Addr
}

// Listener is a net.Listener for tunnels. It dials no target: that is up to its user.
type Listener struct {
	config   ListenConfig
	socket   net.Listener
	accepted chan *Conn
	panics   *panics.Reporter
	// draining ends when no more tunnels are accepted, and cutting when the open ones must end.
	draining, cutting context.Context
	drain, cut        context.CancelFunc
	running           sync.WaitGroup
}

// Listen accepts tunnels on a local address, which it takes as net.Listen does.
func Listen(network, address string, config ListenConfig) (*Listener, error) {
	if err := config.Trust.check(); err != nil {
		return nil, err
	}
	socket, err := net.Listen(network, address)
	if err != nil {
		return nil, fmt.Errorf("hbone: %w", err)
	}
	config.Trust.Peers = slices.Clone(config.Trust.Peers)
	if config.Logger == nil {
		config.Logger = slog.New(slog.DiscardHandler)
	}
	l := &Listener{config: config, socket: socket, accepted: make(chan *Conn), panics: panics.NewReporter(config.Logger, func() {})}
	l.draining, l.drain = context.WithCancel(context.Background())
	l.cutting, l.cut = context.WithCancel(context.Background())
	l.running.Go(l.acceptSockets)
	return l, nil
}

// Accept returns the next tunnel, a *[Conn]. It fails only with net.ErrClosed.
func (l *Listener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.accepted:
		return conn, nil
	case <-l.draining.Done():
		return nil, &net.OpError{Op: "accept", Net: "hbone", Addr: l.Addr(), Err: net.ErrClosed}
	}
}

// Addr returns the address that peers connect to.
func (l *Listener) Addr() net.Addr { return l.socket.Addr() }

// Close stops accepting, and tells peers to open no more tunnels. As with TCP, those that
// were accepted go on. Each shared connection closes after its last one.
func (l *Listener) Close() error {
	l.drain()
	return l.socket.Close()
}

// Shutdown is Close, and then waits for the open tunnels to end and for what they wrote to
// be sent. If ctx ends first, it cuts them and returns ctx's error. It may follow Close.
func (l *Listener) Shutdown(ctx context.Context) error {
	_ = l.Close() // It may be closed already.
	stop := context.AfterFunc(ctx, l.cut)
	l.running.Wait()
	if !stop() {
		return ctx.Err()
	}
	return nil
}

func (l *Listener) acceptSockets() {
	for l.draining.Err() == nil {
		sock, err := l.socket.Accept()
		if err == nil {
			l.running.Go(func() { l.serve(sock) })
		} else if l.draining.Err() == nil {
			l.config.Logger.Warn("cannot accept an HBONE connection", "error", err)
			select {
			case <-time.After(acceptPause):
			case <-l.draining.Done():
			}
		}
	}
}

func (l *Listener) serve(sock net.Conn) {
	defer l.panics.Recover(nil)
	defer sock.Close()
	defer context.AfterFunc(l.cutting, func() { _ = sock.Close() })()
	secure, roots, err := l.handshake(sock)
	if err == nil {
		identity := l.config.Trust.identify(new(secure.ConnectionState()))
		var server codec.ServerConn
		server = tunnel.NewServer(secure, tunnel.Options{Panics: l.panics}, func(in *tunnel.Incoming) int {
			if err := l.config.Trust.recheck(in.Context(), in.TLS, roots); err != nil {
				l.config.Logger.Warn("an HBONE peer is no longer trusted", "peer", sock.RemoteAddr().String(), "error", err)
				server.Drain()
				return http.StatusUnauthorized
			}
			return l.admit(in, identity, sock.RemoteAddr())
		})
		defer context.AfterFunc(l.draining, server.Drain)()
		err = server.Serve()
	}
	if err != nil && l.draining.Err() == nil {
		l.config.Logger.Warn("an HBONE connection failed", "peer", sock.RemoteAddr().String(), "error", err)
	}
}

// handshake also returns the roots that it went by.
func (l *Listener) handshake(sock net.Conn) (secure *tls.Conn, roots *x509.CertPool, err error) {
	ctx, cancel := context.WithTimeout(l.draining, handshakeTimeout)
	defer cancel()
	secure = tls.Server(sock, &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
		own, err := l.config.Trust.load(ctx)
		if err != nil {
			return nil, err
		}
		roots = own.roots
		return l.config.Trust.tlsConfig(own, x509.ExtKeyUsageClientAuth), nil
	}})
	err = secure.HandshakeContext(ctx)
	return secure, roots, err
}

// admit is a tunnel.Handler.
func (l *Listener) admit(in *tunnel.Incoming, identity string, from net.Addr) (refusal int) {
	if err := l.authorize(in, identity, from); err != nil {
		if chosen, ok := errors.AsType[*RefusedError](err); ok {
			return chosen.Status
		}
		return http.StatusUnauthorized
	}
	if l.draining.Err() != nil {
		return http.StatusServiceUnavailable
	}
	stream, err := in.Accept(nil)
	if err != nil {
		return http.StatusServiceUnavailable
	}
	stream.Header.Reset() // It may hold a token.
	select {
	case l.accepted <- &Conn{stream: stream, peer: identity, target: in.Authority}:
	case <-l.draining.Done():
		stream.Reset()
	}
	return 0
}

func (l *Listener) authorize(in *tunnel.Incoming, identity string, from net.Addr) error {
	if l.config.Authorize == nil {
		return nil
	}
	req := &Request{PeerIdentity: identity, Target: in.Authority, Header: make(http.Header), RemoteAddr: from}
	for _, f := range in.Header.Fields() {
		req.Header.Add(f.Name, f.Value)
	}
	return l.config.Authorize(in.Context(), req)
}
