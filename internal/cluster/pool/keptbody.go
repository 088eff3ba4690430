package pool

import (
	"errors"
	"io"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/sendling/sendling/internal/message"
)

// maxKeptBody is how much of a body may have been read for its request to be replayed.
const maxKeptBody = 256 << 10

var errMoved = errors.New("the request has moved to another connection")

// keptBody streams a request's body and keeps a copy, since an HTTP/2 upstream says that
// it will not process a stream only when the body is already on its way.
type keptBody struct {
	source message.Body
	// users counts the passes that are open, and the pool. The last one closes source.
	users atomic.Int32
	// reading is held while source is in use. A refused stream's sender may be waiting
	// there still, and then leaves what it gets in the copy.
	reading sync.Mutex

	mu      sync.Mutex
	current *pass
	copied  []byte
	// final means that no pass will follow the current one.
	final   bool
	end     error
	trailer *message.Header
}

func keep(source message.Body) *keptBody {
	b := &keptBody{source: source}
	b.users.Store(1)
	return b
}

// rewind returns the body from its start, unless too much of it has been read.
func (b *keptBody) rewind() (message.Body, bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.final {
		return nil, false
	}
	b.users.Add(1)
	b.current = &pass{keptBody: b}
	return b.current, true
}

// stop leaves the current pass to stream the rest.
func (b *keptBody) stop() {
	b.mu.Lock()
	b.final = true
	b.mu.Unlock()
	b.leave()
}

func (b *keptBody) leave() {
	if b.users.Add(-1) == 0 {
		b.source.Close()
	}
}

// pass is one stream's reading of a keptBody.
type pass struct {
	*keptBody
	offset int
}

func (p *pass) Next() ([]byte, error) {
	if !p.hasCopy() {
		p.reading.Lock()
		defer p.reading.Unlock()
		if !p.hasCopy() {
			return p.readSource()
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.takeCopy()
}

// hasCopy reports whether Next can do without the source.
func (p *pass) hasCopy() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.current != p || p.offset < len(p.copied) || p.end != nil
}

func (p *pass) takeCopy() ([]byte, error) {
	if p.current != p {
		return nil, errMoved
	}
	chunk := slices.Clip(p.copied[p.offset:])
	p.offset = len(p.copied)
	return chunk, p.end
}

func (p *pass) readSource() ([]byte, error) {
	chunk, err := p.source.Next()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.end = err; errors.Is(err, io.EOF) {
		p.trailer = p.source.Trailer()
	}
	if p.current == p && (p.final || len(p.copied)+len(chunk) > maxKeptBody) {
		p.final, p.copied, p.offset = true, nil, 0
		return chunk, err
	}
	// The source's chunk would not outlast a read by the next pass.
	p.copied = append(p.copied, chunk...)
	return p.takeCopy()
}

func (p *pass) Ready() bool {
	if p.hasCopy() {
		return true
	}
	if !p.reading.TryLock() {
		return false
	}
	defer p.reading.Unlock()
	return p.source.Ready()
}

func (p *pass) Trailer() *message.Header { return p.trailer }

func (p *pass) Close() { p.leave() }
