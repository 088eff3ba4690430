package connection

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"time"
)

// generation is the sockets that were opened with one CA and one certificate.
type generation struct {
	material
	transport *http.Transport
	// hangUp closes every socket, which the transport does only for those that it knows to be idle.
	hangUp context.CancelFunc
	// users counts the requests under way, and being current. The connection's mutex guards it.
	users int
}

func (c *Connection) newGeneration(m material) (*generation, error) {
	// The transport fills in the host.
	config, err := m.config(c.settings.ServerName, "")
	if err != nil {
		return nil, err
	}
	life, hangUp := context.WithCancel(context.Background())
	dial := func(ctx context.Context, network, address string) (net.Conn, error) {
		// The transport lets a dial outlive its request.
		ctx, cancel := context.WithTimeout(ctx, c.Timeout())
		defer cancel()
		defer context.AfterFunc(life, cancel)()
		conn, err := c.Dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return socket{conn, context.AfterFunc(life, func() { _ = conn.Close() })}, nil
	}
	return &generation{material: m, hangUp: hangUp, users: 1, transport: &http.Transport{
		DialContext:            dial,
		TLSClientConfig:        config,
		TLSHandshakeTimeout:    c.Timeout(),
		ForceAttemptHTTP2:      true,
		DisableCompression:     true,
		IdleConnTimeout:        30 * time.Second,
		MaxResponseHeaderBytes: 1 << 20,
		// Pings find a watch whose server has vanished.
		HTTP2: &http.HTTP2Config{SendPingTimeout: 30 * time.Second, PingTimeout: 15 * time.Second},
	}}, nil
}

type socket struct {
	net.Conn
	forget func() bool
}

func (s socket) Close() error {
	s.forget()
	return s.Conn.Close()
}

// acquire returns the generation for the current CA and certificate, which must be released.
func (c *Connection) acquire() (*generation, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return nil, net.ErrClosed
	}
	m, err := c.material()
	if err != nil {
		return nil, err
	}
	if c.current == nil || c.current.material != m {
		next, err := c.newGeneration(m)
		if err != nil {
			return nil, err
		}
		c.replace(next)
	}
	c.current.users++
	return c.current, nil
}

// replace needs mu. next may be nil.
func (c *Connection) replace(next *generation) {
	if c.current != nil {
		c.current.release()
	}
	c.current = next
}

// release needs the connection's mutex.
func (g *generation) release() {
	if g.users--; g.users == 0 {
		g.hangUp()
	}
}

func (c *Connection) sendDirectly(ctx context.Context, req Request) (Stream, error) {
	out, err := http.NewRequestWithContext(ctx, req.Method, req.URL.String(), bytes.NewReader(req.Body))
	if err != nil {
		return Stream{}, errors.New("the request's method or URL is not valid")
	}
	out.Header = req.Header
	g, err := c.acquire()
	if err != nil {
		return Stream{}, err
	}
	release := func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		g.release()
	}
	resp, err := g.transport.RoundTrip(out)
	if err != nil {
		release()
		if ctx.Err() != nil {
			c.retire(g)
		}
		return Stream{}, c.failure(ctx, req, err)
	}
	return Stream{Head{resp.StatusCode, resp.Header}, afterClose(resp.Body, release)}, nil
}

// retire makes the next request dial anew, since HTTP/2 would keep to a socket that has gone silent.
func (c *Connection) retire(g *generation) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.current == g {
		c.replace(nil)
	}
}

// withoutReply keeps only the errors that are known not to quote what the server sent, as
// those of net/http's parser do.
func withoutReply(err error) error {
	if network, ok := errors.AsType[*net.OpError](err); ok {
		return network
	}
	if distrust, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return distrust
	}
	if _, ok := errors.AsType[tls.RecordHeaderError](err); ok {
		return errors.New("the server does not speak TLS")
	}
	if strings.HasPrefix(err.Error(), "tls: ") {
		return err
	}
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return errors.New("the server closed the connection before its reply was whole")
	}
	return errors.New("the server broke off the exchange, or its reply is not valid HTTP")
}
