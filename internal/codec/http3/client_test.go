package http3

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quic-go/quic-go"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
)

// startScripted gives the client an upstream that does answer with each request.
func startScripted(t *testing.T, opts codec.Options, answer func(conn *quic.Conn, stream *quic.Stream)) (*clientRig, *Conn) {
	silent := codec.DefaultOptions().HTTP3.QUIC
	silent.Keepalive = 0
	dialled, accepted := connect(t, opts.HTTP3.QUIC, silent)
	go func() {
		for {
			stream, err := accepted.quic.AcceptStream(t.Context())
			if err != nil {
				return
			}
			answer(accepted.quic, stream)
		}
	}()
	return startClient(t, dialled, opts), accepted
}

func replying(frames ...[]byte) func(*quic.Conn, *quic.Stream) {
	return func(_ *quic.Conn, stream *quic.Stream) {
		_, _ = stream.Write(slices.Concat(frames...))
		_ = stream.Close()
	}
}

func TestUpstreamFailures(t *testing.T) {
	ok := headers(":status", "200")
	for name, tt := range map[string]struct {
		answer     func(*quic.Conn, *quic.Stream)
		reason     message.ResetReason
		replayable bool
	}{
		"no response":     {replying(), message.ProtocolError, false},
		"no status":       {replying(headers("x", "y")), message.ProtocolError, false},
		"101":             {replying(headers(":status", "101")), message.ProtocolError, false},
		"bad field":       {replying(headers(":status", "200", "x", "a\nb")), message.ProtocolError, false},
		"large headers":   {replying(headers(":status", "200", "x", strings.Repeat("a", 61<<10))), message.ProtocolError, false},
		"short body":      {replying(headers(":status", "200", "content-length", "2"), data("a")), message.ProtocolError, false},
		"body of a 304":   {replying(headers(":status", "304"), data("a")), message.ProtocolError, false},
		"cut in a frame":  {replying(ok, data("ab")[:3]), message.ProtocolError, false},
		"push":            {replying(ok, []byte{framePushPromise, 0}), message.ProtocolError, false},
		"reset":           {func(_ *quic.Conn, s *quic.Stream) { reset(s, codeInternalError) }, message.RemoteReset, false},
		"rejected":        {func(_ *quic.Conn, s *quic.Stream) { reset(s, codeRequestRejected) }, message.RefusedStream, true},
		"connection lost": {func(c *quic.Conn, _ *quic.Stream) { _ = c.CloseWithError(0, "") }, message.ConnectionTerminated, false},
		"left out by GOAWAY": {func(c *quic.Conn, _ *quic.Stream) {
			must(must(c.OpenUniStream()).Write(append([]byte{streamControl, frameSettings, 0}, goAway(0)...)))
		}, message.RefusedStream, true},
	} {
		simulate(t, name, func(t *testing.T) {
			c, _ := startScripted(t, codec.DefaultOptions(), tt.answer)
			_, err := c.fetch(c.newRequest("GET"))
			failure, ok := errors.AsType[*message.UpstreamError](err)
			if !ok {
				t.Fatalf("error = %v", err)
			}
			equal(t, "reason", failure.Reason, tt.reason)
			equal(t, "replayable", failure.Replayable, tt.replayable)
			c.Drain()
			<-c.closed
			equal(t, "streams ended", c.ended.Load(), 1)
		})
	}
}

func TestCredentialsAreNeverIndexed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		blocks := make(chan []byte, 1)
		c, _ := startScripted(t, codec.DefaultOptions(), func(conn *quic.Conn, stream *quic.Stream) {
			_, block, _ := readFrame(stream)
			blocks <- block
			replying(headers(":status", "204"))(conn, stream)
		})
		req := c.newRequest("GET")
		req.AddSecrets = func(path string) string { return path + "?key=secret" }
		req.Header.AddField(message.Field{Name: "authorization", Value: "secret", Secrecy: message.Credential})
		req.Header.AddField(message.Field{Name: "x-key", Value: "secret", Secrecy: message.Credential})
		req.Header.Add("x-plain", "a")
		must(c.fetch(req))

		block := <-blocks
		equal(t, "references to a dynamic table", string(block[:2]), "\x00\x00")
		// The first bits of each line, by RFC 9204: static, 01NT with a static name, or 001N.
		var patterns []byte
		for lines := block[2:]; len(lines) > 0; lines = skipLine(lines) {
			patterns = append(patterns, lines[0]>>4)
		}
		equal(t, ":method, :authority, :scheme, :path and the fields", fmt.Sprintf("%04b", patterns), "[1101 0101 1101 0111 0111 0011 0010]")
	})
}

func TestNeverIndexedFieldsStayThatWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := startClient(t, startServer(t, codec.DefaultOptions(), echo).peer, codec.DefaultOptions())
		req := c.newRequest("GET")
		sent := []message.Field{{Name: "cookie", Value: "a", Secrecy: message.NeverIndexed}, {Name: "x", Value: "b"}, {Name: "y", Secrecy: message.NeverIndexed}}
		for _, field := range sent {
			req.Header.AddField(field)
		}
		resp := must(c.do(req))
		defer resp.Close()
		equal(t, "fields", fmt.Sprint(resp.Header.Fields()), fmt.Sprint(sent))
	})
}

func TestRoomFollowsBothSidesLimits(t *testing.T) {
	one := codec.DefaultOptions()
	one.HTTP3.QUIC.MaxStreams = 1
	for name, opts := range map[string][2]codec.Options{"ours": {one, codec.DefaultOptions()}, "theirs": {codec.DefaultOptions(), one}} {
		simulate(t, name, func(t *testing.T) {
			c := startClient(t, startServer(t, opts[1], echo).peer, opts[0])
			for range 3 {
				equal(t, "room for one", c.Reserve(), true)
				equal(t, "room for two", c.Reserve(), false)
				must(c.RoundTrip(c.newRequest("GET"))).Close()
				time.Sleep(time.Second)
			}
			equal(t, "the owner heard of new room", c.changed.Load() > 0, name == "theirs")
		})
	}
}

func TestClientLifetime(t *testing.T) {
	for name, tt := range map[string]struct {
		limit   func(*codec.Options)
		after   time.Duration
		orderly bool
	}{
		"request count":    {func(o *codec.Options) { o.MaxRequests = 1 }, 0, true},
		"maximum duration": {func(o *codec.Options) { o.MaxDuration = time.Minute }, time.Minute, true},
		"kept alive":       {func(o *codec.Options) { o.HTTP3.QUIC.IdleTimeout = time.Minute }, time.Hour, true},
		"not kept alive":   {func(o *codec.Options) { o.HTTP3.QUIC.IdleTimeout, o.HTTP3.QUIC.Keepalive = time.Minute, 0 }, time.Minute, false},
	} {
		simulate(t, name, func(t *testing.T) {
			opts, start := codec.DefaultOptions(), time.Now()
			tt.limit(&opts)
			c, _ := startScripted(t, opts, replying(headers(":status", "204")))
			must(c.fetch(c.newRequest("GET")))
			equal(t, "closed in order", <-c.closed == nil, tt.orderly)
			equal(t, "time", time.Since(start).Round(time.Second), tt.after)
			equal(t, "room", c.Reserve(), false)
		})
	}
}

func TestUnreadDataIsBoundedByTheWindows(t *testing.T) {
	const window = 20 << 10
	for name, limit := range map[string]func(*codec.QUICOptions){
		"stream":     func(o *codec.QUICOptions) { o.StreamWindow = window },
		"connection": func(o *codec.QUICOptions) { o.ConnectionWindow = window },
	} {
		simulate(t, name, func(t *testing.T) {
			opts := codec.DefaultOptions().HTTP3.QUIC
			limit(&opts)
			dialled, _ := connect(t, codec.DefaultOptions().HTTP3.QUIC, opts)
			stream := must(dialled.quic.OpenStream())
			_ = stream.SetWriteDeadline(time.Now().Add(time.Second))
			sent, _ := stream.Write(make([]byte, 1<<20))
			equal(t, "bytes taken", sent, window)
		})
	}
}

// feed is a body that a test writes as it goes.
type feed struct {
	chunks chan string
	closed chan struct{}
}

func (f feed) Next() ([]byte, error) {
	if chunk, ok := <-f.chunks; ok {
		return []byte(chunk), nil
	}
	return nil, io.EOF
}
func (feed) Ready() bool              { return false }
func (feed) Trailer() *message.Header { return nil }
func (f feed) Close()                 { close(f.closed) }

func TestATunnelStaysOpenAfterOneHalfHasEnded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		received := make(chan string, 1)
		r := startServer(t, codec.DefaultOptions(), func(req *message.Request) (*message.Response, error) {
			go func(body message.Body) {
				defer body.Close()
				received <- string(must(message.ReadAll(body, 100)))
			}(req.Body)
			resp := message.NewResponse(200)
			resp.Body = message.BytesBody([]byte("early"))
			return resp, nil
		})
		c, upload := startClient(t, r.peer, codec.DefaultOptions()), feed{make(chan string), make(chan struct{})}
		req := c.newRequest("CONNECT")
		req.Body = upload
		resp := must(c.do(req))
		equal(t, "what came down", string(must(message.ReadAll(resp.Body, 100))), "early")
		time.Sleep(time.Minute)
		upload.chunks <- "late"
		close(upload.chunks)
		<-upload.closed
		resp.Close()
		c.Drain()
		equal(t, "what went up", <-received, "late")
		equal(t, "the exchange's end", <-r.finished, nil)
	})
}

func TestAnUpgradeNeedsTheUpstreamsConsent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := startClient(t, startServer(t, codec.DefaultOptions(), echo).peer, codec.DefaultOptions())
		req := c.newRequest("GET")
		req.Upgrade = "websocket"
		_, err := c.do(req)
		equal(t, "it was refused here", errors.Is(err, errNoUpgrades), true)
	})
}
