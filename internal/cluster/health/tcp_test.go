package health

import (
	"bytes"
	"context"
	"io"
	"net"
	"sync"
	"testing"

	"pgregory.net/rapid"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/proptest"
	"github.com/sendling/sendling/internal/transport"
)

func serveTCP(t *testing.T, serve func(net.Conn)) net.Addr {
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	listener := listen(t)
	running.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			running.Go(func() {
				defer conn.Close()
				serve(conn)
			})
		}
	})
	return listener.Addr()
}

func TestTCP(t *testing.T) {
	const ping = `send { text: "70696e67" } `
	echo := func(conn net.Conn) { _, _ = io.Copy(conn, conn) }
	for name, c := range map[string]struct {
		fields, timeout string
		serve           func(net.Conn)
		want            verdict
		connections     int32
	}{
		"connect only":    {"", "", echo, passed, 3},
		"send only":       {ping, "", echo, passed, 3},
		"a conversation":  {ping + `receive { binary: "p" } receive { text: "6E67" }`, "", echo, passed, 1},
		"a greeting":      {`receive { binary: "220" }`, "", func(conn net.Conn) { _, _ = io.WriteString(conn, "220 hello"); echo(conn) }, passed, 3},
		"a wrong answer":  {ping + `receive { binary: "pong" }`, "timeout { nanos: 20000000 }", echo, timedOut, 3},
		"an early ending": {`receive { binary: "220" }`, "", func(conn net.Conn) { _, _ = io.WriteString(conn, "22") }, unreachable, 3},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t).compile("tcp_health_check {" + c.fields + "}" + c.timeout)
			check := r.prober(r.target(serveTCP(t, c.serve)))
			for range 3 {
				wantEqual(t, "verdict", check().verdict, c.want)
			}
			wantEqual(t, "connections", r.dials.Load(), c.connections)
		})
	}
}

func TestTCPSendsWithoutExpectingAnAnswer(t *testing.T) {
	received := make(chan []byte, 1)
	r := newRig(t).compile(`tcp_health_check { send { binary: "ping" } }`)
	wantEqual(t, "result", r.prober(r.target(serveTCP(t, func(conn net.Conn) {
		data, _ := io.ReadAll(conn)
		received <- data
	})))(), pass)
	wantEqual(t, "received", string(<-received), "ping")
}

func TestTCPConnectionThatClosedBetweenChecksIsNoFailure(t *testing.T) {
	r := newRig(t).compile(`tcp_health_check { send { binary: "ping" } receive { binary: "ping" } }`)
	check := r.prober(r.target(serveTCP(t, func(conn net.Conn) { _, _ = io.CopyN(conn, conn, 4) })))
	for range 50 {
		wantEqual(t, "result", check(), pass)
	}
}

func TestFailedDial(t *testing.T) {
	for _, kind := range []string{"tcp_health_check {}", `http_health_check { path: "/" }`, "grpc_health_check {}"} {
		r := newRig(t).compile(kind)
		target, failure := r.anyTarget(), &message.UpstreamError{Reason: message.ConnectFailure, Transport: "no route"}
		target.Dial = func(context.Context, []net.Addr, transport.Target) (net.Conn, error) { return nil, failure }
		wantEqual(t, kind, r.prober(target)(), result{verdict: unreachable, reason: failure.Error()})
	}
}

func TestSearchIgnoresHowTheStreamIsCut(t *testing.T) {
	proptest.Check(t, func(t *rapid.T) {
		piece := rapid.SliceOfN(rapid.ByteRange('a', 'b'), 1, 5)
		blocks, chunks := rapid.SliceOfN(piece, 1, 3).Draw(t, "blocks"), rapid.SliceOf(piece).Draw(t, "chunks")
		rest, want := bytes.Join(chunks, nil), true
		for _, block := range blocks {
			if want {
				_, rest, want = bytes.Cut(rest, block)
			}
		}
		s := search{missing: blocks}
		for _, chunk := range chunks {
			s.feed(chunk)
		}
		if s.done() != want {
			t.Errorf("found = %t", s.done())
		}
	})
}
