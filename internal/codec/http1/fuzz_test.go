package http1

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
)

// script is a connection whose input is fixed and whose output is kept.
type script struct {
	net.Conn
	io.Reader
	out bytes.Buffer
}

func (s *script) Read(p []byte) (int, error)     { return s.Reader.Read(p) }
func (s *script) Write(p []byte) (int, error)    { return s.out.Write(p) }
func (*script) Close() error                     { return nil }
func (*script) SetReadDeadline(time.Time) error  { return nil }
func (*script) SetWriteDeadline(time.Time) error { return nil }

func readWithNetHTTP(in *bufio.Reader, method string) (*http.Response, string, error) {
	resp, err := http.ReadResponse(in, &http.Request{Method: method})
	if err != nil {
		return nil, "", err
	}
	body, err := io.ReadAll(resp.Body)
	return resp, string(body), err
}

// stricter reports whether net/http refused a message for something other than its framing.
func stricter(err error) bool {
	_, badURL := errors.AsType[*url.Error](err)
	return badURL || (err != nil && (strings.Contains(err.Error(), "bad trailer key") || strings.Contains(err.Error(), "suspiciously long trailer")))
}

func sameFields(t *testing.T, ours *message.Header, theirs http.Header) {
	t.Helper()
	// net/http edits these two.
	skipped := func(name string) bool {
		return codec.IsFramingField(name) || name == "trailer" || name == "cache-control"
	}
	if ours == nil {
		ours = new(message.Header)
	}
	for _, f := range ours.Fields() {
		if !skipped(f.Name) && len(theirs.Values(f.Name)) == 0 {
			t.Errorf("net/http lost %q", f.Name)
		}
	}
	for name, values := range theirs {
		name = strings.ToLower(name)
		if want := slices.Collect(ours.Values(name)); !skipped(name) && !slices.Equal(values, want) {
			t.Errorf("net/http reads %q as %q, want %q", name, values, want)
		}
	}
}

func replay(body string, trailer *message.Header) message.Body {
	b := feed(step{body, io.EOF})
	b.trailer = trailer
	return b
}

// forwardToNetHTTP writes req as our client would, and wants net/http to read the same.
func forwardToNetHTTP(t *testing.T, req *message.Request, body string, trailer *message.Header) []byte {
	var wire bytes.Buffer
	out := writer{dst: &wire}
	framing, err := out.requestHead(req, false)
	check(t, err)
	if framing != noBody {
		check(t, (&encoder{out: &out, body: replay(body, trailer), framing: framing, length: req.ContentLength, trailers: true}).run())
	}
	check(t, out.flush())

	in := bufio.NewReader(bytes.NewReader(wire.Bytes()))
	theirs, err := http.ReadRequest(in)
	var theirBody []byte
	if err == nil {
		theirBody, err = io.ReadAll(theirs.Body)
	}
	if stricter(err) {
		return wire.Bytes()
	}
	check(t, err)
	equal(t, "method", theirs.Method, req.Method)
	if req.Method == "CONNECT" {
		equal(t, "target", theirs.RequestURI, req.Authority)
	} else {
		equal(t, "target", theirs.RequestURI, req.Path)
		equal(t, "host", theirs.Host, req.Authority)
	}
	equal(t, "body", string(theirBody), body)
	equal(t, "bytes left over", in.Buffered(), 0)
	sameFields(t, &req.Header, theirs.Header)
	sameFields(t, trailer, theirs.Trailer)
	return wire.Bytes()
}

func FuzzRequest(f *testing.F) {
	for _, tt := range refusals {
		if len(tt.request) < 1000 {
			f.Add(tt.request)
		}
	}
	for _, tt := range acceptances {
		f.Add(tt.request + get)
	}
	opts := options(withHTTP10, withTrailers, func(o *codec.Options) { o.HTTP1.AllowCustomMethods = true })
	f.Fuzz(func(t *testing.T, input string) {
		forwarded := func(in io.Reader) (wire []byte) {
			handler := func(req *message.Request) (*message.Response, error) {
				var body string
				var trailer *message.Header
				if req.Body != nil && !req.IsTunnel() {
					var err error
					if body, err = readAll(req.Body); err != nil {
						return nil, err
					}
					trailer = req.Body.Trailer()
				}
				wire = append(wire, forwardToNetHTTP(t, req, body, trailer)...)
				return reply(403, 0, nil), nil
			}
			_ = NewServer(&script{Reader: in}, nil, opts, &service{HandlerFunc: handler}).Serve()
			return wire
		}
		whole, trickled := forwarded(strings.NewReader(input)), forwarded(iotest.OneByteReader(strings.NewReader(input)))
		equal(t, "what is forwarded when input trickles", string(trickled), string(whole))
	})
}

// readResponse has our client take input in pieces of size. It returns nil unless all of a response was accepted.
func readResponse(t *testing.T, method, input string, size int) (resp *message.Response, body string, trailer *message.Header) {
	d := dial(t, overPipe, withTrailers)
	results := d.start(request(t, method, -1, nil))
	d.skipHead()
	go func() {
		defer d.Close()
		for piece := range slices.Chunk([]byte(input), size) {
			if _, err := d.Write(piece); err != nil {
				return
			}
		}
	}()
	r := receive(t, results)
	if r.err != nil {
		return nil, "", nil
	}
	defer r.resp.Close()
	body, err := readAll(r.resp.Body)
	if err != nil {
		return nil, "", nil
	}
	resp = reply(r.resp.Status, r.resp.ContentLength, nil)
	resp.Header = r.resp.Header.Clone()
	if r.resp.Body != nil {
		if trailer = r.resp.Body.Trailer(); trailer != nil {
			trailer = new(trailer.Clone())
		}
		resp.Body = replay(body, trailer)
	}
	return resp, body, trailer
}

func FuzzResponse(f *testing.F) {
	for _, tt := range answers {
		f.Add(tt.response, tt.method == "HEAD", uint8(0))
	}
	for _, response := range badAnswers {
		if len(response) < 1000 {
			f.Add(response, false, uint8(6))
		}
	}
	f.Fuzz(func(t *testing.T, input string, isHead bool, pieceSize uint8) {
		method := "GET"
		if isHead {
			method = "HEAD"
		}
		ours, body, trailer := readResponse(t, method, input, len(input)+1)
		cut, cutBody, cutTrailer := readResponse(t, method, input, int(pieceSize)+1)
		equal(t, "accepted in pieces", cut != nil, ours != nil)
		if ours == nil || cut == nil {
			return
		}
		equal(t, "in pieces", fmt.Sprint(cut.Status, describe(&cut.Header), cutBody, describe(cutTrailer)), fmt.Sprint(ours.Status, describe(&ours.Header), body, describe(trailer)))
		// Where net/http can read the upstream's own bytes, it must find the same end.
		if theirs, theirBody, err := readWithNetHTTP(bufio.NewReader(strings.NewReader(input)), method); err == nil && theirs.StatusCode >= 200 {
			equal(t, "body as the upstream sent it", body, theirBody)
		}

		again := reply(ours.Status, ours.ContentLength, ours.Body)
		again.Header = ours.Header.Clone()
		conn := &script{Reader: strings.NewReader(method + " / HTTP/1.1\r\n\r\n")}
		handler := func(*message.Request) (*message.Response, error) { return again, nil }
		check(t, NewServer(conn, nil, options(withTrailers), &service{HandlerFunc: handler}).Serve())

		in := bufio.NewReader(&conn.out)
		theirs, theirBody, err := readWithNetHTTP(in, method)
		if stricter(err) {
			return
		}
		check(t, err)
		equal(t, "status", theirs.StatusCode, ours.Status)
		equal(t, "body", theirBody, body)
		equal(t, "bytes left over", in.Buffered()+conn.out.Len(), 0)
		sameFields(t, &ours.Header, theirs.Header)
		sameFields(t, trailer, theirs.Trailer)
	})
}
