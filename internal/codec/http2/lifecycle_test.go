package http2

import (
	"io"
	"testing"
	"time"

	"golang.org/x/net/http2"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
)

func (p *peer) answerPing() {
	p.t.Helper()
	_ = p.WritePing(true, [8]byte(p.one(http2.FramePing, 0).data))
}

func TestServerDrains(t *testing.T) {
	for name, confirm := range map[string]func(*rawClient){
		"on the answer to its PING": func(c *rawClient) { c.answerPing() },
		"after the timeout":         func(*rawClient) { pass(5 * time.Second) },
	} {
		bubble(t, name, func(t *testing.T) {
			c := dial(t, swallow)
			c.post(1)
			c.server.Drain()
			c.server.Drain()
			equal(t, "first GOAWAY", c.wantGoAway(http2.ErrCodeNo).value, maxStreamID)
			c.get(3)
			c.wantStatus(3, "200")
			confirm(c)
			equal(t, "second GOAWAY", c.wantGoAway(http2.ErrCodeNo).value, 3)
			c.post(5)
			c.data(5, true, "ignored")
			pass(time.Minute)
			c.data(1, true, "end")
			c.wantStatus(1, "200")
			c.none(http2.FrameHeaders, 5)
			c.none(http2.FrameRSTStream, 5)
			nothingFrom(t, c.served)
			pass(time.Second) // The delayed close.
			wantErr(t, received(t, c.served), nil)
		})
	}
}

func TestServerLimitsItsLife(t *testing.T) {
	bubble(t, "idle", func(t *testing.T) {
		c := dial(t, swallow, func(o *codec.Options) { o.IdleTimeout, o.DelayedClose = time.Minute, 0 })
		c.post(1)
		pass(150 * time.Second)
		c.data(1, true, "end")
		pass(time.Minute - 1)
		c.none(http2.FrameGoAway, 0)
		pass(1)
		c.answerPing()
		wantErr(t, received(t, c.served), nil)
	})
	bubble(t, "silent", func(t *testing.T) {
		c := dialSilently(t, swallow)
		pass(time.Hour + codec.FinalReplyGrace)
		wantErr(t, received(t, c.served), nil)
	})
	bubble(t, "duration", func(t *testing.T) {
		c := dial(t, hang, func(o *codec.Options) { o.MaxDuration = time.Minute })
		c.get(1)
		pass(time.Minute - 1)
		c.none(http2.FrameGoAway, 0)
		pass(1)
		c.wantGoAway(http2.ErrCodeNo)
	})
	bubble(t, "requests", func(t *testing.T) {
		c := dial(t, hello, func(o *codec.Options) { o.MaxRequests = 2 })
		c.get(1)
		c.none(http2.FrameGoAway, 0)
		c.get(3)
		c.wantGoAway(http2.ErrCodeNo)
		c.wantStatus(3, "200")
	})
	bubble(t, "client leaves", func(t *testing.T) {
		c := dial(t, hello)
		c.sock.Close()
		wantErr(t, received(t, c.served), nil)
	})
}

func TestServerTimesOutHeaders(t *testing.T) {
	for details, tt := range map[string]struct{ whole, lastPause time.Duration }{
		"request_header_timeout": {100 * time.Second, 20 * time.Second},
		"stream_idle_timeout":    {0, time.Minute},
	} {
		bubble(t, details, func(t *testing.T) {
			c := dial(t, hello, func(o *codec.Options) { o.RequestHeadersTimeout, o.StreamIdleTimeout = tt.whole, time.Minute })
			pass(10 * time.Minute)
			_ = c.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: []byte{0x82}})
			for range 2 {
				pass(40 * time.Second)
				_ = c.WriteContinuation(1, false, []byte{0x84})
			}
			pass(tt.lastPause - 1)
			c.none(http2.FrameHeaders, 1)
			pass(1)
			c.wantStatus(1, "408")
			equal(t, "details", c.outcome().details, details)
			pass(2 * time.Second)
			wantErr(t, received(t, c.served), nil)
		})
	}
}

func TestKeepalive(t *testing.T) {
	periodic := func(o *codec.Options) {
		o.HTTP2.Keepalive = codec.Keepalive{Interval: 10 * time.Second, Jitter: 0.1, Timeout: 5 * time.Second}
	}
	neglect := func(p *peer) {
		pass(10*time.Second - 1)
		p.none(http2.FramePing, 0)
		pass(time.Second + 1)
		p.answerPing()
		pass(11 * time.Second)
		p.one(http2.FramePing, 0)
		pass(5 * time.Second)
	}
	bubble(t, "server", func(t *testing.T) {
		c := dial(t, hello, periodic)
		neglect(c.peer)
		wantErr(t, received(t, c.served), errKeepalive)
	})
	bubble(t, "client", func(t *testing.T) {
		s := accept(t, periodic)
		done := s.get()
		neglect(s.peer)
		wantFailure(t, received(t, done).err, message.ConnectionTerminated, false)
		wantErr(t, received(t, s.owner.closed), errKeepalive)
	})
	bubble(t, "after a pause", func(t *testing.T) {
		s := accept(t, func(o *codec.Options) {
			o.HTTP2.Keepalive = codec.Keepalive{Timeout: time.Second, IdleInterval: time.Minute}
		})
		s.get()
		s.headers(1, true, ":status", "200")
		pass(time.Minute)
		s.none(http2.FramePing, 0)
		s.get()
		s.one(http2.FramePing, 0)
	})
}

func TestClientLimitsItsLife(t *testing.T) {
	for name, tt := range map[string]struct {
		change option
		reach  func(s *rawServer)
	}{
		"drain":    {func(*codec.Options) {}, func(s *rawServer) { s.client.Drain() }},
		"requests": {func(o *codec.Options) { o.MaxRequests = 1 }, func(*rawServer) {}},
		"duration": {func(o *codec.Options) { o.MaxDuration = time.Minute }, func(*rawServer) { pass(time.Minute) }},
	} {
		bubble(t, name, func(t *testing.T) {
			s := accept(t, tt.change)
			done := s.get()
			tt.reach(s)
			s.none(http2.FrameGoAway, 0)
			equal(t, "Reserve", s.client.Reserve(), false)
			equal(t, "capacity changes", s.owner.changed.Load(), 1)
			s.headers(1, true, ":status", "200")
			response(t, done).Close()
			s.wantGoAway(http2.ErrCodeNo)
			s.sock.Close()
			wantErr(t, received(t, s.owner.closed), nil)
		})
	}
	bubble(t, "idle", func(t *testing.T) {
		s := accept(t)
		pass(time.Hour - 1)
		s.none(http2.FrameGoAway, 0)
		pass(1 + time.Second)
		wantErr(t, received(t, s.owner.closed), nil)
	})
	bubble(t, "stream ids", func(t *testing.T) {
		s := accept(t)
		c := s.client.(*client)
		c.mu.Lock()
		skipped := c.requestsLeft - 1
		c.requestsLeft, c.lastID = 1, uint32(2*skipped-1)
		c.mu.Unlock()
		s.get()
		s.one(http2.FrameHeaders, maxStreamID)
		equal(t, "Reserve", s.client.Reserve(), false)
	})
	bubble(t, "upstream leaves", func(t *testing.T) {
		s := accept(t)
		s.sock.Close()
		wantErr(t, received(t, s.owner.closed), io.EOF)
		equal(t, "capacity changes", s.owner.changed.Load(), 1)
	})
	bubble(t, "closed with a reservation", func(t *testing.T) {
		s := accept(t)
		s.client.Reserve()
		s.client.Close()
		nothingFrom(t, s.owner.closed)
		_, err := s.client.RoundTrip(newRequest(t, "POST", text("a")))
		wantFailure(t, err, message.ConnectionTerminated, true)
		wantErr(t, received(t, s.owner.closed), nil)
		equal(t, "streams ended", s.owner.ended.Load(), 1)
	})
}
