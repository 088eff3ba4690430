package http2

import (
	"cmp"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/net/http2"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/codec/section"
	"github.com/sendling/sendling/internal/message"
)

func TestServerTunnelOutlastsItsResponse(t *testing.T) {
	start := func(t *testing.T) (*rawClient, message.Body) {
		bodies := make(chan message.Body, 1)
		c := dial(t, func(req *message.Request) (*message.Response, error) {
			bodies <- req.Body
			return hello(req)
		})
		c.headers(1, false, connect()...)
		_, ended := c.body(1)
		equal(t, "response ended", ended, true)
		pass(time.Minute)
		c.none(http2.FrameRSTStream, 1)
		nothingFrom(t, c.finished)
		return c, <-bodies
	}
	bubble(t, "until its last bytes are passed on", func(t *testing.T) {
		c, body := start(t)
		c.data(1, true, "last")
		c.sock.Close()
		nothingFrom(t, c.finished)
		chunk, err := body.Next()
		equal(t, "chunk", string(chunk), "last")
		wantErr(t, err, nil)
		equal(t, "ready before a flush", body.Ready(), false)
		nothingFrom(t, c.finished)
		_, err = body.Next()
		wantErr(t, err, io.EOF)
		nothingFrom(t, c.finished)
		body.Close()
		wantErr(t, c.outcome().err, nil)
	})
	bubble(t, "but not for a consumer that never closes", func(t *testing.T) {
		c, _ := start(t)
		c.data(1, true, "")
		pass(codec.FinalReplyGrace)
		wantErr(t, c.outcome().err, nil)
	})
	bubble(t, "until a reset", func(t *testing.T) {
		c, body := start(t)
		c.cancel(1)
		wantErr(t, c.outcome().err, message.ErrClientReset)
		_, err := body.Next()
		wantErr(t, err, message.ErrClientReset)
	})
	bubble(t, "until its consumer gives up", func(t *testing.T) {
		c, body := start(t)
		body.Close()
		wantErr(t, c.outcome().err, nil)
		pass(earlyReplyWait)
		c.wantReset(1, http2.ErrCodeNo)
	})
	bubble(t, "but not its connection by long", func(t *testing.T) {
		c, _ := start(t)
		c.data(1, true, "never read")
		c.sock.Close()
		pass(codec.FinalReplyGrace)
		wantErr(t, c.outcome().err, message.ErrClientClosed)
	})
}

func TestServerTranslatesExtendedConnect(t *testing.T) {
	for name, tt := range map[string]struct {
		key                    string
		status                 int
		wantStatus, wantAccept string
	}{
		"our key":      {"", 101, "200", ""},
		"client's key": {"theirs", 101, "200", "accepted"},
		"refused":      {"", 403, "403", ""},
		"ignored":      {"", 200, "502", ""},
	} {
		bubble(t, name, func(t *testing.T) {
			c := dial(t, func(req *message.Request) (*message.Response, error) {
				equal(t, "request", req.Method+" "+req.Upgrade, "GET websocket")
				equal(t, "fields", req.Header.Get("connection")+" "+req.Header.Get("upgrade"), "upgrade websocket")
				key, _ := req.Header.Joined(section.WebSocketKey)
				equal(t, "key's length", len(key), cmp.Or(len(tt.key), 24))
				resp, _ := respond(tt.status, req.Body)
				resp.Header.Add(section.WebSocketAccept, "accepted")
				return resp, nil
			}, allowConnect)
			equal(t, "advertised", c.settings[http2.SettingEnableConnectProtocol], 1)
			pairs := request("CONNECT", ":protocol", "websocket")
			if tt.key != "" {
				pairs = append(pairs, section.WebSocketKey, tt.key)
			}
			c.headers(1, false, pairs...)
			equal(t, "accept", c.wantStatus(1, tt.wantStatus).field(section.WebSocketAccept), tt.wantAccept)
		})
	}
	bubble(t, "off", func(t *testing.T) {
		equal(t, "advertised", dial(t, hello).settings[http2.SettingEnableConnectProtocol], 0)
	})
}

func TestClientTranslatesUpgrade(t *testing.T) {
	start := func(t *testing.T) (*rawServer, <-chan result) {
		s := acceptSilently(t)
		req := newRequest(t, "GET", text("frames"))
		req.Upgrade = "websocket"
		section.AddUpgradeFields(&req.Header, "websocket")
		req.Header.Add(section.WebSocketKey, "dGhlIHNhbXBsZSBub25jZQ==") // The example in RFC 6455.
		done := s.send(req)
		s.none(http2.FrameHeaders, 1)
		return s, done
	}
	bubble(t, "accepted", func(t *testing.T) {
		s, done := start(t)
		s.set(http2.SettingEnableConnectProtocol, 1)
		head := s.one(http2.FrameHeaders, 1)
		equal(t, "request", head.field(":method")+" "+head.field(":protocol")+" "+head.field(":path"), "CONNECT websocket /")
		equal(t, "HTTP/1 fields", head.field("upgrade")+head.field("connection"), "")
		s.none(http2.FrameData, 1)
		s.headers(1, false, ":status", "200")
		resp := response(t, done)
		defer resp.Close()
		equal(t, "status", resp.Status, 101)
		equal(t, "accept", resp.Header.Get(section.WebSocketAccept), "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=")
		body, _ := s.body(1)
		equal(t, "sent", body, "frames")
	})
	bubble(t, "refused", func(t *testing.T) {
		s, done := start(t)
		s.set(http2.SettingEnableConnectProtocol, 1)
		s.catchUp()
		s.headers(1, true, ":status", "403")
		equal(t, "status", response(t, done).Status, 403)
		s.none(http2.FrameData, 1)
		s.wantReset(1, http2.ErrCodeCancel)
	})
	bubble(t, "not offered", func(t *testing.T) {
		s, done := start(t)
		_ = s.WriteSettings()
		wantFailure(t, received(t, done).err, message.LocalStreamReset, false)
		equal(t, "streams ended", s.owner.ended.Load(), 1)
	})
}

func TestClientTunnelOutlastsItsResponse(t *testing.T) {
	start := func(t *testing.T) (*rawServer, *feed, *message.Response) {
		s, body := accept(t), newFeed()
		done := s.send(newRequest(t, "CONNECT", body))
		equal(t, "pseudo-headers", len(s.one(http2.FrameHeaders, 1).fields), 2)
		s.headers(1, true, ":status", "200")
		resp := response(t, done)
		_, err := resp.Body.Next()
		wantErr(t, err, io.EOF)
		pass(time.Minute)
		body.chunks <- "more"
		got, _ := s.body(1)
		equal(t, "sent after the response", got, "more")
		return s, body, resp
	}
	bubble(t, "ends just after Close", func(t *testing.T) {
		s, body, resp := start(t)
		resp.Close()
		body.endWith(io.EOF)
		_, ended := s.body(1)
		equal(t, "ended", ended, true)
		equal(t, "request's body closed", body.closed.Load(), true)
		pass(time.Minute)
		s.none(http2.FrameRSTStream, 1)
		equal(t, "streams ended", s.owner.ended.Load(), 1)
	})
	bubble(t, "never ends", func(t *testing.T) {
		s, body, resp := start(t)
		defer body.endWith(io.EOF)
		resp.Close()
		pass(codec.FinalReplyGrace)
		s.wantReset(1, http2.ErrCodeCancel)
		equal(t, "streams ended", s.owner.ended.Load(), 1)
	})
	bubble(t, "is reset", func(t *testing.T) {
		s, body, resp := start(t)
		defer resp.Close()
		s.cancel(1)
		synctest.Wait()
		body.chunks <- "lost"
		synctest.Wait()
		equal(t, "request's body closed", body.closed.Load(), true)
	})
}
