package secret

import (
	"fmt"
	"io"
	"log/slog"
	"sync"
	"sync/atomic"

	"github.com/sendling/sendling/internal/message"
)

// Value is a kind of secret.
type Value interface {
	Token | Certificate | Trust
}

// Handle gives the current value of one secret. It is safe for concurrent use.
type Handle[T Value] struct {
	name  string
	value atomic.Pointer[T]

	mu      sync.Mutex
	changed chan struct{}
}

// Name returns the secret's name. One that is written inline goes by its file, or by "inline".
func (h *Handle[T]) Name() string { return h.name }

// Load returns the current value, which must not be changed. It reports false if there
// is none, or if it is a token that has expired. The pointer changes only when the value does.
func (h *Handle[T]) Load() (*T, bool) {
	value := h.value.Load()
	if value == nil {
		return nil, false
	}
	if token, ok := any(value).(*Token); ok && token.expired() {
		return nil, false
	}
	return value, true
}

// Changed returns a channel that is closed when the value next changes, or is lost.
// To miss no change, call it before Load.
func (h *Handle[T]) Changed() <-chan struct{} {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.changed == nil {
		h.changed = make(chan struct{})
	}
	return h.changed
}

func (h *Handle[T]) publish(value *T) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.value.Store(value)
	if h.changed != nil {
		close(h.changed)
		h.changed = nil
	}
}

// redacted hides the type that embeds it from fmt, slog and JSON.
type redacted struct{}

func (redacted) Format(f fmt.State, _ rune)   { _, _ = io.WriteString(f, message.Redacted) }
func (redacted) LogValue() slog.Value         { return slog.StringValue(message.Redacted) }
func (redacted) MarshalText() ([]byte, error) { return []byte(message.Redacted), nil }
