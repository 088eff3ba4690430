package http2

import (
	"errors"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/sendling/sendling/internal/codec/section"
	"github.com/sendling/sendling/internal/message"
)

func TestClientExchange(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := acceptSilently(t)
		req := newRequest(t, "POST", text("abc"))
		req.ContentLength = 3
		for _, name := range []string{"host", "content-length", "transfer-encoding", "te"} {
			req.Header.Add(name, "edited")
		}
		req.Header.AddField(message.Field{Name: "authorization", Value: "secret", Secrecy: message.Credential})
		var hints []string
		req.Interim = func(_ int, h *message.Header) { hints = append(hints, h.Get("link")) }
		done := s.send(req)
		want := []hpack.HeaderField{
			{Name: ":method", Value: "POST"}, {Name: ":authority", Value: "example.test"},
			{Name: ":scheme", Value: "http"}, {Name: ":path", Value: "/"},
			{Name: "authorization", Value: "secret", Sensitive: true}, {Name: "content-length", Value: "3"},
		}
		if got := s.one(http2.FrameHeaders, 1).fields; !slices.Equal(got, want) {
			t.Errorf("fields = %v, want %v", got, want)
		}
		equal(t, "request ended", s.one(http2.FrameData, 1).ends(), true)

		_ = s.WriteSettings()
		s.headers(1, false, ":status", "103", "link", "a")
		s.headers(1, false, ":status", "103", "link", "b")
		s.headers(1, false, ":status", "200", "content-length", "2")
		s.data(1, false, "ok")
		s.headers(1, true, "grpc-message", "spaced ")
		resp := response(t, done)
		defer resp.Close()
		equal(t, "hints", strings.Join(hints, ""), "ab")
		equal(t, "length", resp.ContentLength, 2)
		equal(t, "streams ended", s.owner.ended.Load(), 1)
		s.sock.Close()
		synctest.Wait()
		body, err := readAll(resp.Body)
		equal(t, "body", body, "ok")
		wantErr(t, err, nil)
		equal(t, "trailer", resp.Body.Trailer().Get("grpc-message"), "spaced")
	})
}

func TestClientRefusesMalformedResponses(t *testing.T) {
	head := func(end bool, pairs ...string) func(*rawServer) {
		return func(s *rawServer) { s.headers(1, end, pairs...) }
	}
	for name, send := range map[string]func(*rawServer){
		"no status":       head(true, "a", "b"),
		"short status":    head(true, ":status", "20"),
		"signed status":   head(true, ":status", "+20"),
		"101":             head(false, ":status", "101"),
		"final 1xx":       head(true, ":status", "100"),
		"request's field": head(true, ":status", "200", ":path", "/"),
		"newline":         head(true, ":status", "200", "a", "b\nc"),
		"chunked":         head(false, ":status", "200", "transfer-encoding", "chunked"),
		"missing body":    head(true, ":status", "200", "content-length", "1"),
		"too large":       head(true, ":status", "200", "a", strings.Repeat("x", 61<<10)),
		"DATA first":      func(s *rawServer) { s.data(1, true, "a") },
		"own stream":      func(s *rawServer) { s.headers(2, true, ":status", "200") },
		"long body": func(s *rawServer) {
			s.headers(1, false, ":status", "200", "content-length", "1")
			s.data(1, true, "ab")
		},
		"short body": func(s *rawServer) {
			s.headers(1, false, ":status", "200", "content-length", "3")
			s.data(1, true, "ab")
		},
		"body in 304": func(s *rawServer) { s.headers(1, false, ":status", "304"); s.data(1, true, "ab") },
	} {
		bubble(t, name, func(t *testing.T) {
			s := accept(t)
			done := s.get()
			send(s)
			wantFailure(t, finalError(t, done), message.ProtocolError, false)
			equal(t, "streams ended", s.owner.ended.Load(), 1)
		})
	}
}

// finalError returns the error of RoundTrip, or else of the response's body.
func finalError(t *testing.T, done <-chan result) error {
	t.Helper()
	r := received(t, done)
	if r.err == nil {
		defer r.resp.Close()
		_, r.err = readAll(r.resp.Body)
	}
	return r.err
}

func TestClientJudgesFailures(t *testing.T) {
	refuse := func(s *rawServer) { _ = s.WriteRSTStream(3, http2.ErrCodeRefusedStream) }
	goAway := func(s *rawServer) { _ = s.WriteGoAway(1, http2.ErrCodeNo, nil) }
	hangUp := func(s *rawServer) { s.sock.Close() }
	for name, tt := range map[string]struct {
		method     string
		body       message.Body
		fail       func(*rawServer)
		reason     message.ResetReason
		replayable bool
	}{
		"refused":           {"POST", nil, refuse, message.RefusedStream, true},
		"refused with body": {"POST", text("a"), refuse, message.RefusedStream, false},
		"refused tunnel":    {"CONNECT", text("a"), refuse, message.RefusedStream, true},
		"GOAWAY":            {"POST", nil, goAway, message.RefusedStream, true},
		"GOAWAY with body":  {"POST", text("a"), goAway, message.RefusedStream, false},
		"GOAWAY after 100":  {"POST", text("a"), func(s *rawServer) { s.headers(3, false, ":status", "100"); goAway(s) }, message.ConnectionTerminated, false},
		"reset":             {"GET", nil, func(s *rawServer) { s.cancel(3) }, message.RemoteReset, false},
		"closed on GET":     {"GET", nil, hangUp, message.ConnectionTerminated, true},
		"closed on POST":    {"POST", nil, hangUp, message.ConnectionTerminated, false},
		"closed by us":      {"GET", nil, func(s *rawServer) { s.client.Close() }, message.ConnectionTerminated, false},
		"closed in body":    {"GET", nil, func(s *rawServer) { s.headers(3, false, ":status", "200"); hangUp(s) }, message.ConnectionTerminated, false},
		"NO_ERROR in body": {"GET", nil, func(s *rawServer) {
			s.headers(3, false, ":status", "200")
			_ = s.WriteRSTStream(3, http2.ErrCodeNo)
		}, message.RemoteReset, false},
	} {
		bubble(t, name, func(t *testing.T) {
			s := accept(t)
			s.get()
			s.headers(1, true, ":status", "200")
			synctest.Wait()
			done := s.send(newRequest(t, tt.method, tt.body))
			tt.fail(s)
			wantFailure(t, finalError(t, done), tt.reason, tt.replayable)
			equal(t, "streams ended", s.owner.ended.Load(), 2)
		})
	}
	bubble(t, "closed when new", func(t *testing.T) {
		s := accept(t)
		done := s.get()
		hangUp(s)
		wantFailure(t, finalError(t, done), message.ConnectionTerminated, false)
		wantErr(t, received(t, s.owner.closed), io.ErrUnexpectedEOF)
	})
}

func TestClientFinishesStreamsBelowGoAway(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := accept(t)
		done := s.get()
		s.client.Reserve()
		_ = s.WriteGoAway(maxStreamID, http2.ErrCodeNo, nil)
		synctest.Wait()
		equal(t, "Reserve", s.client.Reserve(), false)
		_, err := s.client.RoundTrip(newRequest(t, "POST", text("a")))
		wantFailure(t, err, message.RefusedStream, true)
		s.headers(1, true, ":status", "200")
		response(t, done).Close()
		pass(time.Second)
		wantErr(t, received(t, s.owner.closed), io.EOF)
	})
}

func TestClientKeepsEarlyResponse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := accept(t)
		done := s.send(newRequest(t, "POST", message.BytesBody(make([]byte, 1<<20))))
		s.headers(1, false, ":status", "413")
		s.data(1, true, "too large")
		_ = s.WriteRSTStream(1, http2.ErrCodeNo)
		wantErr(t, finalError(t, done), nil)
		s.none(http2.FrameRSTStream, 1)
	})
}

func TestClientGivesUp(t *testing.T) {
	cause := errors.New("the test's own")
	for name, tt := range map[string]struct {
		giveUp func(req *message.Request, body *feed)
		want   error
	}{
		"cancelled":  {func(req *message.Request, body *feed) { req.Cancel(cause); body.endWith(io.EOF) }, cause},
		"body fails": {func(_ *message.Request, body *feed) { body.endWith(cause) }, cause},
		"short body": {func(_ *message.Request, body *feed) { body.endWith(io.EOF) }, section.ErrBodyLength},
	} {
		for stage, answered := range map[string]bool{"before the response": false, "within it": true} {
			bubble(t, name+" "+stage, func(t *testing.T) {
				s, body := accept(t), newFeed("a")
				req := newRequest(t, "POST", body)
				req.ContentLength = 2
				done := s.send(req)
				if answered {
					s.headers(1, false, ":status", "200")
					synctest.Wait()
				}
				tt.giveUp(req, body)
				s.wantReset(1, http2.ErrCodeCancel)
				equal(t, "streams ended", s.owner.ended.Load(), 1)
				wantErr(t, finalError(t, done), tt.want)
			})
		}
	}
	bubble(t, "cancelled already", func(t *testing.T) {
		s, req := accept(t), newRequest(t, "GET", nil)
		req.Cancel(cause)
		wantErr(t, finalError(t, s.send(req)), cause)
		s.none(http2.FrameHeaders, 1)
		equal(t, "streams ended", s.owner.ended.Load(), 1)
	})
	bubble(t, "response closed", func(t *testing.T) {
		s := accept(t)
		done := s.get()
		s.headers(1, false, ":status", "200")
		response(t, done).Close()
		equal(t, "streams ended", s.owner.ended.Load(), 1)
		s.wantReset(1, http2.ErrCodeCancel)
	})
}

func TestClientFollowsStreamLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := acceptSilently(t)
		var last <-chan result
		times(streamsBeforeSettings+1, func(uint32) { last = s.get() })
		s.one(http2.FrameHeaders, 2*streamsBeforeSettings-1)
		s.none(http2.FrameHeaders, 2*streamsBeforeSettings+1)
		s.set(http2.SettingMaxConcurrentStreams, streamsBeforeSettings)
		wantFailure(t, finalError(t, last), message.RefusedStream, true)
		equal(t, "Reserve when full", s.client.Reserve(), false)
		s.set(http2.SettingMaxConcurrentStreams, 200)
		synctest.Wait()
		equal(t, "capacity changes", s.owner.changed.Load(), 2)
		s.get()
		s.one(http2.FrameHeaders, 2*streamsBeforeSettings+1)
	})
}

func TestTableSizeChangeComesFirstInTrailers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, body := accept(t), newFeed()
		body.trailer = new(message.Header)
		body.trailer.Add("x-request-id", "1")
		body.trailer.Add("checksum", "c")
		s.send(newRequest(t, "POST", body))
		s.one(http2.FrameHeaders, 1)
		s.set(http2.SettingHeaderTableSize, defaultTableSize/2)
		synctest.Wait()
		body.endWith(io.EOF)
		equal(t, "trailer", s.one(http2.FrameHeaders, 1).field("checksum"), "c")
	})
}
