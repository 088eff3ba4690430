package hbone

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"sync"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/tunnel"
)

const meshPort = "15008"

// Dialer opens tunnels. It is safe for concurrent use, and must be neither changed nor
// copied once it has been used.
//
// When the certificate or the roots change, new tunnels use new connections and open ones go on.
type Dialer struct {
	Trust Trust
	// Via is the host:port of the HBONE server. If it is empty, each target is reached
	// through port 15008 of its own host, as in a mesh.
	Via string
	// Token, if not nil, returns a bearer token for each tunnel. Only a verified peer is sent it.
	Token func(context.Context) (string, error)

	start   sync.Once
	pool    *tunnel.Pool
	invalid error

	mu         sync.Mutex
	latest     credentials
	generation uint64
}

func (d *Dialer) prepare() {
	d.start.Do(func() { d.pool, d.invalid = tunnel.NewPool(tunnel.Options{}), d.Trust.check() })
}

// DialContext returns a *[Conn] to address, a host:port that the server resolves. network
// must be "tcp", "tcp4" or "tcp6". The tunnel outlives ctx. If the server refuses it, the
// error wraps a *[RefusedError].
func (d *Dialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	if d.prepare(); d.invalid != nil {
		return nil, d.invalid
	}
	if network != "tcp" && network != "tcp4" && network != "tcp6" {
		return nil, fmt.Errorf("hbone: a tunnel carries only TCP: %w", net.UnknownNetworkError(network))
	}
	stream, err := d.open(ctx, address)
	if refusal, refused := errors.AsType[*tunnel.RefusedError](err); refused {
		err = &RefusedError{Status: refusal.Status}
	}
	if err != nil {
		return nil, fmt.Errorf("hbone: dialling %q: %w", address, err)
	}
	return &Conn{stream: stream, peer: d.Trust.identify(stream.TLS), target: address}, nil
}

func (d *Dialer) open(ctx context.Context, address string) (*tunnel.Conn, error) {
	host, _, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	nextHop := cmp.Or(d.Via, net.JoinHostPort(host, meshPort))
	own, err := d.Trust.load(ctx)
	if err != nil {
		return nil, err
	}
	req := tunnel.Request{
		Key:       tunnel.Key{Generation: d.generationOf(own), NextHop: nextHop},
		Dial:      func(ctx context.Context) (net.Conn, error) { return d.connect(ctx, nextHop, own) },
		Authority: address,
	}
	if d.Token != nil {
		token, err := d.Token(ctx)
		if err != nil {
			return nil, fmt.Errorf("getting the token: %w", err)
		} else if token == "" {
			return nil, errors.New("the token is empty")
		}
		req.Header.AddField(message.Field{Name: "authorization", Value: "Bearer " + token, Secrecy: message.Credential})
	}
	return d.pool.Open(ctx, req)
}

// generationOf numbers own, and retires the connections of any credentials before it.
func (d *Dialer) generationOf(own credentials) uint64 {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !own.equal(d.latest) {
		d.latest = own
		d.generation++
		d.pool.Retire(func(tunnel.Key) bool { return true })
	}
	return d.generation
}

func (d *Dialer) connect(ctx context.Context, nextHop string, own credentials) (net.Conn, error) {
	sock, err := new(net.Dialer).DialContext(ctx, "tcp", nextHop)
	if err != nil {
		return nil, err
	}
	secure := tls.Client(sock, d.Trust.tlsConfig(own, x509.ExtKeyUsageServerAuth))
	if err := secure.HandshakeContext(ctx); err != nil {
		_ = sock.Close()
		return nil, fmt.Errorf("TLS with %s: %w", nextHop, err)
	}
	return secure, nil
}

// Shutdown opens no more tunnels, and waits for the open ones to end and for what they wrote
// to be sent. If ctx ends first, it cuts them and returns ctx's error.
func (d *Dialer) Shutdown(ctx context.Context) error {
	d.prepare()
	return d.pool.Shutdown(ctx)
}

// Close cuts every tunnel and opens no more.
func (d *Dialer) Close() error {
	d.prepare()
	d.pool.Close()
	return nil
}
