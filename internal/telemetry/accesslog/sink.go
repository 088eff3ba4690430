package accesslog

import (
	"io"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// flushDelay lets lines gather into one write.
	flushDelay = 50 * time.Millisecond
	// flushSize is enough to write without waiting for more.
	flushSize = 64 << 10
	// maxBuffered bounds the lines that wait behind a write.
	maxBuffered = 4 << 20
	// maxKept bounds a buffer that is kept for reuse after a burst.
	maxKept = 4 * flushSize
)

// sink is one destination, with the goroutine that writes to it.
type sink struct {
	path     string
	log      *slog.Logger
	counters *counters
	// Either stream or file is set.
	stream io.Writer
	file   atomic.Pointer[os.File]
	// users is guarded by the lock of Sinks.
	users int

	// wake says that there is work, and hurry that it should not wait.
	wake, hurry chan struct{}
	done        chan struct{}

	mu      sync.Mutex
	pending batch

	// troubled belongs to run. It keeps a lasting fault to one warning.
	troubled bool
}

// batch is the work for one turn of a sink's goroutine.
type batch struct {
	text           []byte
	lines, dropped uint64
	reopen, last   bool
}

func newSink(path string, log *slog.Logger, counters *counters) *sink {
	return &sink{
		path: path, log: log, counters: counters,
		wake: make(chan struct{}, 1), hurry: make(chan struct{}, 1), done: make(chan struct{}),
	}
}

// add queues a copy of line.
func (k *sink) add(line []byte) {
	k.mu.Lock()
	before := len(k.pending.text)
	if k.pending.last || before+len(line) > maxBuffered {
		k.pending.dropped++
		k.mu.Unlock()
		k.counters.dropped.Inc()
		return
	}
	k.pending.text = append(k.pending.text, line...)
	k.pending.lines++
	k.mu.Unlock()

	if before == 0 {
		signal(k.wake)
	}
	if before < flushSize && before+len(line) >= flushSize {
		signal(k.hurry)
	}
}

func (k *sink) reopen() { k.request(&k.pending.reopen) }

// stop makes the sink flush and end.
func (k *sink) stop() { k.request(&k.pending.last) }

func (k *sink) request(flag *bool) {
	k.mu.Lock()
	*flag = true
	k.mu.Unlock()
	signal(k.wake)
	signal(k.hurry)
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// wait reports whether a stopped sink ended by the deadline.
func (k *sink) wait(deadline time.Time) bool {
	select {
	case <-k.done:
		return true
	default:
	}
	select {
	case <-k.done:
		return true
	case <-time.After(time.Until(deadline)):
		k.closeFile() // This interrupts a write to a pipe.
		return false
	}
}

func (k *sink) run() {
	defer k.closeFile()
	var spare []byte
	for {
		<-k.wake
		select {
		case <-k.hurry:
		case <-time.After(flushDelay):
		}

		k.mu.Lock()
		work := k.pending
		k.pending = batch{text: spare[:0], last: work.last}
		k.mu.Unlock()

		if work.reopen {
			k.reopenFile()
		}
		k.write(work)
		if work.last {
			return
		}
		if spare = work.text; cap(spare) > maxKept {
			spare = nil
		}
	}
}

func (k *sink) write(work batch) {
	if len(work.text) == 0 {
		return
	}
	out := k.stream
	if out == nil {
		out = k.file.Load()
	}
	_, err := out.Write(work.text)
	switch {
	case k.troubled:
	case err != nil:
		k.log.Warn("cannot write access log, so lines are lost", "path", k.path, "error", err)
	case work.dropped > 0:
		k.log.Warn("access log takes lines too slowly, so some are dropped", "path", k.path)
	}
	k.troubled = err != nil || work.dropped > 0
	if err != nil {
		k.counters.failed.Add(work.lines)
	} else {
		k.counters.completed.Add(work.lines)
	}
}

func (k *sink) reopenFile() {
	if k.stream != nil {
		return
	}
	file, err := openFile(k.path)
	if err != nil {
		k.log.Warn("cannot reopen access log, so the old file stays in use", "path", k.path, "error", err)
		k.counters.reopenFailed.Inc()
		return
	}
	k.file.Swap(file).Close()
}

func (k *sink) closeFile() {
	if file := k.file.Load(); file != nil {
		file.Close()
	}
}
