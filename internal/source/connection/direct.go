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
	return &generation{hangUp: hangUp, transport: &http.Transport{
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
		c.sockets.mu.Lock()
		defer c.sockets.mu.Unlock()
		c.sockets.release(g)
	}
	resp, err := g.transport.RoundTrip(out)
	if err != nil {
		release()
		if ctx.Err() != nil && !errors.Is(context.Cause(ctx), context.Canceled) {
			// HTTP/2 would keep to a socket that has gone silent.
			c.sockets.mu.Lock()
			defer c.sockets.mu.Unlock()
			c.sockets.retire(g)
		}
		return Stream{}, c.failure(ctx, req, err)
	}
	return Stream{Head{resp.StatusCode, resp.Header}, afterClose(resp.Body, release)}, nil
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
