// Package httpinspector is the listener filter that tells which HTTP a plaintext client speaks, if any.
package httpinspector

import (
	"bytes"
	"errors"
	"io"

	inspectorv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/listener/http_inspector/v3"
	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const maxRequestLine = 64 << 10

// These are the names by which application_protocols matches.
const (
	notHTTP = ""
	http10  = "http/1.0"
	http11  = "http/1.1"
	http2   = "h2c"
)

var errTooLong = errors.New("the request line is longer than 64 KiB")

// Extension registers envoy.filters.listener.http_inspector.
func Extension() extension.Extension {
	return extension.Extension{
		Tables:         []support.Table{support.Honour(&inspectorv3.HttpInspector{})},
		ListenerFilter: extension.NewFactory(build),
	}
}

type inspector struct {
	found   map[string]*stats.Counter
	tooLong *stats.Counter
}

func build(ctx extension.Context, _ *inspectorv3.HttpInspector) message.ListenerFilter {
	scope := ctx.RootStats.Sub("http_inspector")
	return &inspector{
		found: map[string]*stats.Counter{
			notHTTP: scope.Counter("http_not_found"), http10: scope.Counter("http10_found"),
			http11: scope.Counter("http11_found"), http2: scope.Counter("http2_found"),
		},
		tooLong: scope.Counter("read_error"),
	}
}

func (in *inspector) Inspect(a *message.Arrival) error {
	if a.Transport != message.TransportRaw {
		return nil
	}
	line := scanner{peek: a.Peek}
	protocol := line.protocol()
	// A client that has sent all that it will, such as one word, may still want an answer.
	if line.err != nil && (!errors.Is(line.err, io.EOF) || len(line.data) == 0) {
		if errors.Is(line.err, errTooLong) {
			in.tooLong.Inc()
		}
		return line.err
	}
	in.found[protocol].Inc()
	if protocol != notHTTP {
		a.Protocols = []string{protocol}
	}
	return nil
}

// scanner asks for no more bytes once those that it has cannot begin a request.
type scanner struct {
	peek   func(int) ([]byte, error)
	data   []byte
	offset int
	err    error
}

func (s *scanner) protocol() string {
	if !s.word(func(b byte) bool { return httpguts.IsTokenRune(rune(b)) }) ||
		!s.word(func(b byte) bool { return b > ' ' && b != 0x7f }) || !s.text("HTTP/") {
		return notHTTP
	}
	if bytes.HasPrefix(s.data, []byte("PRI * ")) && s.text("2") {
		if s.text(".0\r\n\r\nSM\r\n\r\n") {
			return http2
		}
		return notHTTP
	}
	if !s.text("1.") {
		return notHTTP
	}
	protocol := http11
	if s.text("0") {
		protocol = http10
	} else if !s.text("1") {
		return notHTTP
	}
	if s.text("\r"); !s.text("\n") {
		return notHTTP
	}
	return protocol
}

// word takes one or more allowed bytes, and a space.
func (s *scanner) word(allowed func(byte) bool) bool {
	start := s.offset
	for s.more() && allowed(s.data[s.offset]) {
		s.offset++
	}
	return s.offset > start && s.text(" ")
}

// text takes as much of want as comes next, and reports whether that was all of it.
func (s *scanner) text(want string) bool {
	for i := range len(want) {
		if !s.more() || s.data[s.offset] != want[i] {
			return false
		}
		s.offset++
	}
	return true
}

// more waits for the byte at offset.
func (s *scanner) more() bool {
	switch {
	case s.err != nil:
	case s.offset == maxRequestLine:
		s.err = errTooLong
	case s.offset == len(s.data):
		s.data, s.err = s.peek(s.offset + 1)
	}
	return s.err == nil
}
