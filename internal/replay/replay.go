// Package replay lets a request's body be sent more than once: in turn for retries, or side
// by side for mirrors.
package replay

import (
	"cmp"
	"errors"
	"slices"
	"sync"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/panics"
)

var errSuperseded = errors.New("another attempt has taken over the request's body")

// Recording streams a request's body to one attempt at a time, and keeps a copy for the next.
//
// An attempt that was given up may still be blocked in the source's Next, where nothing
// short of cancelling the whole request can interrupt it. Its successor waits for it, and
// finds what it read in the copy.
type Recording struct {
	source     message.Body
	limit      int
	onOverflow func()

	mu sync.Mutex
	// changed is signalled when a read of the source returns, and when a replay is superseded.
	changed sync.Cond
	reading bool
	// current is the only replay that may read.
	current *replay
	data    []byte
	// final means that there will be no more retries, so nothing more needs to be kept.
	final bool
	// err is how the source ended.
	err     error
	trailer *message.Header
	closed  bool
	// whole means that Whole has succeeded, so attempts need no longer take turns.
	whole bool
}

// Record keeps up to limit bytes of source, and calls onOverflow if there are more.
func Record(source message.Body, limit int, onOverflow func()) *Recording {
	r := &Recording{source: source, limit: limit, onOverflow: onOverflow}
	r.changed.L = &r.mu
	return r
}

// Replay returns the body from its start. Any call but the first must follow a Rewind or a Whole.
func (r *Recording) Replay() message.Body {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.whole {
		return r.stored()
	}
	r.current = &replay{recording: r}
	return r.current
}

// Replayable reports whether Rewind would succeed now.
func (r *Recording) Replayable() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return !r.final
}

// Rewind takes the body from the current attempt, unless too much has been read to start again.
func (r *Recording) Rewind() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.final {
		return false
	}
	if !r.whole {
		r.current = nil
		r.changed.Broadcast()
	}
	return true
}

// Whole reads what is left of the source, and returns a body that is independent of every
// attempt. It returns false if the source fails, or has more than the limit.
func (r *Recording) Whole() (message.Body, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for r.err == nil && !r.final {
		if r.reading {
			r.changed.Wait()
		} else {
			chunk := r.read()
			r.data = append(r.data, chunk...)
		}
	}
	if r.final || !bodyedit.IsEnd(r.err) {
		return nil, false
	}
	r.whole = true
	return r.stored(), true
}

func (r *Recording) stored() message.Body {
	return &storedBody{Body: message.BytesBody(slices.Clip(r.data)), trailer: cloneHeader(r.trailer)}
}

type storedBody struct {
	message.Body
	trailer *message.Header
}

func (b *storedBody) Trailer() *message.Header { return b.trailer }

// Stop leaves the current attempt to stream the rest.
func (r *Recording) Stop() {
	r.mu.Lock()
	r.final = true
	r.unlockAndPassOnClose()
}

// unlockAndPassOnClose closes the source once the last attempt has closed its replay.
// That is how the client's side learns that a tunnel is over.
func (r *Recording) unlockAndPassOnClose() {
	due := r.final && r.current != nil && r.current.closed && !r.reading && !r.closed
	r.closed = r.closed || due
	r.mu.Unlock()
	if due {
		r.source.Close()
	}
}

// Failure returns the error that cut the source short, if one did.
func (r *Recording) Failure() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if bodyedit.IsEnd(r.err) {
		return nil
	}
	return r.err
}

// read is called with mu held, and lets go of it while it waits for the source.
func (r *Recording) read() []byte {
	r.reading = true
	r.mu.Unlock()
	var (
		chunk   []byte
		trailer *message.Header
		err     error
	)
	fault := panics.Catch(func() {
		if chunk, err = r.source.Next(); bodyedit.IsEnd(err) {
			trailer = cloneHeader(r.source.Trailer())
		}
	})
	r.mu.Lock()
	r.reading, r.err, r.trailer = false, cmp.Or(fault, err), trailer
	r.changed.Broadcast()
	if fault != nil {
		panic(fault) // Only now, since the caller will unlock, and no retry may send the body with a gap.
	}
	if !r.final && len(r.data)+len(chunk) > r.limit {
		r.final = true
		r.onOverflow()
	}
	return chunk
}

func cloneHeader(header *message.Header) *message.Header {
	if header == nil {
		return nil
	}
	clone := header.Clone()
	return &clone
}

// replay is one attempt's view of a recording.
type replay struct {
	recording *Recording
	offset    int
	trailer   *message.Header
	closed    bool
}

func (p *replay) Next() ([]byte, error) {
	r := p.recording
	r.mu.Lock()
	defer r.mu.Unlock()
	for {
		switch {
		case r.current != p:
			return nil, errSuperseded
		case p.offset < len(r.data) || r.err != nil:
			// Bytes in the copy never change, so an attempt can go on using them once superseded.
			chunk := slices.Clip(r.data[p.offset:])
			p.offset = len(r.data)
			return chunk, r.err
		case r.reading:
			r.changed.Wait()
		default:
			chunk := r.read()
			if r.final && r.current == p {
				r.data, p.offset = nil, 0
				return chunk, r.err
			}
			// Even beyond the limit: a retry is under way, and would otherwise miss this chunk.
			r.data = append(r.data, chunk...)
		}
	}
}

func (p *replay) Ready() bool {
	r := p.recording
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.current != p || p.offset < len(r.data) || r.err != nil || (!r.reading && r.source.Ready())
}

// Trailer returns a copy, which this attempt's filters may change.
func (p *replay) Trailer() *message.Header {
	r := p.recording
	r.mu.Lock()
	defer r.mu.Unlock()
	if p.trailer == nil {
		p.trailer = cloneHeader(r.trailer)
	}
	return p.trailer
}

// Close leaves the source open as long as another attempt may follow.
func (p *replay) Close() {
	p.recording.mu.Lock()
	p.closed = true
	p.recording.unlockAndPassOnClose()
}
