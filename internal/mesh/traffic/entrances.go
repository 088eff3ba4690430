package traffic

import (
	"errors"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/sendling/sendling/internal/mesh/socks5"
	"github.com/sendling/sendling/internal/message"
)

const socksHandshakeTimeout = 10 * time.Second

// Outbound is the filter for the workload's redirected connections.
type Outbound struct{ Mesh *Mesh }

// Serve implements [message.NetworkFilter].
func (f Outbound) Serve(conn *message.Conn, _ message.ConnHandler) {
	p := f.Mesh.begin("redirect", conn)
	defer p.endWith(conn)()
	address, err := originalDestination(conn)
	if err != nil {
		p.reset(conn, err)
		return
	}
	upstream, err := p.connect(p.life.Context(), addressTarget(address))
	if err != nil {
		p.reset(conn, err)
		return
	}
	p.relay(conn, upstream)
}

// SOCKS5 is the filter for the workload's SOCKS5 connections.
type SOCKS5 struct{ Mesh *Mesh }

// Serve implements [message.NetworkFilter].
func (f SOCKS5) Serve(conn *message.Conn, _ message.ConnHandler) {
	p := f.Mesh.begin("socks5", conn)
	defer p.endWith(conn)()
	_ = conn.SetReadDeadline(time.Now().Add(socksHandshakeTimeout))
	host, port, err := socks5.Accept(conn)
	if err != nil {
		p.fail(err)
		return
	}
	_ = conn.SetReadDeadline(time.Time{})
	var upstream net.Conn
	to, err := parseTarget(host, port)
	if err == nil {
		upstream, err = p.connect(p.life.Context(), to)
	}
	if err != nil {
		p.fail(err)
		_ = socks5.Answer(conn, socksReply(err))
		return
	}
	if err := socks5.Answer(conn, socks5.Succeeded); err != nil {
		p.life.Cancel(err)
	}
	p.relay(conn, upstream)
}

// HTTPConnect is the filter for the workload's CONNECT requests.
type HTTPConnect struct{ Mesh *Mesh }

var errNotConnect = errors.New("only CONNECT to host:port is served here")

// RoundTrip implements [message.Filter].
func (f HTTPConnect) RoundTrip(req *message.Request, _ message.Handler) (*message.Response, error) {
	p := f.Mesh.begin("connect", req.Info.Conn)
	if !isPlainConnect(req) {
		p.fail(errNotConnect)
		resp := refusal(req, http.StatusMethodNotAllowed, errNotConnect.Error()+"\n")
		resp.Header.Add("allow", http.MethodConnect)
		return resp, nil
	}
	var upstream net.Conn
	to, err := parseAuthority(req.Authority)
	if err == nil {
		upstream, err = p.connect(req.Context(), to)
	}
	if err != nil {
		p.fail(err)
		return refusal(req, connectStatus(err), err.Error()+"\n"), nil
	}
	return p.answer(req, upstream), nil
}

func isPlainConnect(req *message.Request) bool {
	return req.Method == http.MethodConnect && req.Path == ""
}

func parseAuthority(authority string) (target, error) {
	host, portText, err := net.SplitHostPort(authority)
	port, portErr := strconv.ParseUint(portText, 10, 16)
	if err != nil || portErr != nil {
		return target{}, errBadTarget
	}
	return parseTarget(host, uint16(port))
}
