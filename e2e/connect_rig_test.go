package e2e

import (
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"syscall"
	"testing"
	"time"
)

const (
	terminatingRoute = "{match: {connect_matcher: {}}, route: {cluster: up, upgrade_configs: [{upgrade_type: CONNECT, connect_config: {}}]}}"
	postRoute        = "{match: {prefix: /}, route: {cluster: up, upgrade_configs: [{upgrade_type: CONNECT, connect_config: {allow_post: true}}]}}"
)

// tunnelBackend is a TCP server whose connections the test serves itself.
type tunnelBackend struct {
	t *testing.T
	*net.TCPListener
}

func startTunnelBackend(t *testing.T) tunnelBackend {
	l := must(net.Listen("tcp", "127.0.0.1:0"))(t).(*net.TCPListener)
	t.Cleanup(func() { _ = l.Close() })
	_ = l.SetDeadline(time.Now().Add(patience))
	return tunnelBackend{t, l}
}

func (b tunnelBackend) cluster() cluster { return cluster{endpoints: []string{b.Addr().String()}} }

func (b tunnelBackend) next() *net.TCPConn {
	b.t.Helper()
	conn := must(b.AcceptTCP())(b.t)
	b.t.Cleanup(func() { _ = conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(patience))
	return conn
}

func tunnelingProxy(tunneling string, fields ...string) string {
	return extension("tcp", "filters.network.tcp_proxy.v3.TcpProxy", "stat_prefix: in, cluster: up",
		"tunneling_config: "+mapping(tunneling), joinNonEmpty(fields))
}

// openTunnel asks for a tunnel with net/http's client. Closing the writer half-closes it.
func (c *client) openTunnel(method, authority string, headers ...string) (*http.Response, *io.PipeWriter) {
	c.t.Helper()
	body, writer := io.Pipe()
	req := c.request(method, "", body, headers...)
	req.Host = authority
	resp := must(c.http.Do(req))(c.t)
	c.t.Cleanup(func() {
		_ = writer.Close()
		_ = resp.Body.Close()
	})
	return resp, writer
}

// wantCarried sends text, ends the direction, and checks that exactly that arrives.
func wantCarried(t *testing.T, from io.Writer, end func() error, to io.Reader, text string) {
	t.Helper()
	go func() {
		_, _ = io.WriteString(from, text)
		_ = end()
	}()
	if got, err := io.ReadAll(to); err != nil || string(got) != text {
		t.Fatalf("read %d bytes, %.40q, and %v; want %d bytes, %.40q", len(got), got, err, len(text), text)
	}
}

// wantTunnelOpen sends one byte each way.
func wantTunnelOpen(t *testing.T, a, b io.ReadWriter) {
	t.Helper()
	for range 2 {
		must(a.Write([]byte{1}))(t)
		must(io.ReadFull(b, make([]byte, 1)))(t)
		a, b = b, a
	}
}

func wantAbortPassedOn(t *testing.T, from, to *net.TCPConn) {
	t.Helper()
	_ = from.SetLinger(0)
	_ = from.Close()
	if _, err := io.ReadAll(to); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("the other end read %v, want a reset", err)
	}
}

// tunnelPayload is larger than any window or buffer on the way.
func tunnelPayload() string { return strings.Repeat("0123456789", 300_000) }
