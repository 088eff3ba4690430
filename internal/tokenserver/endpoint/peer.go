package endpoint

import (
	"crypto/tls"
	"net"
	"strings"

	"github.com/sendling/sendling/internal/tokenserver/identity"
)

// Evidence returns what a connection shows of its peer, before any TLS handshake.
func (e Endpoint) Evidence(conn net.Conn) identity.Evidence {
	if secured, ok := conn.(*tls.Conn); ok {
		conn = secured.NetConn()
	}
	if wrapped, ok := conn.(*counted); ok {
		conn = wrapped.Conn
	}
	shown := identity.Evidence{Listener: e.String()}
	local, ok := conn.(*net.UnixConn)
	if !ok {
		shown.Remote = conn.RemoteAddr().String()
	} else if raw, err := local.SyscallConn(); err == nil {
		// A failure leaves the peer without this identity.
		_ = raw.Control(func(fd uintptr) { shown.Process = peerProcess(fd) })
	}
	return shown
}

// Bearer returns the token among the values of an Authorization header, if there is exactly one.
func Bearer(values []string) string {
	if len(values) != 1 {
		return ""
	}
	if scheme, token, _ := strings.Cut(values[0], " "); strings.EqualFold(scheme, "Bearer") {
		return strings.TrimSpace(token)
	}
	return ""
}
