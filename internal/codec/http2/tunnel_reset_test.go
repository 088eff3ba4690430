package http2

import (
	"io"
	"testing"

	"golang.org/x/net/http2"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
)

func TestServerPassesOnWhatCameBeforeAnOrderlyReset(t *testing.T) {
	// The response stays open until the request is cancelled, as a silent destination's would.
	start := func(t *testing.T) (*rawClient, *message.Request) {
		requests := make(chan *message.Request, 1)
		c := dial(t, func(req *message.Request) (*message.Response, error) {
			silent, ctx := newFeed(), req.Context()
			go func() {
				<-ctx.Done()
				silent.endWith(message.ErrClientReset)
			}()
			requests <- req
			return respond(200, silent)
		})
		c.headers(1, false, connect()...)
		c.wantStatus(1, "200")
		return c, <-requests
	}
	for name, tt := range map[string]struct {
		ended bool
		code  http2.ErrCode
		want  string
		end   error
	}{
		"NO_ERROR":                {false, http2.ErrCodeNo, "last", nil},
		"CANCEL after END_STREAM": {true, http2.ErrCodeCancel, "last", nil},
		"but not CANCEL alone":    {false, http2.ErrCodeCancel, "", message.ErrClientReset},
		"nor CONNECT_ERROR":       {true, http2.ErrCodeConnect, "", message.ErrClientReset},
	} {
		bubble(t, name, func(t *testing.T) {
			c, req := start(t)
			c.data(1, tt.ended, "last")
			_ = c.WriteRSTStream(1, tt.code)
			pass(codec.FinalReplyGrace / 2)
			got, err := readAll(req.Body)
			wantErr(t, err, tt.end)
			equal(t, "body", got, tt.want)
			pass(codec.FinalReplyGrace)
			wantErr(t, c.outcome().err, message.ErrClientReset)
		})
	}
	bubble(t, "unless nobody takes it", func(t *testing.T) {
		c, _ := start(t)
		c.data(1, true, "last")
		c.cancel(1)
		pass(codec.FinalReplyGrace)
		wantErr(t, c.outcome().err, message.ErrClientReset)
	})
}

func TestClientTellsAbortsFromOrderlyResets(t *testing.T) {
	start := func(t *testing.T) (*rawServer, *message.Response) {
		s, body := accept(t), newFeed()
		t.Cleanup(func() { body.endWith(io.EOF) })
		done := s.send(newRequest(t, "CONNECT", body))
		s.one(http2.FrameHeaders, 1)
		s.headers(1, false, ":status", "200")
		return s, response(t, done)
	}
	for code, orderly := range map[http2.ErrCode]bool{http2.ErrCodeNo: true, http2.ErrCodeCancel: true, http2.ErrCodeConnect: false} {
		bubble(t, code.String(), func(t *testing.T) {
			s, resp := start(t)
			defer resp.Close()
			s.data(1, false, "last")
			_ = s.WriteRSTStream(1, code)
			got, err := readAll(resp.Body)
			equal(t, "body", got, "last")
			equal(t, "orderly", err == nil, orderly)
		})
	}
	bubble(t, "its own abort", func(t *testing.T) {
		s, resp := start(t)
		resp.Close()
		s.wantReset(1, http2.ErrCodeConnect)
	})
}

func TestSmallTunnelWritesShareAFrame(t *testing.T) {
	var out outbox
	out.addTunnelData(1, []byte("a"))
	out.addTunnelData(1, []byte("b"))
	out.addTunnelData(3, []byte("c"))
	out.addData(3, nil, true)
	out.addTunnelData(1, []byte("d"))
	equal(t, "frames", string(out.batch.B), "\x00\x00\x02\x00\x00\x00\x00\x00\x01ab"+"\x00\x00\x01\x00\x00\x00\x00\x00\x03c"+
		"\x00\x00\x00\x00\x01\x00\x00\x00\x03"+"\x00\x00\x01\x00\x00\x00\x00\x00\x01d")
	out.addTunnelData(1, make([]byte, maxFrameSize))
	equal(t, "frames after one that would be too large", out.frames, 5)
}
