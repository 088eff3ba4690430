package http1

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
)

func expectFailure(t *testing.T, err error, want message.UpstreamError) {
	t.Helper()
	got, ok := errors.AsType[*message.UpstreamError](err)
	if !ok {
		t.Fatalf("error = %v, want an UpstreamError", err)
	}
	if got.Reason != want.Reason || got.Sent != want.Sent || got.Replayable != want.Replayable || got.Err == nil ||
		(want.Err != nil && !errors.Is(got, want.Err)) {
		t.Errorf("error = %+v, want %+v", *got, want)
	}
	if _, blamesClient := errors.AsType[*codec.BadRequest](err); blamesClient {
		t.Error("the upstream's failure passes for a bad request")
	}
}

func TestClientFramesRequests(t *testing.T) {
	trailed := feed(step{"hi", io.EOF})
	trailed.trailer = header("sum", "1")
	type edit = func(*message.Request)
	tests := []struct {
		name   string
		req    *message.Request
		edit   edit
		option option
		want   string
	}{
		{"fields", getRequest(t), func(r *message.Request) {
			r.Header = *header("x", "1", "host", "b", "content-length", "5", "upgrade", "h2c", "x", "2")
		}, nil, "GET / HTTP/1.1\r\nhost: a\r\nx: 1\r\nx: 2\r\n\r\n"},
		{"empty POST", request(t, "POST", -1, nil), nil, nil, "POST / HTTP/1.1\r\nhost: a\r\ncontent-length: 0\r\n\r\n"},
		{"length", request(t, "PUT", 2, message.BytesBody([]byte("hi"))), nil, nil, "PUT / HTTP/1.1\r\nhost: a\r\ncontent-length: 2\r\n\r\nhi"},
		{"chunks", request(t, "GET", -1, trailed), nil, withTrailers,
			"GET / HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\nsum: 1\r\n\r\n"},
		{"star", request(t, "OPTIONS", -1, nil), func(r *message.Request) { r.Path = "*" }, nil, "OPTIONS * HTTP/1.1\r\nhost: a\r\n\r\n"},
		{"absolute, in proper case", getRequest(t), func(r *message.Request) { r.Scheme = "https" },
			func(o *codec.Options) { o.HTTP1.SendAbsoluteURL, o.HTTP1.ProperCase = true, true }, "GET https://a/ HTTP/1.1\r\nHost: a\r\n\r\n"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			if tt.edit != nil {
				tt.edit(tt.req)
			}
			d := dial(t, overPipe, tt.option)
			results := d.start(tt.req)
			// A pipe keeps writes apart, so one read shows that there was one write.
			written := make([]byte, 1000)
			n, err := d.Read(written)
			check(t, err)
			equal(t, "request", string(written[:n]), tt.want)
			d.send(okReply)
			d.succeed(results).Close()
		})
	}
}

func TestClientRefusesToSend(t *testing.T) {
	for name, edit := range map[string]func(*message.Request){
		"space in path":   func(r *message.Request) { r.Path = "/ HTTP/1.1" },
		"LF in path":      func(r *message.Request) { r.Path = "/\n" },
		"relative path":   func(r *message.Request) { r.Path = "http://b/" },
		"no path":         func(r *message.Request) { r.Path = "" },
		"space in method": func(r *message.Request) { r.Method = "GET /x" },
		"CR in host":      func(r *message.Request) { r.Authority = "a\r" },
		"NUL in value":    func(r *message.Request) { r.Header.Add("x", "secret\x00") },
		"LF in name":      func(r *message.Request) { r.Header.Add("x\ny", "secret") },
		"LF in upgrade":   func(r *message.Request) { r.Upgrade = "ws\nx: y" },
		"missing body":    func(r *message.Request) { r.ContentLength = 1 },
	} {
		t.Run(name, func(t *testing.T) {
			d := dial(t, overPipe)
			req := getRequest(t)
			edit(req)
			err := receive(t, d.start(req)).err
			expectFailure(t, err, message.UpstreamError{Reason: message.LocalStreamReset})
			equal(t, "the error quotes a value", strings.Contains(err.Error(), "secret"), false)
			d.exchange()
		})
	}
}

var answers = []struct {
	name, method, response, want string
	reusable                     bool
}{
	{"length", "GET", "HTTP/1.1 200 OK\r\nX-A: B\r\nContent-Length: 2\r\n\r\nhi", "200 2 [x-a=B content-length=2] hi []", true},
	{"no reason", "GET", "HTTP/1.1 200\r\nContent-Length: 0\r\n\r\n", "200 0 [content-length=0]", true},
	{"chunks", "GET", "HTTP/1.1 200 OK\r\nTransfer-Encoding: Chunked\r\n\r\n1;x\r\nh\r\n1\r\ni\r\n0\r\nSum: 1\r\n\r\n",
		"200 -1 [transfer-encoding=Chunked] hi [sum=1]", true},
	{"HEAD", "HEAD", "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n", "200 9 [content-length=9]", true},
	{"chunked HEAD", "HEAD", "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n", "200 -1 [transfer-encoding=chunked]", true},
	{"204", "GET", "HTTP/1.1 204 No Content\r\n\r\n", "204 -1 []", true},
	{"304", "GET", "HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\n\r\n", "304 9 [content-length=9]", true},
	{"interim", "GET", "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\nLink: x\r\n\r\nHTTP/1.1 204 \r\n\r\n", "100 [] 103 [link=x] 204 -1 []", true},
	{"1.0 keep-alive", "GET", "HTTP/1.0 204 \r\nConnection: keep-alive\r\n\r\n", "204 -1 [connection=keep-alive]", true},
	{"1.0", "GET", "HTTP/1.0 204 \r\n\r\n", "204 -1 []", false},
	{"connection: close", "GET", lastReply, "200 2 [content-length=2 connection=close] ok []", false},
	{"close-delimited", "GET", "HTTP/1.1 200 OK\r\n\r\nhi", "200 -1 [] hi []", false},
	{"stray bytes", "GET", okReply + okReply, "200 2 [content-length=2] ok []", false},
}

func TestClientParses(t *testing.T) {
	eachSocket(t, func(t *testing.T, over link) {
		for _, tt := range answers {
			t.Run(tt.name, func(t *testing.T) {
				d := dial(t, over, withTrailers)
				var got string
				req := request(t, tt.method, -1, nil)
				req.Interim = func(status int, h *message.Header) { got += fmt.Sprintf("%d [%s] ", status, describe(h)) }
				results := d.start(req)
				d.skipHead()
				d.send(tt.response)
				if tt.name == "close-delimited" {
					d.Close()
				}
				resp := d.succeed(results)
				defer resp.Close()
				// The connection moves on while the response is still unread.
				if tt.reusable {
					d.exchange()
				}
				got += fmt.Sprintf("%d %d [%s]", resp.Status, resp.ContentLength, describe(&resp.Header))
				if resp.Body != nil {
					body, err := readAll(resp.Body)
					check(t, err)
					got += fmt.Sprintf(" %s [%s]", body, describe(resp.Body.Trailer()))
				}
				equal(t, "response", got, tt.want)
				if !tt.reusable {
					equal(t, "Reserve", d.client.Reserve(), false)
					receive(t, d.gone)
				}
			})
		}
	})
}

var badAnswers = map[string]string{
	"not HTTP":           "SSH-2.0-x\r\n\r\n",
	"two digits":         "HTTP/1.1 20 OK\r\n\r\n",
	"below 100":          "HTTP/1.1 099 OK\r\n\r\n",
	"length and chunked": "HTTP/1.1 200 OK\r\nContent-Length: 0\r\nTransfer-Encoding: chunked\r\n\r\n",
	"differing lengths":  "HTTP/1.1 200 OK\r\nContent-Length: 0\r\nContent-Length: 1\r\n\r\n",
	"other coding":       "HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip\r\n\r\n",
	"chunked in 1.0":     "HTTP/1.0 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n",
	"204 with a length":  "HTTP/1.1 204 OK\r\nContent-Length: 1\r\n\r\n",
	"chunked 100":        "HTTP/1.1 100 OK\r\nTransfer-Encoding: chunked\r\n\r\n",
	"obs-fold":           "HTTP/1.1 200 OK\r\nA: b\r\n c\r\n\r\n",
	"bare LF":            "HTTP/1.1 200 OK\n\n",
	"101 not asked for":  "HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: ws\r\n\r\n",
	"bad chunk":          "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
	"too many fields":    "HTTP/1.1 200 OK\r\n" + strings.Repeat("a:\r\n", 101) + "\r\n",
	"too large":          "HTTP/1.1 200 OK\r\na: " + strings.Repeat("b", 80<<10),
}

func TestClientRefusesResponses(t *testing.T) {
	for name, response := range badAnswers {
		t.Run(name, func(t *testing.T) {
			d := dial(t, overPipe)
			d.exchange()
			results := d.start(getRequest(t))
			d.expect(get)
			_, _ = io.WriteString(d.Conn, response) // the client need not read it all
			expectFailure(t, receive(t, results).err, message.UpstreamError{Reason: message.ProtocolError, Sent: true})
			receive(t, d.gone)
		})
	}
}

func TestClientReplayable(t *testing.T) {
	eachSocket(t, func(t *testing.T, over link) {
		for _, tt := range []struct {
			name       string
			req        *message.Request
			reused     bool
			answer     string
			replayable bool
		}{
			{"idempotent and reused", getRequest(t), true, "", true},
			{"first use", getRequest(t), false, "", false},
			{"POST", request(t, "POST", -1, nil), true, "", false},
			{"body consumed", request(t, "PUT", 1, message.BytesBody([]byte("x"))), true, "", false},
			{"partly answered", getRequest(t), true, "HTTP/1.1 2", false},
			{"after 1xx", getRequest(t), true, "HTTP/1.1 100 Continue\r\n\r\n", false},
		} {
			t.Run(tt.name, func(t *testing.T) {
				d := dial(t, over)
				if tt.reused {
					d.exchange()
				}
				results := d.start(tt.req)
				d.skipHead()
				d.send(tt.answer)
				d.Close()
				expectFailure(t, receive(t, results).err,
					message.UpstreamError{Reason: message.ConnectionTerminated, Sent: true, Replayable: tt.replayable})
			})
		}
	})
}

func TestClientBodyCutShort(t *testing.T) {
	d := dial(t, overTCP)
	results := d.start(getRequest(t))
	d.expect(get)
	d.send("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhi")
	d.Close()
	resp := d.succeed(results)
	defer resp.Close()
	body, err := readAll(resp.Body)
	equal(t, "body", body, "hi")
	expectFailure(t, err, message.UpstreamError{Reason: message.ConnectionTerminated, Sent: true, Err: io.ErrUnexpectedEOF})
	_, again := resp.Body.Next()
	equal(t, "repeated error", again, err)
}

func TestClientInterruptions(t *testing.T) {
	stop := errors.New("stop")
	const streaming = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
	eachSocket(t, func(t *testing.T, over link) {
		t.Run("cancelled already", func(t *testing.T) {
			d, req := dial(t, over), getRequest(t)
			req.Cancel(stop)
			equal(t, "error", receive(t, d.start(req)).err, stop)
			d.exchange()
		})
		t.Run("cancelled while waiting", func(t *testing.T) {
			d, req := dial(t, over), getRequest(t)
			results := d.start(req)
			d.expect(get)
			req.Cancel(stop)
			equal(t, "error", receive(t, results).err, stop)
			check(t, receive(t, d.closed))
		})
		t.Run("cancelled in the body", func(t *testing.T) {
			d, req := dial(t, over), getRequest(t)
			results := d.start(req)
			d.expect(get)
			d.send(streaming)
			resp := d.succeed(results)
			defer resp.Close()
			go req.Cancel(stop)
			_, err := resp.Body.Next()
			equal(t, "error", err, stop)
		})
		t.Run("response given up", func(t *testing.T) {
			d := dial(t, over)
			results := d.start(getRequest(t))
			d.expect(get)
			d.send(streaming)
			d.succeed(results).Close()
			equal(t, "streams ended", len(d.streamEnded), 1)
			check(t, receive(t, d.closed))
		})
		t.Run("closed", func(t *testing.T) {
			d := dial(t, over)
			d.exchange()
			results := d.start(getRequest(t))
			d.expect(get)
			d.client.Close()
			expectFailure(t, receive(t, results).err, message.UpstreamError{Reason: message.ConnectionTerminated, Sent: true})
			check(t, receive(t, d.closed))
		})
		t.Run("request's body fails", func(t *testing.T) {
			d, body := dial(t, over), feed()
			results := d.start(request(t, "POST", -1, body))
			d.skipHead()
			body.steps <- step{"", stop}
			equal(t, "error", receive(t, results).err, stop)
			receive(t, body.closed)
		})
		t.Run("request's body is short", func(t *testing.T) {
			err := receive(t, dial(t, over).start(request(t, "POST", 3, feed(step{"hi", io.EOF})))).err
			expectFailure(t, err, message.UpstreamError{Reason: message.LocalStreamReset, Err: errBodyLength})
		})
	})
}

func TestEarlyResponseStopsUpload(t *testing.T) {
	eachSocket(t, func(t *testing.T, over link) {
		const size = 32 << 20 // more than the sockets hold
		d, body := dial(t, over), feed(step{strings.Repeat("x", size), io.EOF})
		results := d.start(request(t, "POST", size, body))
		d.skipHead()
		d.send("HTTP/1.1 413 No\r\nContent-Length: 0\r\n\r\n")
		resp := d.succeed(results)
		defer resp.Close()
		equal(t, "status", resp.Status, 413)
		receive(t, body.closed)
		receive(t, d.gone)
	})
}

func TestResponseAtTheEndOfUploadKeepsConnection(t *testing.T) {
	eachSocket(t, func(t *testing.T, over link) {
		d := dial(t, over)
		for range 200 {
			body := feed()
			results := d.start(request(t, "POST", 2, body))
			d.skipHead()
			body.steps <- step{"hi", nil}
			d.expect("h")
			body.steps <- step{"", io.EOF}
			d.expect("i")
			d.send(okReply)
			d.succeed(results).Close()
		}
	})
}

func TestClientHoldsTunnelBytesUntilAccepted(t *testing.T) {
	for name, response := range map[string]string{
		"refused":          "HTTP/1.1 403 No\r\nContent-Length: 0\r\n\r\n",
		"ignored":          okReply,
		"another protocol": "HTTP/1.1 101 OK\r\nUpgrade: h2c\r\n\r\n",
	} {
		t.Run(name, func(t *testing.T) {
			d, body := dial(t, overPipe), feed(step{get, nil})
			req := request(t, "GET", -1, body)
			req.Upgrade = "ws"
			results := d.start(req)
			d.expect("GET / HTTP/1.1\r\nhost: a\r\nconnection: upgrade\r\nupgrade: ws\r\n\r\n")
			d.send(response)
			if name == "another protocol" {
				expectFailure(t, receive(t, results).err, message.UpstreamError{Reason: message.ProtocolError, Sent: true})
			} else {
				d.succeed(results).Close()
			}
			d.expectEnd()
			equal(t, "body is untouched", body.Ready(), true)
		})
	}
}

func TestSpoiledConnectionCarriesNothing(t *testing.T) {
	eachSocket(t, func(t *testing.T, over link) {
		for _, want := range []error{io.EOF, socket.ErrUnexpectedData} {
			for _, hasBody := range []bool{false, true} {
				t.Run(fmt.Sprintf("%v, body %t", want, hasBody), func(t *testing.T) {
					d, body := dial(t, over), feed(step{"x", io.EOF})
					d.exchange()
					d.reserve()
					d.spoil(want)
					req := request(t, "POST", -1, nil)
					if hasBody {
						req.Body = body
					}
					_, err := d.client.RoundTrip(req)
					expectFailure(t, err, message.UpstreamError{Reason: message.ConnectionTerminated, Replayable: true, Err: want})
					equal(t, "body is untouched", body.Ready(), true)
					rest, _ := io.ReadAll(d.in)
					equal(t, "sent", string(rest), "")
					equal(t, "Closed", receive(t, d.closed), want)
				})
			}
		}
	})
}
