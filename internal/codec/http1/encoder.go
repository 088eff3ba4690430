package http1

import (
	"sync/atomic"

	"github.com/sendling/sendling/internal/message"
)

const (
	// flushAt is how much output is worth a write even though more is ready.
	flushAt = 32 << 10
	// maxCopied is the largest chunk for which a copy costs less than another write.
	maxCopied = bulkBuffer
)

// encoder sends a body after the head that its writer holds.
type encoder struct {
	out      *writer
	body     message.Body
	framing  framing
	trailers bool
	// served is the request whose response this is. It is nil for a request's body.
	served *message.Request

	// length is the declared length, and pulled what the body has given so far.
	length, pulled int64
	// chunk was pulled and has yet to be written.
	chunk []byte
	// The byte that would complete a declared length waits for the body's end, so that
	// a body that then fails, or goes on, does not look whole.
	lastByte byte
	holding  bool

	// touched and ended record the first and the last call of the body's Next.
	touched, ended bool
	// sharedEnded, if not nil, is a copy of ended for other goroutines.
	sharedEnded *atomic.Bool
}

// gather buffers as much of the body as is ready and fits within limit, and reports
// whether that was all of it. It writes nothing.
func (e *encoder) gather(limit int) (whole bool, err error) {
	for !e.ended {
		if !e.body.Ready() {
			return false, nil
		}
		if err := e.pull(); err != nil || len(e.out.buffered())+len(e.chunk) > limit {
			return false, err
		}
		e.copyChunk()
	}
	return true, e.terminate()
}

// run sends the body, or what gather left of it.
func (e *encoder) run() error {
	for {
		if err := e.writeChunk(); err != nil {
			return err
		}
		if e.ended {
			break
		}
		if len(e.out.buffered()) >= flushAt || !e.body.Ready() {
			if err := e.flushPart(); err != nil {
				return err
			}
		}
		if err := e.pull(); err != nil {
			return err
		}
	}
	if err := e.terminate(); err != nil {
		return err
	}
	return e.out.flush()
}

// flushPart sends what is buffered, unless the peer would take it for the whole message.
func (e *encoder) flushPart() error {
	if e.framing == byLength && e.length == 0 {
		return nil
	}
	if err := e.out.flush(); err != nil {
		return err
	}
	e.progress()
	return nil
}

func (e *encoder) progress() {
	if e.served != nil {
		e.served.Touch()
	}
}

func (e *encoder) pull() error {
	e.touched = true
	chunk, err := e.body.Next()
	ended := isEOF(err)
	if err != nil && !ended {
		return err
	}
	e.pulled += int64(len(chunk))
	if e.framing == byLength {
		if e.pulled > e.length || (ended && e.pulled < e.length) {
			return errBodyLength
		}
		if last := len(chunk) - 1; e.pulled == e.length && !ended && last >= 0 {
			e.lastByte, e.holding, chunk = chunk[last], true, chunk[:last]
		}
	}
	e.chunk, e.ended = chunk, ended
	if e.sharedEnded != nil {
		e.sharedEnded.Store(ended)
	}
	return nil
}

func (e *encoder) writeChunk() error {
	size := len(e.chunk)
	standsAlone := e.framing != byChunks && len(e.out.buffered()) == 0
	if size <= smallBuffer || (size <= maxCopied && !standsAlone) {
		e.copyChunk()
		return nil
	}
	e.openChunk()
	_ = e.out.flush() // the write repeats its error
	// In pieces, so that a slow reader of a huge chunk is seen to make progress.
	for rest := e.chunk; len(rest) > 0; {
		n := min(len(rest), 4*bulkBuffer)
		if err := e.out.write(rest[:n]); err != nil {
			return err
		}
		rest = rest[n:]
		e.progress()
	}
	e.closeChunk()
	return nil
}

func (e *encoder) copyChunk() {
	if len(e.chunk) > 0 {
		e.openChunk()
		e.out.bytes(e.chunk)
		e.closeChunk()
	}
}

func (e *encoder) openChunk() {
	if e.framing == byChunks {
		e.out.number(int64(len(e.chunk)), 16)
		e.out.text(crlf)
	}
}

func (e *encoder) closeChunk() {
	if e.framing == byChunks {
		e.out.text(crlf)
	}
	e.count(len(e.chunk))
	e.chunk = nil
}

func (e *encoder) count(sent int) {
	if e.served != nil {
		e.served.Info.BytesSent.Add(int64(sent))
	}
}

// terminate buffers what completes the message.
func (e *encoder) terminate() error {
	if e.holding {
		e.out.bytes([]byte{e.lastByte})
		e.count(1)
	}
	if e.framing != byChunks {
		return nil
	}
	e.out.text("0\r\n")
	if e.trailers {
		if err := e.out.fields(e.body.Trailer()); err != nil {
			e.out.discard() // some clients take the last chunk for the end
			return err
		}
	}
	e.out.text(crlf)
	return nil
}
