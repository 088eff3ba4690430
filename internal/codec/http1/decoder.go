package http1

import (
	"bytes"
	"io"
	"strconv"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
)

const (
	// maxChunkLine bounds a chunk's size line, extensions included.
	maxChunkLine = 4 << 10
	// Extensions are dropped, so no limit on a body sees them. A size line may be as long as its
	// data and fairChunkLine, which has room for a signature. Those that are longer share maxChunkExcess.
	fairChunkLine  = 128
	maxChunkExcess = 64 << 10
)

type chunkPart uint8

const (
	chunkSize chunkPart = iota
	chunkData
	chunkEnd
	chunkTrailer
)

// decoder strips a body's framing. It decodes all that has been read as soon as it is
// read, so the end of a message is known before anyone consumes it.
type decoder struct {
	in           *reader
	opts         *codec.Options
	trailerLimit int

	framing framing
	part    chunkPart
	// remaining is what is left of the body, or of the current chunk.
	remaining int64
	// excess is by how much the size lines have outgrown their data.
	excess int64

	// pending is decoded but not yet consumed. It lies in the reader's buffer.
	pending []byte
	trailer *message.Header
	// err follows pending. It is io.EOF once the whole body has been read.
	err error
}

// start begins the body that h announces.
func (d *decoder) start(in *reader, h *head, opts *codec.Options, trailerLimit int) {
	*d = decoder{in: in, opts: opts, trailerLimit: trailerLimit, framing: h.framing, remaining: h.length}
	d.decode()
}

func (d *decoder) ready() bool { return len(d.pending) > 0 || d.err != nil }

func (d *decoder) complete() bool { return isEOF(d.err) }

func (d *decoder) failed() bool { return d.err != nil && !d.complete() }

func isEOF(err error) bool {
	return err == io.EOF //nolint:errorlint // an error that only wraps io.EOF is a stream cut short
}

// fail cuts the body short.
func (d *decoder) fail(err error) { d.pending, d.err = nil, err }

// await reads until the decoder is ready.
func (d *decoder) await() {
	for !d.ready() {
		switch err := d.in.fillBody(); {
		case err == nil:
			d.decode()
		case isEOF(err) && d.framing != byClose:
			d.err = io.ErrUnexpectedEOF
		default:
			d.err = err
		}
	}
}

// next is Body.Next for a decoder that is ready.
func (d *decoder) next() ([]byte, error) {
	chunk := d.pending
	d.pending = nil
	return chunk[:len(chunk):len(chunk)], d.err
}

func (d *decoder) decode() {
	switch d.framing {
	case noBody:
		d.err = io.EOF
	case byClose:
		d.pending = d.in.take(len(d.in.data))
	case byLength:
		if d.pending = d.takeData(); d.remaining == 0 {
			d.err = io.EOF
		}
	case byChunks:
		for more := true; more && d.err == nil; {
			more = d.decodeChunkPart()
		}
		if d.failed() {
			d.pending = nil
		}
	}
}

func (d *decoder) takeData() []byte {
	n := min(d.remaining, int64(len(d.in.data)))
	d.remaining -= n
	return d.in.take(int(n))
}

// decodeChunkPart reports whether the part had arrived in full.
func (d *decoder) decodeChunkPart() bool {
	switch d.part {
	case chunkSize:
		return d.decodeChunkSize()
	case chunkData:
		if data := d.takeData(); len(d.pending) == 0 {
			d.pending = data
		} else {
			d.pending = append(d.pending, data...) // moves it down over the framing between them
		}
		if d.remaining > 0 {
			return false
		}
		d.part = chunkEnd
	case chunkEnd:
		if len(d.in.data) < len(crlf) {
			return false
		}
		if string(d.in.take(len(crlf))) != crlf {
			d.err = errSyntax
		}
		d.part = chunkSize
	case chunkTrailer:
		return d.decodeTrailer()
	}
	return true
}

func (d *decoder) decodeChunkSize() bool {
	end := bytes.IndexByte(d.in.data[:min(len(d.in.data), maxChunkLine)], '\n')
	if end < 0 {
		if len(d.in.data) >= maxChunkLine {
			d.err = errSyntax
		}
		return false
	}
	d.remaining, d.err = parseChunkSize(d.in.take(end + 1))
	d.excess = max(d.excess+int64(end+1)-fairChunkLine-min(d.remaining, maxChunkExcess), 0)
	if d.err == nil && d.excess > maxChunkExcess {
		d.err = errChunkOverhead
	}
	d.part = chunkData
	if d.remaining == 0 {
		d.part = chunkTrailer
	}
	return true
}

// parseChunkSize drops any extensions, which mean nothing to the next hop.
func parseChunkSize(line []byte) (int64, error) {
	line, terminated := bytes.CutSuffix(line, []byte(crlf))
	digits, extensions, extended := bytes.Cut(line, []byte(";"))
	if extended {
		digits = bytes.TrimRight(digits, " \t")
	}
	size, err := strconv.ParseUint(string(digits), 16, 63)
	if err != nil || !terminated || !codec.IsFieldValue(string(extensions)) {
		return 0, errSyntax
	}
	return int64(size), nil
}

func (d *decoder) decodeTrailer() bool {
	block, err := d.in.takeBlock(trailerBlock, d.trailerLimit)
	if block == "" {
		d.err = err
		return false
	}
	trailer, err := parseTrailer(block, d.opts.MaxHeaderCount)
	if err != nil {
		d.err = err
		return false
	}
	if d.opts.HTTP1.EnableTrailers {
		d.trailer = trailer
	}
	d.err = io.EOF
	return true
}
