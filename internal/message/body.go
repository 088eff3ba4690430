package message

import (
	"errors"
	"io"
)

// Body is a stream of bytes that its one consumer pulls. A message without a body has
// a nil Body. The methods are not safe for concurrent use: to interrupt a blocked
// consumer, cancel the request.
//
// Chunks are lent rather than copied, so a consumer that is waiting holds no buffer.
type Body interface {
	// Next waits for the next chunk, which is valid until the next call to Next or
	// Close. The body ends with io.EOF, which may come with the last chunk. Any other
	// error means that it was cut short. After an error, Next repeats it with no chunk.
	Next() ([]byte, error)
	// Ready reports whether Next would return without waiting. A writer flushes before
	// it calls Next on a body that is not ready.
	Ready() bool
	// Trailer returns the trailers, or nil, once Next has returned io.EOF. They are
	// valid until Close.
	Trailer() *Header
	// Close gives the body up, at its end or before, and is called at most once.
	// A request's body need not be closed: its codec ends it with the exchange.
	Close()
}

// BytesBody returns a Body that holds data, and does not change it.
func BytesBody(data []byte) Body { return &bytesBody{data} }

type bytesBody struct{ data []byte }

func (b *bytesBody) Next() ([]byte, error) {
	data := b.data
	b.data = nil
	return data, io.EOF
}

func (*bytesBody) Ready() bool      { return true }
func (*bytesBody) Trailer() *Header { return nil }
func (*bytesBody) Close()           {}

// OnEnd returns body, calling ended when it reaches io.EOF. That happens on the consumer's goroutine.
func OnEnd(body Body, ended func()) Body { return &endingBody{Body: body, ended: ended} }

type endingBody struct {
	Body
	ended func()
}

func (b *endingBody) Next() ([]byte, error) {
	chunk, err := b.Body.Next()
	if err == io.EOF && b.ended != nil { //nolint:errorlint // an error that only wraps io.EOF is a body cut short
		b.ended()
		b.ended = nil
	}
	return chunk, err
}

// BodyReader returns body, which may be nil, as an io.Reader.
func BodyReader(body Body) io.Reader {
	if body == nil {
		return &bodyReader{err: io.EOF}
	}
	return &bodyReader{body: body}
}

type bodyReader struct {
	body  Body
	chunk []byte
	err   error
}

func (r *bodyReader) Read(p []byte) (int, error) {
	for len(r.chunk) == 0 {
		if r.err != nil {
			return 0, r.err
		}
		r.chunk, r.err = r.body.Next()
	}
	n := copy(p, r.chunk)
	r.chunk = r.chunk[n:]
	return n, nil
}

// ErrBodyTooLarge is returned by [ReadAll].
var ErrBodyTooLarge = errors.New("body is larger than the limit")

// ReadAll returns the whole of body, which may be nil, if it has at most limit bytes.
func ReadAll(body Body, limit int64) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(BodyReader(body), limit+1))
	if int64(len(data)) > limit {
		return nil, ErrBodyTooLarge
	}
	return data, err
}
