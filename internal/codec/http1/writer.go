package http1

import (
	"errors"
	"io"
	"net/http"
	"strconv"
	"strings"

	"github.com/sendling/sendling/internal/buffer"
	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
)

// Why a message cannot be sent. None quotes the message, which may hold a secret.
var (
	errUnsafeStart = errors.New("the method, target, host or status cannot be written in HTTP/1")
	errUnsafeField = errors.New("a header's name or value holds a character that HTTP/1 forbids")
	errBodyLength  = errors.New("the body's length differs from the declared length")
)

// writer collects output, so that it leaves in few writes. It holds a buffer only while
// it holds output.
type writer struct {
	dst io.Writer
	// turn is awaited before a short write. It may be nil.
	turn       *turn
	properCase bool
	// spelling is that of the message at hand, and overrules properCase.
	spelling *message.Spelling
	buf      *buffer.Buffer
	// wrote is true once dst has taken anything, and err is its first failure.
	wrote bool
	err   error
}

func (w *writer) buffered() []byte {
	if w.buf == nil {
		return nil
	}
	return w.buf.B
}

// grow makes room for n more bytes from the pools, rather than leaving that to append.
func (w *writer) grow(n int) {
	if w.buf == nil || cap(w.buf.B)-len(w.buf.B) < n {
		w.enlarge(n)
	}
}

func (w *writer) enlarge(n int) {
	old := w.buf
	if w.buf = buffer.Get(max(len(w.buffered())+n, smallBuffer)); old != nil {
		w.buf.B = append(w.buf.B, old.B...)
		old.Release()
	}
}

func (w *writer) text(parts ...string) {
	for _, part := range parts {
		w.grow(len(part))
		w.buf.B = append(w.buf.B, part...)
	}
}

func (w *writer) bytes(data []byte) {
	w.grow(len(data))
	w.buf.B = append(w.buf.B, data...)
}

func (w *writer) number(n int64, base int) {
	const maxDigits = 20
	w.grow(maxDigits)
	w.buf.B = strconv.AppendInt(w.buf.B, n, base)
}

// write bypasses the buffer.
func (w *writer) write(data []byte) error {
	if w.err == nil && len(data) > 0 {
		if w.turn != nil && len(data) < responseBuffer {
			w.turn.await()
		}
		var n int
		n, w.err = w.dst.Write(data)
		w.wrote = w.wrote || n > 0
	}
	return w.err
}

func (w *writer) flush() error {
	defer w.discard()
	return w.write(w.buffered())
}

func (w *writer) discard() {
	if w.buf != nil {
		w.buf.Release()
		w.buf = nil
	}
}

// field writes a line that is known to be valid.
func (w *writer) field(name, value string) {
	w.grow(len(name) + len(": ") + len(value) + len(crlf))
	start := len(w.buf.B)
	line := w.buf.B
	line = append(line, name...)
	if w.spelling != nil {
		spell(line[start:], w.spelling)
	} else if w.properCase {
		capitalise(line[start:])
	}
	line = append(line, ':', ' ')
	line = append(line, value...)
	line = append(line, '\r', '\n')
	w.buf.B = line
}

func capitalise(name []byte) {
	startsWord := true
	for i, c := range name {
		isLetter := 'a' <= c && c <= 'z'
		if isLetter && startsWord {
			name[i] = c - ('a' - 'A')
		}
		startsWord = !isLetter && (c < '0' || c > '9')
	}
}

// fields writes what header, which may be nil, has to say to the far end.
func (w *writer) fields(header *message.Header) error {
	if header == nil {
		return nil
	}
	for _, f := range header.Fields() {
		name := f.Name
		if name == "" || !consistsOf(name, inLowerToken) {
			if !isToken(name) {
				return errUnsafeField
			}
			name = strings.ToLower(name) // or "Content-Length" would pass for an ordinary field
		}
		if codec.IsFramingField(name) {
			continue
		}
		if !codec.IsFieldValue(f.Value) {
			return errUnsafeField
		}
		w.field(name, f.Value)
	}
	return nil
}

func (w *writer) contentLength(length int64) {
	if w.spelling != nil {
		w.field("content-length", strconv.FormatInt(length, 10))
		return
	}
	if w.properCase {
		w.text("Content-Length: ")
	} else {
		w.text("content-length: ")
	}
	w.number(length, 10)
	w.text(crlf)
}

func (w *writer) upgrade(protocol string) error {
	if !codec.IsFieldValue(protocol) {
		return errUnsafeField
	}
	w.field("connection", "upgrade")
	w.field("upgrade", protocol)
	return nil
}

// declareBody announces a body of the given length, which may be unknown.
func (w *writer) declareBody(length int64) framing {
	if length < 0 {
		w.field("transfer-encoding", "chunked")
		return byChunks
	}
	w.contentLength(length)
	return byLength
}

// requestHead writes all of req's head, and returns the framing that it promises.
func (w *writer) requestHead(req *message.Request, absolute bool) (framing, error) {
	if err := w.requestLine(req, absolute); err != nil {
		return noBody, err
	}
	w.spelling = req.Header.Spelling
	w.field("host", req.Authority)
	err := w.fields(&req.Header)
	framing := noBody
	switch {
	case err != nil:
	case req.IsTunnel():
		if req.Upgrade != "" {
			err = w.upgrade(req.Upgrade)
		}
	case req.Body != nil:
		framing = w.declareBody(req.ContentLength)
	case req.ContentLength > 0:
		err = errBodyLength
	}
	expectsBody := req.Method == "POST" || req.Method == "PUT" || req.Method == "PATCH"
	if framing == noBody && (expectsBody || (req.ContentLength == 0 && !req.IsTunnel())) {
		w.contentLength(0)
	}
	w.text(crlf)
	return framing, err
}

func (w *writer) requestLine(req *message.Request, absolute bool) error {
	path := req.SentPath()
	if !isToken(req.Method) || !consistsOf(req.Authority, inHost) || !consistsOf(path, inSentTarget) {
		return errUnsafeStart
	}
	w.text(req.Method, " ")
	switch {
	case req.Method == "CONNECT" && req.Authority != "":
		w.text(req.Authority)
	case req.Method == "OPTIONS" && path == "*":
		w.text(path)
	case req.Method == "CONNECT" || !strings.HasPrefix(path, "/"):
		return errUnsafeStart
	case !absolute:
		w.text(path)
	case req.Scheme == "https":
		w.text("https://", req.Authority, path)
	default:
		w.text("http://", req.Authority, path)
	}
	w.text(" HTTP/1.1\r\n")
	return nil
}

// responseStart writes a response's head up to the fields that concern this hop.
func (w *writer) responseStart(status int, header *message.Header, http10 bool) error {
	if status < 100 || status > 999 {
		return errUnsafeStart
	}
	if http10 {
		w.text("HTTP/1.0 ")
	} else {
		w.text("HTTP/1.1 ")
	}
	w.number(int64(status), 10)
	reason := http.StatusText(status)
	if w.spelling = nil; header != nil {
		w.spelling = header.Spelling
	}
	if w.spelling != nil && w.spelling.Status == status && w.spelling.Reason != "" {
		reason = w.spelling.Reason
	} else if reason == "" {
		reason = "Unknown"
	}
	w.text(" ", reason, crlf)
	return w.fields(header)
}
