package secret

import (
	"fmt"
	"io"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
)

// Value is a kind of secret.
type Value interface {
	Token | Key | Certificate | Trust | TicketKeys
}

// Handle gives the current value of one secret. It is safe for concurrent use.
type Handle[T Value] struct {
	name     string
	value    atomic.Pointer[T]
	optional atomic.Bool
	// refresh is set before the handle is shared.
	refresh func(refused *Token) <-chan struct{}

	mu      sync.Mutex
	changed chan struct{}
	vetters []*vetter[T]
	// expires outlasts the value, so that its loss can be explained.
	expires, since time.Time
}

// vetter reports at s why its user cannot work with an update.
type vetter[T Value] func(s compile.Scope, update *T)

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

// Optional reports whether users should go on without the secret while it is missing.
func (h *Handle[T]) Optional() bool { return h.optional.Load() }

// Refresh asks for a new token, since a peer refused this one. It returns a channel that is
// closed when the fetch has ended, well or not. It returns nil if there will be none: the
// token is pushed rather than fetched, is already replaced, or was asked for too recently.
func (h *Handle[T]) Refresh(refused *Token) <-chan struct{} {
	if h.refresh == nil {
		return nil
	}
	return h.refresh(refused)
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

// State describes the value without giving it away.
func (h *Handle[T]) State() compile.CredentialState {
	h.mu.Lock()
	defer h.mu.Unlock()
	value, held := h.Load()
	state := compile.CredentialState{Kind: compile.TrustCredential, Held: held, Expires: h.expires, Since: h.since}
	switch any(value).(type) {
	case *Token, *Key, *TicketKeys:
		state.Kind = compile.TokenCredential
	case *Certificate:
		state.Kind = compile.CertificateCredential
	}
	return state
}

func statedExpiry[T Value](value *T) time.Time {
	switch value := any(value).(type) {
	case *Token:
		return value.statedExpiry()
	case *Certificate:
		return value.TLS().Leaf.NotAfter
	}
	return time.Time{}
}

// Vet shows check each update from SDS or a file, until s is released. If it reports a
// problem, the update is a bad one for every user, as in Envoy.
func (h *Handle[T]) Vet(s compile.Scope, check func(s compile.Scope, update *T)) {
	added := new(vetter[T](check))
	h.mu.Lock()
	defer h.mu.Unlock()
	h.vetters = append(h.vetters, added)
	s.OnRelease(func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.vetters = slices.DeleteFunc(h.vetters, func(v *vetter[T]) bool { return v == added })
	})
}

// vet stops at the first user that objects, since the others would mostly repeat it.
func (h *Handle[T]) vet(report *compile.Resource, update *T) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, check := range h.vetters {
		if len(report.Problems()) == 0 {
			(*check)(report.Scope(), update)
		}
	}
}

func (h *Handle[T]) publish(value *T) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.value.Store(value)
	h.since = time.Now()
	if value != nil {
		h.expires = statedExpiry(value)
	}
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
