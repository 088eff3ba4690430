// Package coding takes content codings off bodies, as they stream.
package coding

import (
	"bufio"
	"compress/flate"
	"compress/zlib"
	"errors"
	"io"
	"strings"
	"sync"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/buffer"
	"github.com/sendling/sendling/internal/message"
)

const (
	decodedChunk = 32 << 10
	// maxZstdWindow is the most that HTTP allows (RFC 9659). Brotli's own limit is 16 MiB.
	maxZstdWindow = 8 << 20
)

// ErrUndecodable stands in for the decoders' errors, which may quote their input.
var ErrUndecodable = errors.New("its compressed body is damaged, or needs too large a window")

// Decoder starts to decode one content coding. None starts a goroutine.
type Decoder func(coded *bufio.Reader) (io.ReadCloser, error)

// DecoderFor returns nil for a coding that cannot be read.
func DecoderFor(coding string) Decoder {
	switch strings.ToLower(coding) {
	case "gzip", "x-gzip":
		return openGzip
	case "deflate":
		return openDeflate
	case "br":
		return func(coded *bufio.Reader) (io.ReadCloser, error) { return io.NopCloser(brotli.NewReader(coded)), nil }
	case "zstd":
		return openZstd
	}
	return nil
}

// Making a decoder costs several times as much as decoding a small reply.
var (
	idleGzip    = sync.Pool{New: func() any { return new(gzipMembers) }}
	idleReaders = sync.Pool{New: func() any { return bufio.NewReader(nil) }}
	idleZstd    sync.Pool
)

func openGzip(coded *bufio.Reader) (io.ReadCloser, error) {
	g := idleGzip.Get().(*gzipMembers)
	g.coded, g.inside = coded, false
	return g, nil
}

// gzipMembers gives the end of one member without waiting for the next, as a gzip.Reader would.
type gzipMembers struct {
	coded  *bufio.Reader
	member gzip.Reader
	inside bool
}

func (g *gzipMembers) Read(p []byte) (n int, err error) {
	for n == 0 && err == nil {
		if !g.inside {
			if err := g.member.Reset(g.coded); err != nil {
				return 0, err
			}
			g.member.Multistream(false)
		}
		n, err = g.member.Read(p)
		if g.inside = !bodyedit.IsEnd(err); !g.inside {
			err = nil
		}
	}
	return n, err
}

func (g *gzipMembers) Close() error {
	idleGzip.Put(g)
	return nil
}

// openDeflate also reads the bare stream that some servers send, without zlib's wrapping.
func openDeflate(coded *bufio.Reader) (io.ReadCloser, error) {
	const methodDeflate, checkDivisor = 8, 31
	if head, err := coded.Peek(2); err == nil && head[0]&0x0f == methodDeflate && (int(head[0])<<8|int(head[1]))%checkDivisor == 0 {
		return zlib.NewReader(coded)
	}
	return flate.NewReader(coded), nil
}

// Zstd returns a decoder that knows these dictionaries.
func Zstd(dictionaries ...[]byte) Decoder {
	idle := new(sync.Pool)
	return func(coded *bufio.Reader) (io.ReadCloser, error) { return lendZstd(idle, coded, dictionaries) }
}

func openZstd(coded *bufio.Reader) (io.ReadCloser, error) { return lendZstd(&idleZstd, coded, nil) }

type lentZstd struct {
	*zstd.Decoder
	home *sync.Pool
}

func lendZstd(idle *sync.Pool, coded *bufio.Reader, dictionaries [][]byte) (io.ReadCloser, error) {
	z, ok := idle.Get().(*lentZstd)
	if !ok {
		d, err := zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), zstd.WithDecoderLowmem(true),
			zstd.WithDecoderMaxWindow(maxZstdWindow), zstd.WithDecoderMaxMemory(maxZstdWindow), zstd.WithDecoderDicts(dictionaries...))
		if err != nil {
			return nil, err
		}
		z = &lentZstd{d, idle}
	}
	return z, z.Reset(coded)
}

func (z *lentZstd) Close() error {
	err := z.Reset(nil)
	if err == nil {
		z.home.Put(z)
	}
	return err
}

// Decode returns body without its coding. If that is damaged, it ends with the error that damaged returns.
func Decode(body message.Body, open Decoder, damaged func() error) message.Body {
	return &decodedBody{Body: body, open: open, damaged: damaged}
}

// decodedBody reads nothing until it is asked to, so that the headers do not wait for the body.
type decodedBody struct {
	message.Body
	open    Decoder
	damaged func() error

	source  source
	coded   *bufio.Reader
	decoded io.ReadCloser
	chunk   *buffer.Buffer
	err     error
}

// source remembers how a body ended, which a decoder may not pass on as it was.
type source struct {
	io.Reader
	err error
}

func (s *source) Read(p []byte) (n int, err error) {
	n, s.err = s.Reader.Read(p)
	return n, s.err
}

func (b *decodedBody) Next() ([]byte, error) {
	if b.err != nil {
		return nil, b.err
	}
	chunk, err := b.read()
	switch {
	case err == nil, bodyedit.IsEnd(err):
		b.err = err
	case b.source.err != nil && !bodyedit.IsEnd(b.source.err):
		b.err = b.source.err
	default:
		b.err = b.damaged()
	}
	return chunk, b.err
}

func (b *decodedBody) read() ([]byte, error) {
	if b.decoded == nil {
		b.source.Reader = message.BodyReader(b.Body)
		b.coded = idleReaders.Get().(*bufio.Reader)
		b.coded.Reset(&b.source)
		if _, err := b.coded.Peek(1); err != nil {
			return nil, err // An empty body is not a damaged one.
		}
		decoded, err := b.open(b.coded)
		if err != nil {
			return nil, ErrUndecodable
		}
		b.decoded, b.chunk = decoded, buffer.Get(decodedChunk)
	}
	chunk := b.chunk.B[:decodedChunk]
	n, err := b.decoded.Read(chunk)
	switch {
	case !bodyedit.IsEnd(err):
		return chunk[:n], err
	case n > 0:
		return chunk[:n], nil // It need not wait for the source's end.
	}
	// The trailers come only at the source's own end.
	if _, err = b.coded.Peek(1); err == nil {
		err = ErrUndecodable
	}
	return nil, err
}

// Ready cannot tell whether a decoder has enough input to give any output.
func (b *decodedBody) Ready() bool { return b.err != nil }

func (b *decodedBody) Close() {
	if b.decoded != nil {
		_ = b.decoded.Close() // It only repeats an error of Read.
		b.chunk.Release()
	}
	if b.coded != nil {
		b.coded.Reset(nil)
		idleReaders.Put(b.coded)
	}
	b.decoded, b.coded, b.err = nil, nil, io.ErrClosedPipe
	b.Body.Close()
}
