// Package bodyedit has the wrappers with which filters hold, change, watch or slow a body.
package bodyedit

import (
	"io"
	"strconv"

	"github.com/sendling/sendling/internal/message"
)

// IsEnd reports whether err is a body's proper end.
func IsEnd(err error) bool {
	return err == io.EOF //nolint:errorlint // An error that only wraps io.EOF is a body cut short.
}

// SetLength declares a new length, which may be unknown, to the codecs and to matchers and logs alike.
func SetLength(length *int64, header *message.Header, n int64) {
	if *length = n; n == message.UnknownLength {
		header.Del("content-length")
	} else {
		header.Set("content-length", strconv.FormatInt(n, 10))
	}
}

// EditTrailer has edit change body's trailers at its end. It is given an empty header if there are none.
func EditTrailer(body message.Body, edit func(trailer *message.Header)) message.Body {
	edited := &trailerBody{}
	edited.Body = message.OnEnd(body, func() {
		if trailer := body.Trailer(); trailer != nil {
			edited.trailer = trailer.Clone()
		}
		edit(&edited.trailer)
	})
	return edited
}

type trailerBody struct {
	message.Body
	trailer message.Header
}

func (b *trailerBody) Trailer() *message.Header {
	if b.trailer.Len() == 0 {
		return nil
	}
	return &b.trailer
}

const readAheadKey = "sendling.read_ahead"

// AnnounceReadAhead tells later filters that the response's body may be read on another
// goroutine than the chain's, while that one still changes info.
func AnnounceReadAhead(info *message.Info) {
	info.State = info.State.With(message.StateEntry{Key: readAheadKey})
}

// MayBeReadAhead reports whether an earlier filter has called [AnnounceReadAhead].
func MayBeReadAhead(info *message.Info) bool {
	_, announced := info.State.Lookup(readAheadKey)
	return announced
}

// Step appends to dst what becomes of one chunk. last is true at the body's proper end.
type Step func(dst, chunk []byte, last bool) ([]byte, error)

// Transform passes each chunk of body through step, whose error cuts the body short.
func Transform(body message.Body, step Step) message.Body {
	return &transformed{Body: body, step: step}
}

type transformed struct {
	message.Body
	step Step
	out  []byte
	err  error
}

func (b *transformed) Next() ([]byte, error) {
	b.out = b.out[:0]
	for len(b.out) == 0 && b.err == nil {
		chunk, end := b.Body.Next()
		if b.out, b.err = b.step(b.out, chunk, IsEnd(end)); b.err == nil {
			b.err = end
		}
	}
	return b.out, b.err
}

// Ready cannot tell whether the next chunk will give any output.
func (b *transformed) Ready() bool { return b.err != nil }

// Watch shows each chunk of body to see.
func Watch(body message.Body, see func(chunk []byte)) message.Body { return &watched{body, see} }

type watched struct {
	message.Body
	see func([]byte)
}

func (b *watched) Next() ([]byte, error) {
	chunk, err := b.Body.Next()
	b.see(chunk)
	return chunk, err
}

// AfterExchange calls done once the outcome of a RoundTrip has been sent or given up, while
// the request can still be read. trailer is nil unless a body ended with one.
func AfterExchange(resp *message.Response, done func(trailer *message.Header, complete bool)) {
	if resp == nil || resp.Body == nil {
		done(nil, resp != nil)
		return
	}
	closing := &closingBody{done: done}
	closing.Body = message.OnEnd(resp.Body, func() { closing.complete = true })
	resp.Body = closing
}

type closingBody struct {
	message.Body
	done     func(*message.Header, bool)
	complete bool
}

func (b *closingBody) Close() {
	var trailer *message.Header
	if b.complete {
		trailer = b.Trailer()
	}
	b.done(trailer, b.complete)
	b.Body.Close()
}
