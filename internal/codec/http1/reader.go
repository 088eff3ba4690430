package http1

import (
	"bytes"
	"io"

	"github.com/sendling/sendling/internal/buffer"
)

const (
	smallBuffer = 4 << 10
	bulkBuffer  = 64 << 10
)

// reader holds what has been read from a connection but not yet parsed.
type reader struct {
	src io.Reader
	buf *buffer.Buffer
	// data is the unparsed end of buf.
	data     []byte
	lastRead int
	// takeBlock has checked data up to searched, and is in the line that begins at lineStart.
	lineStart, searched int
	// keepsCase leaves the names in a head as they are, for [respell].
	keepsCase bool
}

// fill reads once. It invalidates the slices taken before.
func (r *reader) fill(size int) error {
	n, err := r.src.Read(r.room(size))
	r.data, r.lastRead = r.data[:len(r.data)+n], n
	if n > 0 {
		return nil // the next read repeats any error
	}
	return err
}

// adopt takes buf, which may be nil, as the result of a read. Nothing may be unparsed.
func (r *reader) adopt(buf *buffer.Buffer) {
	if r.release(); buf != nil {
		r.buf, r.data, r.lastRead = buf, buf.B, len(buf.B)
	}
}

// fillBody is fill with a large buffer for as long as the peer keeps it busy.
func (r *reader) fillBody() error {
	if r.lastRead >= smallBuffer*3/4 {
		return r.fill(bulkBuffer)
	}
	return r.fill(smallBuffer)
}

// room moves data to the front of a buffer of about size bytes, and returns the rest of it.
func (r *reader) room(size int) []byte {
	for size < 2*len(r.data) {
		size *= 2
	}
	old := r.buf
	if old == nil || cap(old.B) < size || cap(old.B) >= 2*size {
		r.buf = buffer.Get(size)
	}
	r.data = append(r.buf.B[:0], r.data...)
	if old != nil && old != r.buf {
		old.Release()
	}
	return r.data[len(r.data):cap(r.data)]
}

func (r *reader) take(n int) []byte {
	taken := r.data[:n]
	r.data = r.data[n:]
	return taken
}

// disown leaves the buffer to whoever may still hold a slice of it.
func (r *reader) disown() {
	r.buf = nil
	r.room(smallBuffer)
}

func (r *reader) release() {
	if r.buf != nil {
		r.buf.Release()
	}
	r.buf, r.data = nil, nil
}

type blockKind bool

const (
	headBlock    blockKind = true
	trailerBlock blockKind = false
)

// takeBlock takes the lines up to an empty one, or returns "" if that has yet to arrive.
// Every line of the result ends in CRLF. Field names are lower-cased where they lie, so
// the result is the only copy that is made of a message's head.
func (r *reader) takeBlock(kind blockKind, limit int) (string, error) {
	// Refuse at once what is not HTTP, such as a TLS handshake: it may hold no line end.
	if kind == headBlock && len(r.data) > 0 && !consistsOf(r.data[:1], inToken) {
		return "", errSyntax
	}
	window := r.data[:min(len(r.data), limit)]
	for {
		i := bytes.IndexByte(window[r.searched:], '\n')
		if i < 0 {
			r.searched = len(window)
			if len(window) == limit {
				return "", errTooLarge
			}
			return "", nil
		}
		end := r.searched + i + 1
		line := window[r.lineStart:end]
		switch {
		case len(line) < len(crlf) || line[len(line)-2] != '\r':
			return "", errSyntax
		case len(line) == len(crlf):
			r.lineStart, r.searched = 0, 0
			if block := r.take(end); end > len(crlf) {
				return buffer.String(block), nil
			}
			return crlf, nil // the usual trailer, without allocating
		case kind == trailerBlock || r.lineStart > 0 && !r.keepsCase:
			lowerName(line)
		}
		r.lineStart, r.searched = end, end
	}
}

func lowerName(line []byte) {
	for i, c := range line {
		if c == ':' {
			return
		}
		if 'A' <= c && c <= 'Z' {
			line[i] = c + ('a' - 'A')
		}
	}
}
