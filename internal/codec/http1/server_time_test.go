package http1

import (
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
)

// timed runs test on a fake clock, and wants it to take exactly so long.
func timed(t *testing.T, name string, want time.Duration, test func(t *testing.T)) {
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			test(t)
			equal(t, "time taken", time.Since(start).String(), want.String())
		})
	})
}

func slowly(delay time.Duration, next message.HandlerFunc) message.HandlerFunc {
	return func(req *message.Request) (*message.Response, error) {
		time.Sleep(delay)
		return next(req)
	}
}

func expiring(after time.Duration, next message.HandlerFunc) message.HandlerFunc {
	return func(req *message.Request) (*message.Response, error) {
		req.SetIdleTimeout(after, time.Now())
		return next(req)
	}
}

func TestServerConnectionTimeouts(t *testing.T) {
	timed(t, "idle from the last reply", 3*time.Hour+30*time.Minute, func(t *testing.T) {
		s := serve(t, overPipe, slowly(2*time.Hour, sayOK))
		time.Sleep(30 * time.Minute)
		s.send(get)
		s.expect(okReply)
		time.Sleep(time.Minute)
		s.send(crlf)
		s.expectEnd()
		check(t, <-s.ended)
	})
	maxDuration := func(o *codec.Options) { o.MaxDuration = time.Minute }
	timed(t, "maximum duration while idle", time.Minute, func(t *testing.T) {
		serve(t, overPipe, sayOK, maxDuration).expectEnd()
	})
	timed(t, "maximum duration while busy", 2*time.Minute, func(t *testing.T) {
		s := serve(t, overPipe, slowly(2*time.Minute, sayOK), maxDuration)
		s.send(get)
		s.expect(lastReply)
	})
	timed(t, "headers", 10*time.Second, func(t *testing.T) {
		s := serve(t, overPipe, sayOK, func(o *codec.Options) { o.RequestHeadersTimeout = 10 * time.Second })
		s.send("GET / HTTP/1.1\r\n")
		time.Sleep(9 * time.Second)
		s.send("a: b\r\n")
		resp, body := s.response()
		equal(t, "reply", resp.Status+": "+body, "408 Request Timeout: request header timeout")
	})
	timed(t, "pause in headers", 9*time.Minute, func(t *testing.T) {
		s := serve(t, overPipe, sayOK)
		s.send("GET")
		time.Sleep(4 * time.Minute)
		s.send(" /")
		resp, body := s.response()
		equal(t, "reply", resp.Status+": "+body, "408 Request Timeout: stream timeout")
	})
	timed(t, "delayed close", time.Second, func(t *testing.T) {
		s := serve(t, overPipe, sayOK)
		s.send(post + "Content-Length: 9\r\n\r\n")
		s.expect(lastReply)
		s.send("more")
		s.expectEnd()
	})
}

func TestServerDrain(t *testing.T) {
	timed(t, "before Serve", 0, func(t *testing.T) {
		ours, _ := overPipe(t)
		server := NewServer(ours, nil, options(), &service{HandlerFunc: sayOK})
		server.Drain()
		check(t, server.Serve())
	})
	timed(t, "idle with a watcher", time.Second, func(t *testing.T) {
		s := serve(t, overPipe, slowly(time.Second, sayOK))
		s.send(get)
		s.expect(okReply)
		synctest.Wait()
		s.server.Drain()
		s.expectEnd()
		check(t, <-s.ended)
	})
	timed(t, "within a head", 0, func(t *testing.T) {
		s := serve(t, overPipe, sayOK)
		s.send(get[:5])
		synctest.Wait()
		s.server.Drain()
		s.send(get[5:])
		s.expect(lastReply)
	})
}

func TestServerCancellation(t *testing.T) {
	timed(t, "a timeout's reply keeps the connection", 2*time.Minute, func(t *testing.T) {
		s := serve(t, overPipe, expiring(time.Second, func(req *message.Request) (*message.Response, error) {
			<-req.Context().Done()
			return text("ok"), nil
		}))
		for range 2 {
			s.send(get)
			s.expect(okReply)
			time.Sleep(59 * time.Second)
		}
	})
	timed(t, "a timeout's reply is not read", time.Second+codec.FinalReplyGrace, func(t *testing.T) {
		s := serve(t, overPipe, expiring(time.Second, slowly(time.Second, func(req *message.Request) (*message.Response, error) {
			<-req.Context().Done()
			return message.LocalReply(req, 504, "late", ""), nil
		})))
		s.send(get)
		equal(t, "error", (<-s.finished).err, error(message.IdleTimeout))
	})
	timed(t, "a blocked write", time.Second, func(t *testing.T) {
		s := serve(t, overPipe, expiring(time.Second, sayOK))
		s.send(get)
		equal(t, "error", (<-s.finished).err, error(message.IdleTimeout))
	})
	timed(t, "a blocked read, put off by progress", 19*time.Second, func(t *testing.T) {
		s := serve(t, overPipe, expiring(10*time.Second, func(req *message.Request) (*message.Response, error) {
			_, err := readAll(req.Body)
			equal(t, "error", err, error(message.IdleTimeout))
			return text("ok"), nil
		}))
		s.send(post + "Content-Length: 9\r\n\r\n")
		time.Sleep(9 * time.Second)
		s.send("x")
		s.expect(lastReply)
	})
	timed(t, "replies are progress", 27*time.Second, func(t *testing.T) {
		body := feed()
		s := serve(t, overPipe, expiring(10*time.Second, slowly(9*time.Second, func(req *message.Request) (*message.Response, error) {
			req.Interim(103, header("link", "x"))
			time.Sleep(9 * time.Second)
			return reply(200, 1, body), nil
		})))
		s.send(get)
		s.expect("HTTP/1.1 103 Early Hints\r\nlink: x\r\n\r\nHTTP/1.1 200 OK\r\ncontent-length: 1\r\n\r\n")
		time.Sleep(9 * time.Second)
		body.steps <- step{"x", io.EOF}
		s.expect("x")
	})
}

func TestServerNoticesDisconnect(t *testing.T) {
	readSome := func(req *message.Request) (*message.Response, error) {
		_, _ = req.Body.Next()
		return awaitCancel(req)
	}
	for name, tt := range map[string]struct {
		first, later string
		handler      message.HandlerFunc
	}{
		"waiting":         {get, "", awaitCancel},
		"pipelined":       {get, get, awaitCancel},
		"body unread":     {chunked, "1\r\nx", awaitCancel},
		"body part read":  {chunked, "1\r\nx", readSome},
		"body being read": {chunked, "1\r\nx", summarise},
		"tunnel not open": {"CONNECT a:1 HTTP/1.1\r\n\r\n", "", awaitCancel},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := serve(t, overPipe, tt.handler)
				s.send(tt.first)
				time.Sleep(time.Second)
				if tt.later != "" {
					s.send(tt.later)
				}
				s.Close()
				equal(t, "error", receive(t, s.finished).err, message.ErrClientClosed)
			})
		})
	}
}

func TestWatcherLosesNoInput(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := serve(t, overPipe, slowly(time.Minute, echo))
		body := strings.Repeat("0123456789", 20000)
		s.send(post + "Content-Length: 200000\r\n\r\n")
		go func() { _, _ = io.WriteString(s.Conn, body) }()
		_, got := s.response()
		equal(t, "body is intact", got == body, true)
	})
}

func TestClosingTheSocketStopsAHalfClosedTunnel(t *testing.T) {
	halfClosed := make(chan struct{})
	s := serve(t, overTCP, func(req *message.Request) (*message.Response, error) {
		_, _ = readAll(req.Body)
		close(halfClosed)
		return awaitCancel(req)
	})
	s.send("CONNECT a:1 HTTP/1.1\r\n\r\nearly")
	check(t, socket.CloseWrite(s.Conn))
	receive(t, halfClosed)
	s.socket.Close()
	equal(t, "error", receive(t, s.ended), message.ErrClientClosed)
}
