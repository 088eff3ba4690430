package traffic

import (
	"cmp"
	"context"
	"net"
	"net/netip"

	"github.com/sendling/sendling/internal/mesh/report"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/relay"
	"github.com/sendling/sendling/internal/socket"
)

// passage is one client's connection through the proxy, in either direction. It ends with
// one call to fail, relay or answer.
type passage struct {
	mesh   *Mesh
	client netip.AddrPort
	record *report.Connection
	// life is cancelled to cut the connection.
	life message.Lifetime
	// unwatchPolicies is nil unless policies have admitted the connection.
	unwatchPolicies func()
}

func (m *Mesh) begin(entrance string, conn *message.Conn) *passage {
	client := socket.AddrPort(conn.RemoteAddr())
	return &passage{mesh: m, client: client, record: m.reporter.Begin(entrance, client)}
}

// endWith cuts the passage when the listener gives up on conn.
func (p *passage) endWith(conn *message.Conn) (stop func() bool) {
	return context.AfterFunc(conn.Closing, func() { p.life.Cancel(context.Cause(conn.Closing)) })
}

// fail ends a passage that was never open.
func (p *passage) fail(err error) {
	err = cmp.Or(p.life.Err(), err)
	p.end(flagOf(err, report.ConnectFailed), err)
}

// reset is fail for a client that can be told in no other way.
func (p *passage) reset(conn *message.Conn, err error) {
	p.fail(err)
	socket.Reset(conn.Conn)
}

func (p *passage) finish(err error) {
	err = cmp.Or(p.life.Err(), err)
	p.end(flagOf(err, ""), err)
}

func (p *passage) end(flag report.Flag, err error) {
	if p.unwatchPolicies != nil {
		p.unwatchPolicies()
	}
	p.mesh.revocations.forget(&p.life)
	p.life.Cancel(message.ErrExchangeOver)
	p.record.End(flag, err)
}

// relay carries the connection to its end, and closes upstream.
func (p *passage) relay(conn *message.Conn, upstream net.Conn) {
	defer p.finish(nil)
	defer upstream.Close()
	relay.Conns(&p.life, conn.Conn, upstream, p.record.Open())
}

// answer accepts a CONNECT, and takes over upstream.
func (p *passage) answer(req *message.Request, upstream net.Conn) *message.Response {
	// The upload may outlast the response, so a cut goes to upstream as well as to the request.
	cutUpstream := &resetter{upstream}
	for _, victim := range []message.Aborter{&req.Lifetime, cutUpstream} {
		if cause := p.life.Watch(victim); cause != nil {
			victim.Abort(cause)
		}
	}
	resp := relay.Answer(req, upstream, p.record.Open(), func(err error) {
		_ = p.life.Unwatch(cutUpstream)
		p.finish(err)
	})
	resp.Body = &watchedBody{Body: resp.Body, watcher: &p.life, request: &req.Lifetime}
	return resp
}

type resetter struct{ conn net.Conn }

// Abort implements [message.Aborter].
func (r *resetter) Abort(error) { socket.Reset(r.conn) }

// watchedBody lets go of its request before the codec can reuse that.
type watchedBody struct {
	message.Body
	watcher, request *message.Lifetime
}

func (b *watchedBody) Close() {
	_ = b.watcher.Unwatch(b.request)
	b.Body.Close()
}

// originalDestination returns where a redirected client wanted to go.
func originalDestination(conn *message.Conn) (netip.AddrPort, error) {
	if conn.Local != nil {
		if address := socket.AddrPort(conn.Local); address.IsValid() {
			return address, nil
		}
	}
	return netip.AddrPort{}, deny("the connection was not redirected, or its listener lacks original_dst, so it would lead back here")
}
