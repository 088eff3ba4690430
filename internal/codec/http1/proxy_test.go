package http1

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"net/textproto"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"github.com/coder/websocket"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
)

// These tests join our server to our client, each on a single connection, and put that
// between peers of other make.

func forwardTo(client codec.ClientConn) message.HandlerFunc {
	return func(req *message.Request) (*message.Response, error) {
		if !client.Reserve() {
			return nil, errors.New("the upstream connection was lost")
		}
		return client.RoundTrip(req)
	}
}

func proxyTo(t *testing.T, upstream http.HandlerFunc) *http.Client {
	origin := httptest.NewServer(upstream)
	t.Cleanup(origin.Close)
	conn, err := net.Dial("tcp", origin.Listener.Addr().String())
	check(t, err)
	owner := newOwner()
	client := NewClient(socket.Wrap(conn), options(withTrailers), owner)
	t.Cleanup(func() {
		client.Close()
		receive(t, owner.gone)
	})
	s := serve(t, overTCP, forwardTo(client), withTrailers)
	conns := make(chan net.Conn, 1)
	conns <- s.Conn
	return &http.Client{Transport: &http.Transport{
		MaxConnsPerHost:       1,
		ExpectContinueTimeout: patience,
		DialContext: func(context.Context, string, string) (net.Conn, error) {
			select {
			case conn := <-conns:
				return conn, nil
			default:
				return nil, errors.New("the downstream connection was lost")
			}
		},
	}}
}

func TestBodiesBetweenNetHTTP(t *testing.T) {
	for _, size := range []int{0, 1, smallBuffer, maxInlineRequest, bulkBuffer + 1, 3 << 20} {
		for _, known := range []bool{true, false} {
			t.Run(fmt.Sprintf("%d bytes, length known: %t", size, known), func(t *testing.T) {
				client := proxyTo(t, func(w http.ResponseWriter, r *http.Request) {
					body, _ := io.ReadAll(r.Body)
					if known {
						w.Header().Set("Content-Length", fmt.Sprint(len(body)))
					} else {
						w.Header().Set(http.TrailerPrefix+"Sum", r.Trailer.Get("Sum"))
					}
					_, _ = w.Write(body)
				})
				sent := make([]byte, size)
				rand.Read(sent)
				req, err := http.NewRequestWithContext(t.Context(), "POST", "http://a/", bytes.NewReader(sent))
				check(t, err)
				if !known {
					req.ContentLength, req.Body = -1, io.NopCloser(bytes.NewReader(sent))
					req.Trailer = http.Header{"Sum": {"7"}}
				}
				resp, err := client.Do(req)
				check(t, err)
				defer resp.Body.Close()
				got, err := io.ReadAll(resp.Body)
				check(t, err)
				equal(t, "body is intact", bytes.Equal(got, sent), true)
				equal(t, "length is known", resp.ContentLength >= 0, known)
				equal(t, "trailer", resp.Trailer.Get("Sum"), req.Trailer.Get("Sum"))
				equal(t, "connection: close", resp.Close, false)
			})
		}
	}
}

func TestInterimAndFullDuplexBetweenNetHTTP(t *testing.T) {
	client := proxyTo(t, func(w http.ResponseWriter, r *http.Request) {
		control := http.NewResponseController(w)
		_ = control.EnableFullDuplex()
		w.WriteHeader(103)
		for buf := make([]byte, 4); ; {
			if _, err := io.ReadFull(r.Body, buf); err != nil {
				return
			}
			_, _ = w.Write(bytes.ToUpper(buf))
			_ = control.Flush()
		}
	})
	var interim []int
	ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{
		Got1xxResponse: func(status int, _ textproto.MIMEHeader) error {
			interim = append(interim, status)
			return nil
		},
	})
	rest, upload := io.Pipe()
	req, err := http.NewRequestWithContext(ctx, "POST", "http://a/", io.MultiReader(strings.NewReader("ping"), rest))
	check(t, err)
	req.Header.Set("Expect", "100-continue")
	resp, err := client.Do(req)
	check(t, err)
	defer resp.Body.Close()
	equal(t, "interim replies", fmt.Sprint(interim), "[103 100]")
	for range 3 {
		got := make([]byte, 4)
		_, err = io.ReadFull(resp.Body, got)
		check(t, err)
		equal(t, "echo", string(got), "PING")
		_, err = io.WriteString(upload, "ping")
		check(t, err)
	}
	upload.Close()
	last, err := io.ReadAll(resp.Body)
	check(t, err)
	equal(t, "last echo", string(last), "PING")
}

func TestWebSocket(t *testing.T) {
	client := proxyTo(t, func(w http.ResponseWriter, r *http.Request) {
		conn, err := websocket.Accept(w, r, nil)
		if err != nil {
			t.Error(err)
			return
		}
		stream := websocket.NetConn(context.Background(), conn, websocket.MessageText)
		defer stream.Close()
		_, _ = io.Copy(stream, stream)
	})
	conn, _, err := websocket.Dial(t.Context(), "ws://a/", &websocket.DialOptions{HTTPClient: client})
	check(t, err)
	check(t, conn.Write(t.Context(), websocket.MessageText, []byte("hello")))
	_, got, err := conn.Read(t.Context())
	check(t, err)
	equal(t, "echo", string(got), "hello")
	check(t, conn.Close(websocket.StatusNormalClosure, ""))
}

func openTunnel(t *testing.T, over link) (*served, *dialled) {
	d := dial(t, over)
	s := serve(t, over, forwardTo(d.client))
	s.send("CONNECT b:443 HTTP/1.1\r\n\r\nearly")
	d.expect("CONNECT b:443 HTTP/1.1\r\nhost: b:443\r\n\r\n")
	d.send("HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\nbanner")
	d.expect("early")
	s.expect("HTTP/1.1 200 OK\r\n\r\nbanner")
	return s, d
}

func TestTunnelHalfClose(t *testing.T) {
	eachSocket(t, func(t *testing.T, over link) {
		for _, first := range []string{"client", "upstream"} {
			t.Run(first, func(t *testing.T) {
				s, d := openTunnel(t, over)
				ends := []*peer{s.peer, d.peer}
				if first == "upstream" {
					slices.Reverse(ends)
				}
				for range 2 {
					ends[0].send("bye")
					check(t, socket.CloseWrite(ends[0].Conn))
					ends[1].expect("bye")
					ends[1].expectEnd()
					slices.Reverse(ends)
				}
				equal(t, "outcome", receive(t, s.finished), outcome{received: 8, sent: 9, requestEnded: true})
				receive(t, d.gone)
			})
		}
	})
}

func TestTunnelPassesOnReset(t *testing.T) {
	for _, first := range []string{"client", "upstream"} {
		t.Run(first, func(t *testing.T) {
			s, d := openTunnel(t, overTCP)
			from, to := s.peer, d.peer
			if first == "upstream" {
				from, to = to, from
			}
			socket.Reset(from.Conn)
			if _, err := io.ReadAll(to.in); err == nil {
				t.Error("the reset arrived as an orderly end")
			}
		})
	}
}

func TestSteadyStateAllocatesLessThanOnceARequest(t *testing.T) {
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		t.Skip("the race detector empties pools at random")
	}
	for name, request := range map[string]string{
		"GET":  "GET /p HTTP/1.1\r\nhost: a\r\nx-unusual: 1\r\n\r\n",
		"POST": "POST /p HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n",
	} {
		t.Run(name, func(t *testing.T) {
			d := dial(t, overTCP)
			s := serve(t, overTCP, forwardTo(d.client))
			response := "HTTP/1.1 200 OK\r\nserver: b\r\ncontent-length: 1024\r\n\r\n" + strings.Repeat("x", 1024)
			up, down, got := []byte(request), []byte(response), make([]byte, len(response))
			relay := func(from, to net.Conn, data []byte) {
				_, err := from.Write(data)
				check(t, err)
				_, err = io.ReadFull(to, got[:len(data)])
				check(t, err)
			}
			allocations := testing.AllocsPerRun(500, func() {
				relay(s.Conn, d.Conn, up)
				relay(d.Conn, s.Conn, down)
			})
			equal(t, "response", string(got), response)
			equal(t, "allocations a request", allocations, 0)
		})
	}
}
