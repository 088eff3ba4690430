// Package spool keeps a reader that has stopped from holding up those who write to it.
package spool

import (
	"bytes"
	"errors"
	"io"
	"sync"
	"time"
)

const closePatience = time.Second

var errFull = errors.New("it is not being read fast enough")

// Writer queues lines, and loses those for which it has no room. It is safe for concurrent use.
type Writer struct {
	out      io.Writer
	capacity int
	lost     func(error)
	done     chan struct{}

	mu     sync.Mutex
	filled *sync.Cond
	lines  [][]byte
	size   int
	closed bool
}

// New queues up to capacity bytes, and calls lost for each line that does not reach out.
func New(out io.Writer, capacity int, lost func(error)) *Writer {
	w := &Writer{out: out, capacity: capacity, lost: lost, done: make(chan struct{})}
	w.filled = sync.NewCond(&w.mu)
	go w.drain()
	return w
}

// Write takes one line, and never waits.
func (w *Writer) Write(line []byte) (int, error) { return w.add(line, w.capacity) }

// Lesser returns a writer for lines that may fill only half of the queue.
func (w *Writer) Lesser() io.Writer { return lesser{w} }

type lesser struct{ queue *Writer }

func (l lesser) Write(line []byte) (int, error) { return l.queue.add(line, l.queue.capacity/2) }

func (w *Writer) add(line []byte, limit int) (int, error) {
	w.mu.Lock()
	fits := w.size+len(line) <= limit
	if fits {
		w.lines, w.size = append(w.lines, bytes.Clone(line)), w.size+len(line)
		w.filled.Signal()
	}
	w.mu.Unlock()
	if !fits {
		w.lost(errFull)
		return 0, errFull
	}
	return len(line), nil
}

func (w *Writer) drain() {
	defer close(w.done)
	for line, ok := w.next(); ok; line, ok = w.next() {
		if _, err := w.out.Write(line); err != nil {
			w.lost(err)
		}
	}
}

func (w *Writer) next() (line []byte, ok bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for len(w.lines) == 0 {
		if w.closed {
			return nil, false
		}
		w.filled.Wait()
	}
	line, w.lines[0] = w.lines[0], nil
	w.lines, w.size = w.lines[1:], w.size-len(line)
	return line, true
}

// Close waits a moment for what is queued. A write that is stuck cannot be ended, but no other follows it.
func (w *Writer) Close() {
	w.mu.Lock()
	w.closed = true
	w.filled.Signal()
	w.mu.Unlock()
	select {
	case <-w.done:
	case <-time.After(closePatience):
		w.mu.Lock()
		defer w.mu.Unlock()
		w.lines = nil
	}
}
