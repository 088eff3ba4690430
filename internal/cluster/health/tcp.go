package health

import (
	"context"
	"errors"
	"io"
	"net"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/transport"
)

var errClosedEarly = errors.New("the connection closed before the expected bytes came")

type tcpCheck struct {
	tls     transport.Target
	send    []byte
	receive [][]byte
}

func compileTCP(s compile.Scope, cfg *corev3.HealthCheck_TcpHealthCheck, tls transport.Target) *tcpCheck {
	return &tcpCheck{
		tls:     tls,
		send:    compilePayload(s.Field("send"), cfg.GetSend()),
		receive: compilePayloads(s.Field("receive"), cfg.GetReceive()),
	}
}

func (c *tcpCheck) newProbe(target Target) probe { return &tcpProbe{tcpCheck: c, target: target} }

type tcpProbe struct {
	*tcpCheck
	target Target
	conn   net.Conn
}

func (p *tcpProbe) check(ctx context.Context) (result, error) {
	if p.conn != nil && socket.CheckIdle(p.conn) == nil {
		// A kept connection that the endpoint closed just then says nothing of its health.
		if err := p.ask(ctx); err == nil || ctx.Err() != nil {
			return result{verdict: passed}, err
		}
	}
	p.disconnect()
	conn, err := p.target.Dial(ctx, p.target.addresses(), p.tls)
	if err != nil {
		return result{}, err
	}
	p.conn = conn
	return result{verdict: passed}, p.ask(ctx)
}

// ask keeps the connection only if it can serve the next check too.
func (p *tcpProbe) ask(ctx context.Context) error {
	conn := p.conn
	stop := context.AfterFunc(ctx, func() { socket.Reset(conn) })
	err := p.converse()
	// Without both a question and an answer, only a new connection shows anything.
	if intact := stop(); !intact || err != nil || len(p.send) == 0 || len(p.receive) == 0 {
		p.disconnect()
	}
	return err
}

func (p *tcpProbe) converse() error {
	if len(p.send) > 0 {
		if _, err := p.conn.Write(p.send); err != nil {
			return err
		}
	}
	buffer := make([]byte, 1024)
	for wanted := (search{missing: p.receive}); !wanted.done(); {
		n, err := p.conn.Read(buffer)
		wanted.feed(buffer[:n])
		switch {
		case wanted.done():
		case errors.Is(err, io.EOF):
			return errClosedEarly
		case err != nil:
			return err
		}
	}
	return nil
}

func (p *tcpProbe) disconnect() {
	if p.conn != nil {
		_ = p.conn.Close() // the check has its result
		p.conn = nil
	}
}
