package http2

import (
	"bytes"
	"strings"
	"testing"
	"testing/synctest"

	"golang.org/x/net/http/httpguts"
	"golang.org/x/net/http2"

	"github.com/sendling/sendling/internal/codec/section"
	"github.com/sendling/sendling/internal/message"
)

// script returns the bytes that send has a peer write.
func script(send func(p *peer)) []byte {
	var wire bytes.Buffer
	p := newPeer(nil, nil)
	p.Framer = http2.NewFramer(&wire, nil)
	send(p)
	return wire.Bytes()
}

func addControlFrames(f *testing.F) {
	f.Add(script(func(p *peer) {
		p.set(http2.SettingInitialWindowSize, 1)
		_ = p.WritePing(false, [8]byte{})
		_ = p.WritePriority(3, http2.PriorityParam{StreamDep: 1})
		_ = p.WriteWindowUpdate(0, 10)
		_ = p.WriteGoAway(1, http2.ErrCodeNo, nil)
	}))
}

// checkMessage fails if anything could be read differently once it is written as HTTP/1.1.
func checkMessage(t *testing.T, header *message.Header, length int64, body message.Body) {
	checkFields := func(h *message.Header) {
		for _, f := range h.Fields() {
			if !httpguts.ValidHeaderFieldName(f.Name) || f.Name != strings.ToLower(f.Name) ||
				!httpguts.ValidHeaderFieldValue(f.Value) || f.Name == "transfer-encoding" || f.Name == "host" {
				t.Errorf("accepted the field %q: %q", f.Name, f.Value)
			}
		}
	}
	checkFields(header)
	data, err := readAll(body)
	if length >= 0 && (int64(len(data)) > length || err == nil && int64(len(data)) != length) {
		t.Errorf("accepted %d bytes for a length of %d", len(data), length)
	}
	if body != nil && err == nil && body.Trailer() != nil {
		checkFields(body.Trailer())
	}
}

func FuzzServer(f *testing.F) {
	addControlFrames(f)
	f.Add(script(func(p *peer) { p.headers(1, true, request("GET", "cookie", "a", "cookie", "b")...) }))
	f.Add(script(func(p *peer) {
		p.headers(1, false, request("POST", "content-length", "3")...)
		_ = p.WriteDataPadded(1, false, []byte("abc"), make([]byte, 2))
		p.headers(1, true, "sum", "1")
		p.headers(3, false, connect()...)
		p.cancel(3)
		p.headers(5, false, request("CONNECT", ":protocol", "websocket")...)
		p.data(5, true, "frames")
	}))
	f.Add(script(func(p *peer) {
		block := p.encode(request("GET")...)
		_ = p.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: block[:3], PadLength: 1})
		_ = p.WriteContinuation(1, true, block[3:])
	}))
	f.Fuzz(func(t *testing.T, input []byte) {
		synctest.Test(t, func(t *testing.T) {
			c := dial(t, func(req *message.Request) (*message.Response, error) {
				line := req.Method + req.Authority + req.Path + req.Upgrade
				if strings.ContainsAny(line, " \t\r\n\x00") || req.Method == "" || req.Authority == "" {
					t.Errorf("accepted the request %q", line)
				}
				checkMessage(t, &req.Header, req.ContentLength, req.Body)
				return hello(req)
			}, allowConnect, maxStreams(4))
			c.raw(string(input))
			synctest.Wait()
			c.sock.Close()
			<-c.served
			equal(t, "exchanges left", c.server.(*server).active, 0)
		})
	})
}

func FuzzClient(f *testing.F) {
	addControlFrames(f)
	f.Add(script(func(p *peer) {
		p.headers(1, false, ":status", "103")
		p.headers(1, false, ":status", "200", "content-length", "2")
		p.data(1, false, "ok")
		p.headers(1, true, "sum", "1")
		p.headers(3, true, ":status", "413")
		_ = p.WriteRSTStream(3, http2.ErrCodeNo)
		p.headers(5, false, ":status", "200")
		p.data(5, true, "tunnelled")
	}))
	f.Fuzz(func(t *testing.T, input []byte) {
		synctest.Test(t, func(t *testing.T) {
			s := accept(t)
			calls := []<-chan result{
				s.get(),
				s.send(newRequest(t, "POST", message.BytesBody(make([]byte, defaultWindow+1)))),
				s.send(newRequest(t, "CONNECT", text("tunnelled"))),
			}
			s.raw(string(input))
			synctest.Wait()
			s.sock.Close()
			for _, done := range calls {
				if r := <-done; r.err == nil {
					if section.HasNoContent("", r.resp.Status) {
						r.resp.ContentLength = 0
					}
					checkMessage(t, &r.resp.Header, r.resp.ContentLength, r.resp.Body)
					r.resp.Close()
				}
			}
			<-s.owner.closed
			equal(t, "streams ended", s.owner.ended.Load(), int64(len(calls)))
		})
	})
}
