package http1

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
)

const (
	post    = "POST / HTTP/1.1\r\nHost: a\r\n"
	chunked = post + "Transfer-Encoding: chunked\r\n\r\n"
)

var refusals = []struct {
	name, request string
	status        int
	details       string
}{
	{"length and chunked", post + "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", 400, "http1.content_length_and_chunked_not_allowed"},
	{"zero length and chunked", post + "Transfer-Encoding: chunked\r\nContent-Length: 0\r\n\r\n", 400, "http1.content_length_and_chunked_not_allowed"},
	{"differing lengths", post + "Content-Length: 1\r\nContent-Length: 2\r\n\r\n", 400, "http1.codec_error"},
	{"list of lengths", post + "Content-Length: 1, 1\r\n\r\n", 400, "http1.codec_error"},
	{"signed length", post + "Content-Length: +1\r\n\r\n", 400, "http1.codec_error"},
	{"empty length", post + "Content-Length:\r\n\r\n", 400, "http1.codec_error"},
	{"overflowing length", post + "Content-Length: 9223372036854775808\r\n\r\n", 400, "http1.codec_error"},
	{"other coding", post + "Transfer-Encoding: gzip, chunked\r\n\r\n", 501, "http1.invalid_transfer_encoding"},
	{"empty coding", post + "Transfer-Encoding:\r\n\r\n", 501, "http1.invalid_transfer_encoding"},
	{"chunked twice", post + "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked\r\n\r\n", 501, "http1.invalid_transfer_encoding"},
	{"chunked with a Kelvin sign", post + "Transfer-Encoding: chun\u212aed\r\n\r\n", 501, "http1.invalid_transfer_encoding"},
	{"chunked in 1.0", "POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n", 400, "http1.transfer_encoding_not_allowed"},
	{"repeated host", post + "Host: a\r\n\r\n", 400, "http.invalid_authority"},
	{"invalid host", "GET / HTTP/1.1\r\nHost: a/b\r\n\r\n", 400, "http.invalid_authority"},
	{"space before colon", post + "X : y\r\n\r\n", 400, "http1.codec_error"},
	{"obs-fold", post + "X: y\r\n z: 1\r\n\r\n", 400, "http1.codec_error"},
	{"no colon", post + "X\r\n\r\n", 400, "http1.codec_error"},
	{"no name", post + ": y\r\n\r\n", 400, "http1.codec_error"},
	{"bare LF", post + "X: y\nZ: 1\r\n\r\n", 400, "http1.codec_error"},
	{"bare LF at the end", post + "\n", 400, "http1.codec_error"},
	{"bare CR", post + "X: y\rZ: 1\r\n\r\n", 400, "http1.invalid_characters"},
	{"NUL", post + "X: \x00\r\n\r\n", 400, "http1.invalid_characters"},
	{"DEL", post + "X: \x7f\r\n\r\n", 400, "http1.invalid_characters"},
	{"control in target", "GET /\x01 HTTP/1.1\r\n\r\n", 400, "http1.codec_error"},
	{"space in target", "GET /a b HTTP/1.1\r\n\r\n", 400, "http1.codec_error"},
	{"two spaces", "GET  / HTTP/1.1\r\n\r\n", 400, "http1.codec_error"},
	{"unknown method", "FETCH / HTTP/1.1\r\n\r\n", 400, "http1.codec_error"},
	{"unknown version", "GET / HTTP/1.2\r\n\r\n", 400, "http1.codec_error"},
	{"TLS", "\x16\x03\x01", 400, "http1.codec_error"},
	{"star without OPTIONS", "GET * HTTP/1.1\r\n\r\n", 400, "http1.invalid_url"},
	{"userinfo", "GET http://u@a/ HTTP/1.1\r\n\r\n", 400, "http1.invalid_url"},
	{"other scheme", "GET ftp://a/ HTTP/1.1\r\n\r\n", 400, "http1.invalid_scheme"},
	{"CONNECT without a port", "CONNECT a HTTP/1.1\r\n\r\n", 400, "http1.invalid_url"},
	{"CONNECT with a length", "CONNECT a:1 HTTP/1.1\r\nContent-Length: 1\r\n\r\n", 400, "http1.body_disallowed"},
	{"CONNECT with chunks", "CONNECT a:1 HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n", 501, "http1.invalid_transfer_encoding"},
	{"chunk size with a prefix", chunked + "0x1\r\na\r\n", 400, "http1.codec_error"},
	{"negative chunk size", chunked + "-1\r\n", 400, "http1.codec_error"},
	{"padded chunk size", chunked + "1 \r\na\r\n", 400, "http1.codec_error"},
	{"overflowing chunk size", chunked + "10000000000000001\r\na\r\n", 400, "http1.codec_error"},
	{"bare LF after chunk size", chunked + "1\na\r\n", 400, "http1.codec_error"},
	{"bare CR in extension", chunked + "1;a\rb\r\na\r\n", 400, "http1.codec_error"},
	{"overlong chunk", chunked + "1\r\nabc0\r\n\r\n", 400, "http1.codec_error"},
	{"bad trailer", chunked + "0\r\nx y\r\n\r\n", 400, "http1.codec_error"},
	{"too many trailers", chunked + "0\r\n" + strings.Repeat("x:\r\n", 101) + "\r\n", 431, "http1.too_many_headers"},
	{"too many fields", post + strings.Repeat("x:\r\n", 100) + "\r\n", 431, "http1.too_many_headers"},
	{"too large", post + "X: " + strings.Repeat("y", 60<<10), 431, "http1.headers_too_large"},
}

func TestServerRefuses(t *testing.T) {
	bodies := map[int]string{400: "Bad Request", 431: "Request Header Fields Too Large", 501: "Not Implemented"}
	for _, tt := range refusals {
		t.Run(tt.name, func(t *testing.T) {
			s := serve(t, overTCP, func(req *message.Request) (*message.Response, error) {
				t.Error("the request was forwarded")
				return sayOK(req)
			}, withHTTP10)
			s.send(tt.request + get)
			resp, body := s.response()
			equal(t, "status", resp.StatusCode, tt.status)
			equal(t, "body", body, bodies[tt.status])
			equal(t, "details", receive(t, s.finished).details, tt.details)
			equal(t, "connection: close", resp.Close, true)
			s.expectEnd()
		})
	}
}

func summarise(req *message.Request) (*message.Response, error) {
	summary := fmt.Sprintf("%s %s|%s|%s upgrade=%s length=%d [%s]",
		req.Method, req.Scheme, req.Authority, req.Path, req.Upgrade, req.ContentLength, describe(&req.Header))
	if req.Body != nil && !req.IsTunnel() {
		body, err := readAll(req.Body)
		if err != nil {
			return nil, err
		}
		summary += fmt.Sprintf(" %s [%s]", body, describe(req.Body.Trailer()))
	}
	return message.LocalReply(req, 403, summary, ""), nil
}

var acceptances = []struct {
	name, request, want string
	option              option
}{
	{"fields", "\r\nGET /p?q HTTP/1.1\r\nX-Odd_Name:\t A:b \r\nHOST: a:1\r\nEmpty:\r\nX: \xff\r\n\r\n",
		"GET |a:1|/p?q upgrade= length=-1 [x-odd_name=A:b empty= x=\xff]", nil},
	{"no host", "GET / HTTP/1.1\r\n\r\n", "GET ||/ upgrade= length=-1 []", nil},
	{"absolute form", "GET HTTPS://b:2?q HTTP/1.1\r\nHost: a\r\n\r\n", "GET https|b:2|/?q upgrade= length=-1 []", nil},
	{"absolute form refused", "GET http://b/ HTTP/1.1\r\n\r\n", "", func(o *codec.Options) { o.HTTP1.AllowAbsoluteURL = false }},
	{"OPTIONS *", "OPTIONS * HTTP/1.1\r\nHost: a\r\n\r\n", "OPTIONS |a|* upgrade= length=-1 []", nil},
	{"custom method", "FETCH / HTTP/1.1\r\n\r\n", "FETCH ||/ upgrade= length=-1 []", func(o *codec.Options) { o.HTTP1.AllowCustomMethods = true }},
	{"1.0 refused", "GET / HTTP/1.0\r\n\r\n", "Upgrade Required", nil},
	{"1.0 default host", "GET / HTTP/1.0\r\n\r\n", "GET |d|/ upgrade= length=-1 []",
		func(o *codec.Options) { o.HTTP1.AcceptHTTP10, o.HTTP1.DefaultHostFor10 = true, "d" }},
	{"equal lengths", post + "Content-Length: 2\r\nContent-Length: 2\r\n\r\nhi", "POST |a|/ upgrade= length=2 [content-length=2] hi []", nil},
	{"trailers", chunked + "2 ;a=\"b\"\r\nhi\r\n00A\r\n0123456789\r\n0;z\r\nSum: 1\r\nContent-Length: 9\r\n\r\n",
		"POST |a|/ upgrade= length=-1 [transfer-encoding=chunked] hi0123456789 [sum=1]", withTrailers},
	{"trailers dropped", chunked + "0\r\nSum: 1\r\n\r\n", "POST |a|/ upgrade= length=-1 [transfer-encoding=chunked]  []", nil},
	{"CONNECT", "CONNECT [::1]:443 HTTP/1.1\r\nHost: a\r\n\r\n", "CONNECT |[::1]:443| upgrade= length=-1 []", nil},
	{"upgrade", "GET / HTTP/1.1\r\nConnection: x, Upgrade\r\nUpgrade: websocket\r\n\r\n",
		"GET ||/ upgrade=websocket length=-1 [connection=x, Upgrade upgrade=websocket]", nil},
	{"upgrade not in connection", "GET / HTTP/1.1\r\nUpgrade: ws\r\n\r\n", "GET ||/ upgrade= length=-1 [upgrade=ws]", nil},
	{"h2c", "GET / HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: ws\r\nUpgrade: H2C\r\n\r\n",
		"GET ||/ upgrade= length=-1 [connection=upgrade upgrade=ws upgrade=H2C]", nil},
	{"upgrade with a body", post + "Connection: upgrade\r\nUpgrade: ws\r\nContent-Length: 1\r\n\r\nx",
		"POST |a|/ upgrade= length=1 [connection=upgrade upgrade=ws content-length=1] x []", nil},
}

func TestServerParses(t *testing.T) {
	for _, tt := range acceptances {
		for _, piece := range []int{1, len(tt.request)} {
			t.Run(fmt.Sprintf("%s/in pieces of %d", tt.name, piece), func(t *testing.T) {
				s := serve(t, overPipe, summarise, tt.option)
				for i := 0; i < len(tt.request); i += piece {
					s.send(tt.request[i : i+piece])
				}
				_, body := s.response()
				equal(t, "request", body, tt.want)
			})
		}
	}
}

func TestServerFramesResponses(t *testing.T) {
	const head10, keepAlive10 = "GET / HTTP/1.0\r\n\r\n", "GET / HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n"
	hi := func() message.Body {
		body := feed(step{"h", nil}, step{"", nil}, step{"i", nil}, step{"", io.EOF})
		body.trailer = header("sum", "1", "host", "b")
		return body
	}
	withFields := func(resp *message.Response, pairs ...string) *message.Response {
		resp.Header = *header(pairs...)
		return resp
	}
	tests := []struct {
		name, request string
		option        option
		resp          *message.Response
		want          string
		closes        bool
	}{
		{"length", get, nil, reply(200, 2, hi()), "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nhi", false},
		{"chunks", get, nil, reply(200, -1, hi()), "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\nh\r\n1\r\ni\r\n0\r\n\r\n", false},
		{"trailers", get, withTrailers, reply(200, -1, hi()), "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\nh\r\n1\r\ni\r\n0\r\nsum: 1\r\n\r\n", false},
		{"no body", get, nil, reply(599, -1, nil), "HTTP/1.1 599 Unknown\r\ncontent-length: 0\r\n\r\n", false},
		{"HEAD", "HEAD / HTTP/1.1\r\n\r\n", nil, reply(200, 2, hi()), "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n", false},
		{"204", get, nil, reply(204, 2, hi()), "HTTP/1.1 204 No Content\r\n\r\n", false},
		{"304", get, nil, reply(304, 7, nil), "HTTP/1.1 304 Not Modified\r\ncontent-length: 7\r\n\r\n", false},
		{"framing fields", get, nil, withFields(text("ok"), "Content-Length", "9", "transfer-encoding", "chunked", "connection", "close"), okReply, false},
		{"proper case", get, func(o *codec.Options) { o.HTTP1.ProperCase = true }, withFields(text("ok"), "x-b3a-id", "v"),
			"HTTP/1.1 200 OK\r\nX-B3a-Id: v\r\nContent-Length: 2\r\n\r\nok", false},
		{"client closes", "GET / HTTP/1.1\r\nConnection: close\r\n\r\n", nil, text("ok"), lastReply, true},
		{"last request", get, func(o *codec.Options) { o.MaxRequests = 1 }, text("ok"), lastReply, true},
		{"unread body at hand", post + "Content-Length: 2\r\n\r\nhi", nil, text("ok"), okReply, false},
		{"early reply", post + "Content-Length: 2\r\n\r\nh", nil, text("ok"), lastReply, true},
		{"refused tunnel", "CONNECT a:1 HTTP/1.1\r\n\r\n" + get, nil, reply(403, 0, nil), "HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\nconnection: close\r\n\r\n", true},
		{"1.0", head10, withHTTP10, text("ok"), strings.Replace(lastReply, "1.1", "1.0", 1), true},
		{"1.0 keep-alive", keepAlive10, withHTTP10, text("ok"), "HTTP/1.0 200 OK\r\ncontent-length: 2\r\nconnection: keep-alive\r\n\r\nok", false},
		{"1.0 unknown length", keepAlive10, withHTTP10, reply(200, -1, hi()), "HTTP/1.0 200 OK\r\nconnection: close\r\n\r\nhi", true},
		{"CRLF in a value", get, nil, withFields(text("ok"), "x", "a\r\nb: c"), "", true},
		{"colon in a name", get, nil, withFields(text("ok"), "x: y", "a"), "", true},
		{"101 not asked for", get, nil, reply(101, -1, nil), "", true},
		{"length without a body", get, nil, reply(200, 1, nil), "", true},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			answers := []*message.Response{tt.resp, text("ok")}
			s := serve(t, overTCP, func(*message.Request) (resp *message.Response, _ error) {
				resp, answers = answers[0], answers[1:]
				return resp, nil
			}, tt.option)
			s.send(tt.request)
			s.expect(tt.want)
			equal(t, "failure", receive(t, s.finished).err != nil, tt.want == "")
			if tt.closes {
				s.expectEnd()
				return
			}
			s.send(get)
			_, body := s.response()
			equal(t, "next body", body, "ok")
		})
	}
}

func TestFailedBodyNeverLooksComplete(t *testing.T) {
	broken := errors.New("broken")
	badTrailer := feed(step{"hi", io.EOF})
	badTrailer.trailer = header("x", "\n")
	tests := []struct {
		name, request string
		length        int64
		body          message.Body
		want          error
	}{
		{"chunked", get, -1, feed(step{"hi", nil}, step{"", broken}), broken},
		{"wrapped EOF", get, -1, feed(step{"", fmt.Errorf("lost: %w", io.EOF)}), io.EOF},
		{"short", get, 3, feed(step{"hi", io.EOF}), errBodyLength},
		{"long", get, 2, feed(step{"hi", nil}, step{"!", io.EOF}), errBodyLength},
		{"after the last byte", get, 2, feed(step{"hi", nil}, step{"", broken}), broken},
		{"declared empty", get, 0, feed(step{"", broken}), broken},
		{"bad trailer", get, -1, badTrailer, errUnsafeField},
		{"close-delimited", "GET / HTTP/1.0\r\n\r\n", -1, feed(step{"hi", nil}, step{"", broken}), broken},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			s := serve(t, overTCP, func(*message.Request) (*message.Response, error) {
				return reply(200, tt.length, tt.body), nil
			}, withHTTP10, withTrailers)
			s.send(tt.request)
			if _, body, err := readWithNetHTTP(s.in, "GET"); err == nil {
				t.Errorf("the client took %q for the whole body", body)
			}
			if err := receive(t, s.finished).err; !errors.Is(err, tt.want) {
				t.Errorf("Finish was told %v, want %v", err, tt.want)
			}
		})
	}
}

func TestBreachInsideBody(t *testing.T) {
	for name, tt := range map[string]struct {
		rest string
		want error
	}{
		"chunk size":     {"zz\r\n", errSyntax},
		"long extension": {"1;" + strings.Repeat("x", maxChunkLine), errSyntax},
		"long trailer":   {"0\r\nx: " + strings.Repeat("x", 60<<10), errTooLarge},
	} {
		t.Run(name, func(t *testing.T) {
			s := serve(t, overTCP, func(req *message.Request) (*message.Response, error) {
				req.Interim(100, nil)
				_, err := readAll(req.Body)
				equal(t, "body's error", err, tt.want)
				equal(t, "cause", req.Err(), tt.want)
				return text("ok"), nil
			})
			s.send(chunked)
			s.expect("HTTP/1.1 100 Continue\r\n\r\n")
			s.send(tt.rest)
			s.expect(lastReply)
			s.expectEnd()
		})
	}
}

func TestPipelining(t *testing.T) {
	s := serve(t, overTCP, func(req *message.Request) (*message.Response, error) {
		if req.Path == "/unread" {
			return text("ok"), nil
		}
		return echo(req)
	})
	s.send(post + "Content-Length: 3\r\n\r\none" + "PUT /unread HTTP/1.1\r\nContent-Length: 4\r\n\r\nGET " + chunked + "3\r\ntwo\r\n0\r\n\r\n" + get)
	for _, want := range []struct {
		body     string
		received int64
	}{{"one", 3}, {"ok", 4}, {"two", 3}, {"", 0}} {
		_, body := s.response()
		equal(t, "body", body, want.body)
		equal(t, "outcome", receive(t, s.finished), outcome{received: want.received, sent: int64(len(body)), requestEnded: true})
	}
}

func TestPrereadComesFirst(t *testing.T) {
	ours, theirs := overTCP(t)
	defer ours.Close()
	defer theirs.Close()
	client := newPeer(t, theirs)
	client.send(" / HTTP/1.1\r\nConnection: close\r\n\r\n")
	noDelay := func(o *codec.Options) { o.DelayedClose = 0 }
	check(t, NewServer(ours, []byte("GET"), options(noDelay), &service{HandlerFunc: sayOK}).Serve())
	client.expect(lastReply)
}

func TestBodyKeptPastItsExchange(t *testing.T) {
	type kept struct {
		req   *message.Request
		chunk []byte
	}
	requests := make(chan kept, 2)
	s := serve(t, overTCP, func(req *message.Request) (*message.Response, error) {
		chunk, _ := req.Body.Next()
		requests <- kept{req, chunk}
		return text("ok"), nil
	})
	s.send(post + "Content-Length: 3\r\n\r\none")
	s.expect(okReply)
	s.send(post + "Content-Length: 9\r\n\r\ntwo")
	s.expect(lastReply)
	first, second := receive(t, requests), receive(t, requests)
	equal(t, "first chunk", string(first.chunk), "one")
	equal(t, "first cause", first.req.Err(), message.ErrExchangeOver)
	_, err := second.req.Body.Next()
	equal(t, "Next", err, message.ErrExchangeOver)
}
