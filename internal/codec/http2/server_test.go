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

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/codec/section"
	"github.com/sendling/sendling/internal/message"
)

func TestServerParsesRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := dial(t, func(req *message.Request) (*message.Response, error) {
			equal(t, "target", req.Method+" "+req.Scheme+"://"+req.Authority+req.Path, "PUT https://example.test/")
			equal(t, "length", req.ContentLength, 3)
			equal(t, "protocol", req.Info.Protocol, message.HTTP2)
			equal(t, "start", req.Info.Start, time.Now())
			want := []message.Field{
				{Name: "authorization", Value: "secret", Secrecy: message.NeverIndexed},
				{Name: "cookie", Value: "a=1; b=2"},
				{Name: "content-length", Value: "3"},
			}
			if got := req.Header.Fields(); !slices.Equal(got, want) {
				t.Errorf("fields = %v, want %v", got, want)
			}
			return echo(req)
		})
		block := c.encode(request("PUT")...)
		_ = c.encoder.WriteField(hpack.HeaderField{Name: "authorization", Value: "secret", Sensitive: true})
		block = append(block, c.encode("cookie", "a=1", "host", "EXAMPLE.test", "content-length", "3", "cookie", "b=2")...)
		_ = c.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: block, EndHeaders: true, PadLength: 7, Priority: http2.PriorityParam{Weight: 9}})
		_ = c.WriteDataPadded(1, false, []byte("abc"), make([]byte, 5))
		c.wantStatus(1, "200")
		body, _ := c.body(1)
		equal(t, "body before the request ends", body, "abc")
		c.headers(1, true, "checksum", "7")
		equal(t, "trailer", c.one(http2.FrameHeaders, 1).field("checksum"), "7")
		equal(t, "outcome", c.outcome(), outcome{status: 200, received: 3, sent: 3, ended: true})
	})
}

func TestServerResetsMalformedRequests(t *testing.T) {
	with := func(name, value string) []string {
		pairs := request("GET")
		pairs[slices.Index(pairs, name)+1] = value
		return pairs
	}
	for name, pairs := range map[string][]string{
		"upper case":              request("GET", "X-A", "b"),
		"empty name":              request("GET", "", "b"),
		"colon in name":           request("GET", "a:b", "c"),
		"newline in value":        request("GET", "a", "b\r\nc: d"),
		"NUL in value":            request("GET", "a", "b\x00"),
		"leading space":           request("GET", "a", " b"),
		"trailing tab":            request("GET", "a", "b\t"),
		"connection":              request("GET", "connection", "close"),
		"transfer-encoding":       request("GET", "transfer-encoding", "chunked"),
		"upgrade":                 request("GET", "upgrade", "h2c"),
		"te":                      request("GET", "te", "gzip"),
		"signed length":           request("GET", "content-length", "+0"),
		"two lengths":             request("GET", "content-length", "0", "content-length", "0"),
		"length without body":     request("GET", "content-length", "1"),
		"other host":              request("GET", "host", "other.test"),
		"two hosts":               request("GET", "host", "example.test", "host", "example.test"),
		"repeated pseudo-header":  request("GET", ":path", "/"),
		"unknown pseudo-header":   request("GET", ":colour", "red"),
		"status":                  request("GET", ":status", "200"),
		"protocol without method": request("GET", ":protocol", "websocket"),
		"extended CONNECT is off": request("CONNECT", ":protocol", "websocket"),
		"CONNECT with path":       request("CONNECT"),
		"CONNECT without target":  {":method", "CONNECT"},
		"late pseudo-header":      {":method", "GET", ":scheme", "https", "a", "b", ":path", "/"},
		"no method":               request("GET")[2:],
		"no path":                 request("GET")[:6],
		"space in method":         with(":method", "GET / HTTP/1.1"),
		"space in path":           with(":path", "/ HTTP/1.1"),
		"absolute path":           with(":path", "http://other.test/"),
		"empty path":              with(":path", ""),
		"asterisk":                with(":path", "*"),
		"userinfo":                with(":authority", "me@example.test"),
		"slash in authority":      with(":authority", "example.test/a"),
		"URL as scheme":           with(":scheme", "https://other.test/?"),
	} {
		bubble(t, name, func(t *testing.T) {
			c := dial(t, hello)
			c.headers(1, true, pairs...)
			c.wantReset(1, http2.ErrCodeProtocol)
			c.none(http2.FrameHeaders, 1)
			got := c.outcome()
			if _, ok := errors.AsType[*codec.BadRequest](got.err); !ok || got.status != 400 {
				t.Errorf("outcome = %+v, want a rejection", got)
			}
			c.get(3)
			c.wantStatus(3, "200")
		})
	}
}

func TestServerRepliesToRejectedRequests(t *testing.T) {
	for name, tt := range map[string]struct {
		pairs  []string
		status string
	}{
		"too large":    {request("GET", "a", strings.Repeat("x", 100<<10)), "431"},
		"too many":     {request("GET", slices.Repeat([]string{"a", "b"}, 101)...), "431"},
		"table bomb":   {request("GET", slices.Repeat([]string{"cookie", strings.Repeat("x", 3000)}, 5000)...), "431"},
		"without host": {[]string{":method", "GET", ":scheme", "https", ":path", "/"}, "400"},
	} {
		bubble(t, name, func(t *testing.T) {
			c := dial(t, func(req *message.Request) (*message.Response, error) {
				return respond(200, text(req.Header.Get("learnt")))
			})
			c.headers(1, true, append(tt.pairs, "learnt", "past the limit")...)
			c.wantStatus(1, tt.status)
			c.headers(3, true, request("GET", "learnt", "past the limit")...)
			body, _ := c.body(3)
			equal(t, "indexed field", body, "past the limit")
		})
	}
}

func TestServerCancelsOnBreachInBody(t *testing.T) {
	for name, tt := range map[string]struct {
		send func(c *rawClient)
		code http2.ErrCode
	}{
		"long body":           {func(c *rawClient) { c.data(1, false, "abc") }, http2.ErrCodeProtocol},
		"short body":          {func(c *rawClient) { c.data(1, true, "a") }, http2.ErrCodeProtocol},
		"early trailers":      {func(c *rawClient) { c.headers(1, true, "a", "b") }, http2.ErrCodeProtocol},
		"open trailers":       {func(c *rawClient) { c.data(1, false, "ab"); c.headers(1, false, "a", "b") }, http2.ErrCodeProtocol},
		"pseudo in trailers":  {func(c *rawClient) { c.data(1, false, "ab"); c.headers(1, true, ":path", "/") }, http2.ErrCodeProtocol},
		"newline in trailers": {func(c *rawClient) { c.data(1, false, "ab"); c.headers(1, true, "a", "\n") }, http2.ErrCodeProtocol},
		"no credit":           {func(c *rawClient) { _ = c.WriteWindowUpdate(1, 0) }, http2.ErrCodeProtocol},
		"too much credit":     {func(c *rawClient) { _ = c.WriteWindowUpdate(1, maxWindow) }, http2.ErrCodeFlowControl},
	} {
		bubble(t, name, func(t *testing.T) {
			c := dial(t, swallow)
			c.headers(1, false, request("POST", "content-length", "2")...)
			tt.send(c)
			c.wantReset(1, tt.code)
			got := c.outcome()
			if _, ok := errors.AsType[*codec.BadRequest](got.err); !ok || !errors.Is(got.cause, got.err) {
				t.Errorf("outcome = %+v, want a BadRequest as error and cause", got)
			}
			// These may have crossed the reset.
			c.data(1, false, "late")
			c.headers(1, true, "late", "too")
			c.none(http2.FrameRSTStream, 1)
			c.none(http2.FrameGoAway, 0)
		})
	}
}

func TestServerFramesResponses(t *testing.T) {
	const unknown = message.UnknownLength
	for name, tt := range map[string]struct {
		method       string
		status       int
		length       int64
		body         string
		wantLength   string
		wantBody     string
		endOnHeaders bool
		wantErr      error
	}{
		"declared":     {"GET", 200, 2, "ab", "2", "ab", false, nil},
		"undeclared":   {"GET", 200, unknown, "ab", "", "ab", false, nil},
		"no body":      {"GET", 200, unknown, "", "", "", true, nil},
		"HEAD":         {"HEAD", 200, 2, "ab", "2", "", true, nil},
		"no content":   {"GET", 204, 0, "ab", "", "", true, nil},
		"not modified": {"GET", 304, 9, "", "9", "", true, nil},
		"too long":     {method: "GET", status: 200, length: 1, body: "ab", wantErr: section.ErrBodyLength},
		"too short":    {method: "GET", status: 200, length: 3, body: "ab", wantErr: section.ErrBodyLength},
		"missing":      {method: "GET", status: 200, length: 3, wantErr: section.ErrBodyLength},
		"unasked 101":  {method: "GET", status: 101, wantErr: section.ErrBadStatus},
	} {
		bubble(t, name, func(t *testing.T) {
			c := dial(t, func(*message.Request) (*message.Response, error) {
				resp := message.NewResponse(tt.status)
				resp.Header.Add("content-length", "99")
				resp.Header.Add("connection", "close")
				if resp.ContentLength = tt.length; tt.body != "" {
					resp.Body = text(tt.body)
				}
				return resp, nil
			})
			c.headers(1, true, request(tt.method)...)
			wantErr(t, c.outcome().err, tt.wantErr)
			body, ended := c.body(1)
			equal(t, "body", body, tt.wantBody)
			if tt.wantErr != nil {
				equal(t, "ended", ended, false)
				c.wantReset(1, http2.ErrCodeInternal)
				return
			}
			head := c.one(http2.FrameHeaders, 1)
			equal(t, "content-length", head.field("content-length"), tt.wantLength)
			equal(t, "connection", head.field("connection"), "")
			equal(t, "END_STREAM on HEADERS", head.ends(), tt.endOnHeaders)
			equal(t, "END_STREAM on DATA", ended, !tt.endOnHeaders)
		})
	}
}

func TestServerKeepsFieldsOutOfTheTable(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		id := strings.Repeat("i", 300)
		c := dial(t, func(*message.Request) (*message.Response, error) {
			resp := message.NewResponse(200)
			resp.Header.AddField(message.Field{Name: "token", Value: "secret", Secrecy: message.Credential})
			resp.Header.Add("x-request-id", id)
			return resp, nil
		})
		c.get(1)
		c.get(3)
		first, second := c.wantStatus(1, "200"), c.wantStatus(3, "200")
		equal(t, "second block's size", second.Length, first.Length)
		equal(t, "credential", second.fields[1], hpack.HeaderField{Name: "token", Value: "secret", Sensitive: true})
		equal(t, "request id", second.fields[2], hpack.HeaderField{Name: "x-request-id", Value: id})
	})
}

func TestServerResetsWhenBodyFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cause := &message.UpstreamError{Reason: message.ConnectionTerminated, Err: io.EOF}
		body := newFeed("partial").endWith(cause)
		c := dial(t, func(*message.Request) (*message.Response, error) { return respond(200, body) })
		c.get(1)
		got, ended := c.body(1)
		equal(t, "body", got, "partial")
		equal(t, "ended", ended, false)
		c.wantReset(1, http2.ErrCodeInternal)
		wantErr(t, c.outcome().err, cause)
		equal(t, "body closed", body.closed.Load(), true)
	})
}

func TestServerAnswersEarly(t *testing.T) {
	start := func(t *testing.T) *rawClient {
		c := dial(t, hello)
		c.post(1)
		c.wantStatus(1, "200")
		wantErr(t, c.outcome().err, nil)
		return c
	}
	bubble(t, "request ends", func(t *testing.T) {
		c := start(t)
		c.data(1, true, "rest")
		pass(time.Minute)
		c.none(http2.FrameRSTStream, 1)
	})
	bubble(t, "request stays open", func(t *testing.T) {
		c := start(t)
		pass(earlyReplyWait)
		c.wantReset(1, http2.ErrCodeNo)
	})
	bubble(t, "request goes on", func(t *testing.T) {
		c := start(t)
		c.fill(1, 2*earlyReplyBytes)
		c.wantReset(1, http2.ErrCodeNo)
	})
}

func TestServerInterruptsBlockedExchanges(t *testing.T) {
	blockers := map[string]message.HandlerFunc{"handler": hang, "read": swallow, "write": hello}
	for name, handle := range blockers {
		for cause, interrupt := range map[error]func(*rawClient){
			message.ErrClientReset:  func(c *rawClient) { c.cancel(1) },
			message.ErrClientClosed: func(c *rawClient) { c.sock.Close() },
			message.IdleTimeout:     func(*rawClient) { pass(time.Minute) },
		} {
			bubble(t, name+"/"+cause.Error(), func(t *testing.T) {
				c := dial(t, func(req *message.Request) (*message.Response, error) {
					req.SetIdleTimeout(time.Minute, req.Info.Start)
					return handle(req)
				})
				c.set(http2.SettingInitialWindowSize, 0)
				c.post(1)
				nothingFrom(t, c.finished)
				interrupt(c)
				got := c.outcome()
				wantErr(t, got.err, cause)
				wantErr(t, got.cause, cause)
			})
		}
	}
}

func TestServerSendsReplyToTimeout(t *testing.T) {
	start := func(t *testing.T) *rawClient {
		c := dial(t, func(req *message.Request) (*message.Response, error) {
			req.SetDeadline(message.RouteTimeout, time.Now().Add(time.Second))
			<-req.Context().Done()
			return message.LocalReply(req, 504, "late", ""), nil
		})
		c.set(http2.SettingInitialWindowSize, 0)
		c.get(1)
		pass(time.Second + codec.FinalReplyGrace - 1)
		c.wantStatus(1, "504")
		return c
	}
	bubble(t, "taken", func(t *testing.T) {
		c := start(t)
		_ = c.WriteWindowUpdate(1, 10)
		body, _ := c.body(1)
		equal(t, "body", body, "late")
		wantErr(t, c.outcome().err, nil)
	})
	bubble(t, "left", func(t *testing.T) {
		c := start(t)
		pass(1)
		c.wantReset(1, http2.ErrCodeInternal)
		wantErr(t, c.outcome().err, message.RouteTimeout)
	})
}

func TestProgressPutsOffIdleTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := dial(t, func(req *message.Request) (*message.Response, error) {
			req.SetIdleTimeout(time.Minute, req.Info.Start)
			if _, err := readAll(req.Body); err != nil {
				return nil, err
			}
			return hello(req)
		})
		c.set(http2.SettingInitialWindowSize, 0)
		c.post(1)
		for i := range 3 {
			pass(40 * time.Second)
			c.data(1, i == 2, "x")
		}
		for range len("hello") {
			pass(40 * time.Second)
			_ = c.WriteWindowUpdate(1, 1)
		}
		equal(t, "outcome", c.outcome(), outcome{status: 200, received: 3, sent: 5, ended: true})
	})
}
