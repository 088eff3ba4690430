package http2

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"golang.org/x/net/http/httpguts"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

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

// sentMessage is a stream as x/net's framer and HPACK decoder read it.
type sentMessage struct {
	blocks []http.Header
	body   string
	ended  bool
}

// sentMessages reads on past a stream's errors, as a connection does.
func sentMessages(input []byte) map[uint32]*sentMessage {
	streams, framer, decoder := make(map[uint32]*sentMessage), http2.NewFramer(nil, bytes.NewReader(input)), hpack.NewDecoder(defaultTableSize, nil)
	fields := make(http.Header)
	decoder.SetEmitFunc(func(f hpack.HeaderField) { fields[f.Name] = append(fields[f.Name], strings.Trim(f.Value, " \t")) })
	for {
		f, err := framer.ReadFrame()
		if _, ofStream := errors.AsType[http2.StreamError](err); ofStream {
			continue
		} else if err != nil {
			return streams
		}
		id := f.Header().StreamID
		if streams[id] == nil {
			streams[id] = new(sentMessage)
		}
		switch m := streams[id]; f := f.(type) {
		case *http2.DataFrame:
			if !m.ended {
				m.body, m.ended = m.body+string(f.Data()), f.StreamEnded()
			}
		case *http2.HeadersFrame:
			fields, _ = make(http.Header), decoder.Close()
			_, _ = decoder.Write(f.HeaderBlockFragment())
			m.blocks, m.ended = append(m.blocks, fields), m.ended || f.StreamEnded()
		case *http2.ContinuationFrame:
			_, _ = decoder.Write(f.HeaderBlockFragment())
		}
	}
}

// wantSent fails unless some stream has a header block with these pseudo-headers and fields, and a body that starts so.
func wantSent(t *testing.T, streams map[uint32]*sentMessage, pseudo map[string]string, header *message.Header, body string, whole bool) {
	want := asNetHTTP(header)
	for name, value := range pseudo {
		want[name] = []string{value}
	}
	for _, m := range streams {
		for _, block := range m.blocks {
			block = maps.Clone(block)
			maps.DeleteFunc(block, func(name string, _ []string) bool { return strings.HasPrefix(name, ":") && pseudo[name] == "" })
			if describeFields(block) == describeFields(want) && strings.HasPrefix(m.body, body) && (!whole || m.ended && m.body == body) {
				return
			}
		}
	}
	t.Errorf("accepted %q and %q, which x/net finds on no stream", want, body)
}

// checkMessage fails if anything could be read differently once it is written as HTTP/1.1.
func checkMessage(t *testing.T, header *message.Header, length int64, body message.Body) (data string, whole bool) {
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
	return data, err == nil
}

func addRequests(f *testing.F) {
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
	// Without Huffman's code, a changed byte is a changed character.
	f.Add(script(func(p *peer) {
		_ = p.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: spelledOut(request("POST", "content-length", "2", "name", "a value")...), EndHeaders: true})
		p.data(1, true, "ok")
		_ = p.WriteHeaders(http2.HeadersFrameParam{StreamID: 3, BlockFragment: spelledOut(request("PUT", "host", "example.test", "te", "trailers")...), EndHeaders: true})
		p.data(3, false, smuggled)
		_ = p.WriteHeaders(http2.HeadersFrameParam{StreamID: 3, BlockFragment: spelledOut("name", "a value"), EndHeaders: true, EndStream: true})
	}))
}

func addResponses(f *testing.F) {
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
	f.Add(script(func(p *peer) {
		_ = p.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: spelledOut(":status", "200", "content-length", "2", "name", "a value"), EndHeaders: true})
		p.data(1, true, "ok")
	}))
}

// spelledOut encodes short fields as plain literals.
func spelledOut(pairs ...string) (block []byte) {
	for pair := range slices.Chunk(pairs, 2) {
		block = fmt.Appendf(block, "\x00%c%s%c%s", len(pair[0]), pair[0], len(pair[1]), pair[1])
	}
	return block
}

// net/http may refuse what we forward, such as a path with a stray percent sign, but never read it as something else.
func FuzzRequestsToHTTP1(f *testing.F) {
	addRequests(f)
	f.Fuzz(func(t *testing.T, input []byte) {
		synctest.Test(t, func(t *testing.T) {
			l := forwardRequests(version2, version1, input, 100)
			if invented, _ := l.compare(); len(invented) > 0 {
				t.Errorf("net/http read %s, and we accepted %s", invented, l.accepted)
			}
		})
	})
}

func FuzzServer(f *testing.F) {
	addRequests(f)
	f.Fuzz(func(t *testing.T, input []byte) {
		sent := sentMessages(input)
		synctest.Test(t, func(t *testing.T) {
			c := dial(t, func(req *message.Request) (*message.Response, error) {
				line := req.Method + req.Authority + req.Path + req.Upgrade
				if strings.ContainsAny(line, " \t\r\n\x00") || req.Method == "" || req.Authority == "" {
					t.Errorf("accepted the request %q", line)
				}
				if body, whole := checkMessage(t, &req.Header, req.ContentLength, req.Body); !req.IsTunnel() {
					wantSent(t, sent, map[string]string{":method": req.Method, ":path": req.Path}, &req.Header, body, whole)
				}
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
	addResponses(f)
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
			for i, done := range calls {
				if r := <-done; r.err == nil {
					if section.HasNoContent("", r.resp.Status) {
						r.resp.ContentLength = 0
					}
					body, whole := checkMessage(t, &r.resp.Header, r.resp.ContentLength, r.resp.Body)
					id, isTunnel := uint32(2*i+1), i == 2
					sent := map[uint32]*sentMessage{id: cmp.Or(sentMessages(input)[id], new(sentMessage))}
					// A reset may end a tunnel in good order.
					wantSent(t, sent, map[string]string{":status": fmt.Sprint(r.resp.Status)}, &r.resp.Header, body, whole && !isTunnel)
					r.resp.Close()
				}
			}
			<-s.owner.closed
			equal(t, "streams ended", s.owner.ended.Load(), int64(len(calls)))
		})
	})
}
