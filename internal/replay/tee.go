package replay

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/message"
)

// ErrFellBehind ends a [Branch] whose reader does not keep up.
var ErrFellBehind = errors.New("a copy of the request's body fell too far behind")

// Tee is a body whose chunks also go to its branches, as its own reader pulls them.
type Tee struct {
	message.Body
	branches []*Branch
	// owner is who began to read the source.
	owner atomic.Int32
}

const (
	nobody = iota
	ownReader
	drainer
)

// NewTee returns source with no branches yet.
func NewTee(source message.Body) *Tee { return &Tee{Body: source} }

// Branch adds a copy that may lag by limit bytes. Ended is told, once, how the copy's input
// ended: with io.EOF, or with why it was cut short. Add branches before the body is read.
func (t *Tee) Branch(limit int, ended func(error)) *Branch {
	b := &Branch{limit: limit, ended: ended}
	b.changed.L = &b.mu
	t.branches = append(t.branches, b)
	return b
}

// Next never waits for a branch.
func (t *Tee) Next() ([]byte, error) {
	if !t.claim(ownReader) {
		return nil, errSuperseded
	}
	return t.pull()
}

// Ready implements [message.Body].
func (t *Tee) Ready() bool { return !t.claim(ownReader) || t.Body.Ready() }

// Close leaves a source that its own reader never began for [Tee.Drain].
func (t *Tee) Close() {
	if t.owner.Load() == ownReader {
		t.Body.Close()
	}
}

func (t *Tee) claim(who int32) bool {
	return t.owner.CompareAndSwap(nobody, who) || t.owner.Load() == who
}

func (t *Tee) pull() ([]byte, error) {
	chunk, err := t.Body.Next()
	var trailer *message.Header
	if bodyedit.IsEnd(err) {
		trailer = t.Trailer()
	}
	for _, b := range t.branches {
		b.feed(chunk, trailer, err)
	}
	return chunk, err
}

// Drain gives the branches what has arrived of a body that its own reader never began, and now never will.
func (t *Tee) Drain() {
	if !t.claim(drainer) {
		return
	}
	for slices.ContainsFunc(t.branches, (*Branch).hungry) && t.Body.Ready() {
		if _, err := t.pull(); err != nil {
			return
		}
	}
}

// Abort cuts the branches short, unless they have the whole body.
func (t *Tee) Abort(cause error) {
	for _, b := range t.branches {
		b.feed(nil, nil, cause)
	}
}

// Branch is one copy of a [Tee].
type Branch struct {
	limit int
	ended func(error)
	told  atomic.Bool

	mu      sync.Mutex
	changed sync.Cond
	// pending is unread, and lent is the chunk that the reader has. They take turns.
	pending, lent []byte
	trailer       *message.Header
	err           error
}

func (b *Branch) hungry() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.err == nil
}

func (b *Branch) feed(chunk []byte, trailer *message.Header, err error) {
	b.mu.Lock()
	switch {
	case b.err != nil:
	case len(b.pending)+len(chunk) > b.limit:
		b.pending, b.err, err = nil, ErrFellBehind, ErrFellBehind
	default:
		b.pending, b.trailer, b.err = append(b.pending, chunk...), cloneHeader(trailer), err
	}
	b.changed.Signal()
	b.mu.Unlock()
	if err != nil && !b.told.Swap(true) {
		b.ended(err)
	}
}

// Next implements [message.Body].
func (b *Branch) Next() ([]byte, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for len(b.pending) == 0 && b.err == nil {
		b.changed.Wait()
	}
	b.lent, b.pending = b.pending, b.lent[:0]
	return b.lent, b.err
}

// Ready implements [message.Body].
func (b *Branch) Ready() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.pending) > 0 || b.err != nil
}

// Trailer implements [message.Body].
func (b *Branch) Trailer() *message.Header {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.trailer
}

// Close implements [message.Body].
func (b *Branch) Close() { b.Abort(message.ErrExchangeOver) }

// Abort wakes the reader, and keeps no more.
func (b *Branch) Abort(cause error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.pending, b.err = nil, cause
	b.changed.Signal()
}
