package cluster

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/telemetry/logging"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// maxParentReply bounds the heads with which a parent answers one CONNECT.
const maxParentReply = 16 << 10

// parent opens a cluster's connections through an HTTP proxy.
type parent struct {
	connector *connector
	// address is empty if only the endpoints that name a proxy have one.
	address string
	// perEndpoint lets an endpoint's metadata name its proxy.
	perEndpoint bool

	user string
	// password is nil if none is configured.
	password *secret.Handle[secret.Token]

	opened, refused, passwordMissing *stats.Counter
	warnings                         logging.Throttle
}

// choose is given the proxy that an endpoint names, if any. It returns "" to go directly. p may be nil.
func (p *parent) choose(named string) string {
	switch {
	case p == nil:
		return ""
	case p.perEndpoint:
		return cmp.Or(named, p.address)
	}
	return p.address
}

// open returns a tunnel through proxy to the endpoint at address. hostname may be empty.
func (p *parent) open(ctx context.Context, proxy string, address net.Addr, hostname string) (net.Conn, error) {
	host, port, err := net.SplitHostPort(address.String())
	if err != nil || address.Network() != "tcp" {
		return nil, parentFailure(message.LocalConnectFailure, "the endpoint has no IP address", nil)
	}
	authority := net.JoinHostPort(cmp.Or(hostOf(hostname), host), port)

	var password *secret.Token
	if p.password != nil {
		var ok bool
		if password, ok = p.password.Load(); !ok {
			p.passwordMissing.Inc()
			p.warn("no connection is opened while the parent proxy's password is missing or expired", "secret", p.password.Name())
			return nil, parentFailure(message.LocalConnectFailure, "the password is missing or expired", nil)
		}
	}
	conn, status, err := p.connect(ctx, proxy, authority, password)
	if status == http.StatusProxyAuthRequired && password != nil {
		if latest, ok := p.replacementFor(ctx, password); ok {
			conn, status, err = p.connect(ctx, proxy, authority, latest)
		}
	}
	if err != nil {
		return nil, err
	}
	if conn == nil {
		p.refused.Inc()
		p.warn("the parent proxy refused a tunnel", "parent", proxy, "authority", authority, "status", status)
		return nil, parentFailure(message.ConnectFailure, fmt.Sprintf("it answered %d", status), nil)
	}
	p.opened.Inc()
	return &renamedConn{Conn: conn, remote: address}, nil
}

// replacementFor asks the source of a password that was refused for another.
func (p *parent) replacementFor(ctx context.Context, refused *secret.Token) (*secret.Token, bool) {
	if fetched := p.password.Refresh(refused); fetched != nil {
		select {
		case <-fetched:
		case <-ctx.Done():
		}
	}
	latest, ok := p.password.Load()
	return latest, ok && latest.Value() != refused.Value()
}

// connect returns neither a connection nor an error if the proxy refuses. password may be nil.
func (p *parent) connect(ctx context.Context, proxy, authority string, password *secret.Token) (conn net.Conn, status int, err error) {
	raw, err := p.connector.dial(ctx, "tcp", proxy)
	if err != nil {
		p.warn("the parent proxy cannot be reached", "parent", proxy, "error", err)
		return nil, 0, parentFailure(message.ConnectFailure, "it cannot be reached", err)
	}
	head := "CONNECT " + authority + " HTTP/1.1\r\nHost: " + authority + "\r\n"
	if password != nil {
		head += "Proxy-Authorization: Basic " + base64.StdEncoding.EncodeToString([]byte(p.user+":"+password.Value())) + "\r\n"
	}

	stop := context.AfterFunc(ctx, func() { _ = raw.Close() })
	if _, err = io.WriteString(raw, head+"\r\n"); err == nil {
		status, err = readFinalStatus(io.LimitReader(raw, maxParentReply))
	}
	if !stop() {
		err = context.Cause(ctx)
	}
	if err == nil && status/100 == 2 {
		return raw, status, nil
	}
	_ = raw.Close()
	if err != nil {
		return nil, 0, parentFailure(message.ConnectFailure, "it gave no valid answer", err)
	}
	return nil, status, nil
}

// readFinalStatus reads a byte at a time, since what follows the head is the endpoint's.
func readFinalStatus(r io.Reader) (status int, err error) {
	for status == 0 || status/100 == 1 && status != http.StatusSwitchingProtocols {
		var head []byte
		for !bytes.HasSuffix(head, []byte("\n\r\n")) && !bytes.HasSuffix(head, []byte("\n\n")) {
			head = append(head, 0)
			if _, err := io.ReadFull(r, head[len(head)-1:]); err != nil {
				return 0, err
			}
		}
		resp, err := http.ReadResponse(bufio.NewReader(bytes.NewReader(head)), &http.Request{Method: http.MethodHead})
		if err != nil || resp.StatusCode < 100 {
			// The parser's error quotes the reply, which may echo our credentials.
			return 0, errors.New("the reply is not HTTP/1")
		}
		_ = resp.Body.Close()
		status = resp.StatusCode
	}
	return status, nil
}

func parentFailure(reason message.ResetReason, text string, cause error) *message.UpstreamError {
	return &message.UpstreamError{Reason: reason, Transport: "parent proxy error: " + text, Err: cause}
}

func (p *parent) warn(text string, about ...any) {
	if p.warnings.Allow(tunnelWarningInterval) {
		p.connector.log.Warn(text, about...)
	}
}
