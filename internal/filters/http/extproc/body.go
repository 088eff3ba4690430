package extproc

import (
	"bytes"
	"errors"
	"io"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/message"
)

// source is where a flow's body comes from. Its consumer reads it as the need arises, unless
// the server may have something to say meanwhile. Then a goroutine, the pump, reads ahead.
type source struct {
	// from is nil if the message came without a body.
	from message.Body
	// err is io.EOF once all of it has been offered, or else what cut it short.
	err error
	// bodySent is true once the pump has started, and so the server may have seen some of it.
	bodySent bool
	// reading is true while the pump waits for from.
	pumping, reading bool
	// givenUp is true once the consumer has closed the body.
	givenUp bool
	// gathering is nil unless a head waits for what the pump reads.
	gathering *gathering
}

// gathering is the start of a body, which is complete at the body's end or once it is longer than enough.
type gathering struct {
	piece
	enough int
}

func (g *gathering) add(got piece) (complete bool) {
	got.data = append(g.data, got.data...)
	g.piece = got
	return g.ended || g.err != nil || len(g.data) > g.enough
}

// gather returns early if the server gives up its say. The body's sender may be waiting for the
// reply to the head, so the read that is under way is then left to the pump.
func (f *flow) gather(enough int) piece {
	g, inner := &gathering{enough: enough}, f.readers.of(f.req.Info)
	f.gathering = g
	f.pumpIf(true)
	for f.pumping && !f.over {
		f.changed.Wait()
	}
	f.gathering = nil
	if f.direction == ofResponse && !f.pumping {
		// This session no longer reads ahead, though a later filter's may.
		if f.readers.remove(f.session); inner != nil {
			f.readers.add(inner)
		}
	}
	return g.piece
}

func (f *flow) pumpIf(wanted bool) {
	if !wanted || f.from == nil || f.bodySent || f.over {
		return
	}
	f.pumping, f.bodySent = true, true
	if f.direction == ofResponse {
		f.readers.add(f.session)
	}
	go f.pump()
}

// pump takes the lock itself. It ends with the body, which the request's cancellation ends.
func (f *flow) pump() {
	f.mu.Lock()
	defer f.mu.Unlock()
	defer f.panics.Recover(func(fault error) {
		f.pumping, f.reading, f.err = false, false, fault
		f.crash(fault)
		f.changed.Broadcast()
	})
	for !f.over && !f.givenUp && f.err == nil && f.sends.body != unsent {
		if f.gathering == nil && (f.held > f.limit || f.link.queued > f.limit) {
			f.changed.Wait()
			continue
		}
		f.reading = true
		got := f.read()
		f.reading = false
		if f.gathering == nil {
			f.offer(got)
		} else if f.gathering.add(got) {
			break
		}
	}
	f.pumping = false
	f.changed.Broadcast()
	if f.givenUp && f.direction == ofRequest {
		f.unlocked(f.from.Close)
	}
}

func (s *session) unlocked(run func()) {
	s.mu.Unlock()
	defer s.mu.Lock()
	run()
}

// piece is the outcome of a read.
type piece struct {
	data []byte
	// trailer is a copy, and nil unless the body has ended with some.
	trailer *message.Header
	ended   bool
	// err is what cut the body short.
	err error
}

// read uses the source without the lock, like everything else, since it may be another session's body.
func (f *flow) read() (got piece) {
	next := func() {
		got.data, got.err = f.from.Next()
		if bodyedit.IsEnd(got.err) {
			got.ended, got.err, got.trailer = true, nil, bodyedit.CopyTrailer(f.from)
		}
	}
	if f.direction == ofResponse {
		f.outside(next)
	} else {
		// Nothing has to wait for this: the request's codec ends its body with the exchange.
		f.unlocked(next)
	}
	return got
}

func (f *flow) offer(got piece) {
	defer f.changed.Broadcast()
	if f.err != nil {
		return
	}
	if f.err, f.trailer = got.err, got.trailer; f.err != nil {
		return
	}
	if last := got.ended && f.trailer == nil; len(got.data) > 0 || last {
		f.offerChunk(bytes.Clone(got.data), last)
	}
	if got.ended {
		f.offerEnd()
	}
}

// skipSource reads what has arrived of a request's body that is replaced, so that its connection can be used again.
func (f *flow) skipSource() {
	if f.direction == ofResponse || f.from == nil || f.pumping {
		return
	}
	f.unlocked(func() {
		for skipped := 0; skipped <= f.limit && f.from.Ready(); {
			chunk, err := f.from.Next()
			if skipped += len(chunk) + 1; err != nil {
				return
			}
		}
	})
}

// closeSource gives the body up. Only a response's has to be closed by the time that this returns.
func (f *flow) closeSource() {
	f.givenUp, f.done = true, true
	f.cut()
	f.output, f.held, f.err = nil, 0, message.ErrExchangeOver
	f.changed.Broadcast()
	if f.direction == ofResponse && f.bodySent {
		if f.reading {
			f.req.Cancel(message.ErrExchangeOver)
		}
		for f.pumping {
			f.changed.Wait()
		}
		f.readers.remove(f.session)
	}
	if f.from != nil && !f.pumping {
		f.unlocked(f.from.Close)
	}
}

// isPassingThrough reports whether the next chunk can go to the consumer as it is read.
func (f *flow) isPassingThrough() bool {
	return len(f.output) == 0 && f.err == nil && !f.pumping && (f.over || f.sends.body == unsent)
}

// hasEnded reports whether the consumer has had all of the body.
func (f *flow) hasEnded() bool {
	return bodyedit.IsEnd(f.err) && len(f.output) == 0 && len(f.awaited) == 0 && !f.duplexOpen
}

// next is [message.Body.Next].
func (f *flow) next() ([]byte, error) {
	for {
		switch {
		case f.stop != nil:
			return nil, f.stop
		case f.err != nil && !bodyedit.IsEnd(f.err):
			return nil, f.err
		case f.hasEnded():
			return nil, io.EOF
		case len(f.output) > 0 && f.output[0].settled:
			data := shift(&f.output).data
			f.held -= len(data)
			f.changed.Broadcast()
			if f.hasEnded() {
				return data, io.EOF
			} else if len(data) > 0 {
				return data, nil
			}
		case f.isPassingThrough():
			got := f.read()
			if got.err == nil && !got.ended && f.stop == nil {
				return got.data, nil
			}
			f.offer(got)
		case len(f.output) == 0 && f.err == nil && !f.pumping && f.link.queued <= f.limit:
			f.offer(f.read())
		default:
			f.changed.Wait()
		}
	}
}

// body is a flow as its consumer sees it. Its methods take the lock themselves.
type body struct{ f *flow }

func (b body) Next() ([]byte, error) {
	f := b.f
	f.mu.Lock()
	defer f.mu.Unlock()
	chunk, err := f.next()
	if bodyedit.IsEnd(err) {
		f.done = true
		f.finishIfIdle()
	}
	if f.direction == ofRequest {
		return chunk, err
	}
	if !f.pumping {
		f.publish()
	}
	if _, refused := errors.AsType[*refusal](err); refused {
		err = &message.UpstreamError{Reason: message.LocalStreamReset, Sent: true, Err: err}
	}
	return chunk, err
}

func (b body) Ready() bool {
	f := b.f
	f.mu.Lock()
	atHand := f.stop != nil || f.hasEnded() || len(f.output) > 0 && f.output[0].settled && len(f.output[0].data) > 0
	upToSource := f.isPassingThrough() && (f.over || !f.sends.trailers)
	f.mu.Unlock()
	return atHand || upToSource && f.from.Ready()
}

func (b body) Trailer() *message.Header {
	b.f.mu.Lock()
	defer b.f.mu.Unlock()
	return b.f.trailer
}

func (b body) Close() {
	f := b.f
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.givenUp {
		return
	}
	if f.closeSource(); f.direction == ofResponse {
		f.release()
	} else {
		f.finishIfIdle()
	}
}
