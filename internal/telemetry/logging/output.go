package logging

import (
	"fmt"
	"io"
	"log/slog"
	"os"
	"sync"
)

// output is shared by a handler and those derived from it.
type output struct {
	mu sync.Mutex
	w  io.Writer
	// file is nil unless the log has one of its own.
	file *os.File
}

func (o *output) write(line []byte) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	_, err := o.w.Write(line)
	return err
}

// UseFile appends the log to a file, which stays open for the life of the process.
// If it cannot be opened, the log goes where it went before.
func (h *Handler) UseFile(path string) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	if err != nil {
		return fmt.Errorf("%w; name a writable file in a folder that exists", err)
	}
	h.out.mu.Lock()
	defer h.out.mu.Unlock()
	if h.out.file != nil {
		_ = h.out.file.Close()
	}
	h.out.w, h.out.file = file, file
	return nil
}

// Reopen opens log's file again, if [Handler.UseFile] gave it one, after that was rotated.
func Reopen(log *slog.Logger) {
	h, ok := log.Handler().(*Handler)
	if !ok {
		return
	}
	h.out.mu.Lock()
	file := h.out.file
	h.out.mu.Unlock()
	if file == nil {
		return
	}
	if err := h.UseFile(file.Name()); err != nil {
		log.Error("cannot reopen the log; the old file stays in use", "error", err)
	}
}
