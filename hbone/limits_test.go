package hbone_test

import (
	"bufio"
	"context"
	"crypto/tls"
	"io"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/net/http2"

	"github.com/sendling/sendling/hbone"
)

func TestAPanicInAuthorizeRefusesOnlyItsTunnel(t *testing.T) {
	var calls atomic.Int32
	l := listenAndEcho(t, hbone.ListenConfig{Trust: trust(orders, cart), Authorize: func(context.Context, *hbone.Request) error {
		if calls.Add(1) == 2 {
			panic("broken")
		}
		return nil
	}})
	d := dialer(t, l.Addr(), trust(cart, orders))
	open := dial(t, d)
	_ = wantDialError(t, d, "503")
	wantEcho(t, open)
}

func TestAFloodEndsOnlyItsConnection(t *testing.T) {
	l := listenAndEcho(t, hbone.ListenConfig{Trust: trust(orders, cart)})
	open := dial(t, dialer(t, l.Addr(), trust(cart, orders)))
	conn := must(tls.Dial("tcp", l.Addr().String(), &tls.Config{
		Certificates: []tls.Certificate{*issue(meshCA, cart)}, NextProtos: []string{"h2"}, InsecureSkipVerify: true,
	}))
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(time.Minute))
	out := bufio.NewWriterSize(conn, 1<<20)
	frames := http2.NewFramer(out, conn)
	_, _ = io.WriteString(out, http2.ClientPreface)
	_ = frames.WriteSettings()
	_ = frames.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: []byte{0x82}})
	for range 200 {
		_ = frames.WriteContinuation(1, false, []byte{0x82})
	}
	wantErr(t, out.Flush(), nil)
	var last *http2.GoAwayFrame
	for last == nil {
		last, _ = must(frames.ReadFrame()).(*http2.GoAwayFrame)
	}
	equal(t, "the code", last.ErrCode, http2.ErrCodeEnhanceYourCalm)
	wantEcho(t, open)
}
