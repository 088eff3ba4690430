package logging

import (
	"fmt"
	"io"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/sendling/sendling/internal/telemetry/spool"
)

// backlog bounds the lines that wait for a reader.
const backlog = 4 << 20

// output is shared by a handler and those derived from it.
type output struct {
	// writing is held throughout a write, which may never end.
	writing sync.Mutex
	stream  io.Writer
	// file takes the place of stream if the log has one of its own.
	file atomic.Pointer[os.File]
	// queue is nil unless the log is spooled.
	queue     atomic.Pointer[spool.Writer]
	onDropped atomic.Pointer[func()]
}

func (o *output) add(line []byte) (err error) {
	if queue := o.queue.Load(); queue != nil {
		_, err = queue.Write(line)
	} else {
		_, err = o.Write(line)
	}
	return err
}

// Write waits for the reader.
func (o *output) Write(line []byte) (int, error) {
	o.writing.Lock()
	defer o.writing.Unlock()
	for {
		file := o.file.Load()
		if file == nil {
			return o.stream.Write(line)
		}
		// A file that was replaced meanwhile has been closed.
		if n, err := file.Write(line); err == nil || file == o.file.Load() {
			return n, err
		}
	}
}

func (o *output) open(path string, flags int) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE|flags, 0o644)
	if err != nil {
		return fmt.Errorf("%w; name a writable file in a folder that exists", err)
	}
	if old := o.file.Swap(file); old != nil {
		_ = old.Close()
	}
	return nil
}

// UseFile appends the log to a file, which stays open for the life of the process.
// If it cannot be opened, the log goes where it went before.
func (h *Handler) UseFile(path string) error { return h.out.open(path, 0) }

// Reopen opens log's file again, if [Handler.UseFile] gave it one, after that was rotated.
func Reopen(log *slog.Logger) {
	h, ok := log.Handler().(*Handler)
	if !ok || h.out.file.Load() == nil {
		return
	}
	// A named pipe that has lost its reader would block the open.
	if err := h.out.open(h.out.file.Load().Name(), syscall.O_NONBLOCK); err != nil {
		log.Error("cannot reopen the log; the old file stays in use", "error", err)
	}
}

// Spool keeps whoever logs from waiting for the log's reader: lines queue, and are dropped when
// the queue is full. flush ends the log, and waits a moment for what is queued.
func Spool(log *slog.Logger) (flush func()) {
	h, ok := log.Handler().(*Handler)
	if !ok {
		return func() {}
	}
	queue := spool.New(h.out, backlog, func(error) {
		if count := h.out.onDropped.Load(); count != nil {
			(*count)()
		}
	})
	h.out.queue.Store(queue)
	return queue.Close
}

// CountDropped has count called for each line that a spooled log loses from now on.
func CountDropped(log *slog.Logger, count func()) {
	if h, ok := log.Handler().(*Handler); ok {
		h.out.onDropped.Store(&count)
	}
}
