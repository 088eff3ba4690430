// Package source keeps secrets fresh, wherever they come from. The proxy and the token
// server share it.
//
// A [Driver] knows one kind of source. This package does what is the same for all: naming,
// chaining, sharing across reloads, the schedule of fetches, expiry, logs and statistics.
package source

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sendling/sendling/internal/secret/renewal"
	"github.com/sendling/sendling/internal/telemetry/logging"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// errPending is the state of a source that has neither given a value nor failed.
var errPending = errors.New("it has not answered yet")

// Feed is one running source. It is safe for concurrent use.
type Feed struct {
	name   string
	kind   Kind
	inputs []*Feed
	// demand is nil unless the source is fetched.
	demand *renewal.Demand
	value  atomic.Pointer[Value]

	log                 *slog.Logger
	refreshes, failures *stats.Counter
	valid, expiresAt    *stats.Gauge

	mu       sync.Mutex
	watchers map[*func()]struct{}
	// err is the last failure, unless a success has followed.
	err    error
	since  time.Time
	expiry *time.Timer
	// lapsed is the latest value while it counts as expired, which a clock that is corrected may undo.
	lapsed *Value
	// expires outlasts the value.
	expires  time.Time
	stopped  bool
	warnings logging.Throttle
}

// Name returns the source's name. That of a nested one is a path, as in billing.oauth2.client.secret.
func (f *Feed) Name() string { return f.name }

// Kind returns what the source gives.
func (f *Feed) Kind() Kind { return f.kind }

// Load returns the value, unless there is none or it has expired. The pointer changes only
// when the value does.
func (f *Feed) Load() (*Value, bool) {
	if value := f.value.Load(); value != nil && !value.expired() {
		return value, true
	}
	return nil, false
}

// Need is Load with a [*MissingError] that says why there is no value.
func (f *Feed) Need() (*Value, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if value, ok := f.Load(); ok {
		return value, nil
	}
	return nil, &MissingError{Source: f.name, Cause: f.cause()}
}

// NeedText is Need for a source that gives text.
func (f *Feed) NeedText() (string, error) {
	value, err := f.Need()
	if err != nil {
		return "", err
	}
	return value.Text(), nil
}

// cause says why there is no value. The caller holds mu.
func (f *Feed) cause() error {
	if value := f.value.Load(); value != nil {
		return expiredError(value, f.err)
	}
	return f.err
}

func expiredError(value *Value, lastFailure error) error {
	at := value.expires.UTC().Format(time.RFC3339)
	if lastFailure != nil {
		// Not wrapped, since an expiry must not be taken for whatever that was.
		return fmt.Errorf("it expired at %s, and renewing it failed: %s", at, lastFailure.Error())
	}
	return fmt.Errorf("it expired at %s", at)
}

// MissingError is the lack of a source's value.
type MissingError struct {
	Source string
	Cause  error
}

func (e *MissingError) Error() string {
	return fmt.Sprintf("source %q has no value: %v", e.Source, e.Cause)
}

func (e *MissingError) Unwrap() error { return e.Cause }

// Status is what may be shown of a source.
type Status struct {
	Held bool
	// Pending is true until the source has given a value or failed.
	Pending bool
	// Since is when the value last changed. Expires is zero if it has no end.
	Since, Expires time.Time
	// Err is why there is no value or, if there is one, why it was not renewed.
	Err error
}

// Status describes the source without giving its value away.
func (f *Feed) Status() Status {
	f.mu.Lock()
	defer f.mu.Unlock()
	status := Status{Since: f.since, Err: f.err, Pending: f.pending()}
	if value, ok := f.Load(); ok {
		status.Held, status.Expires = true, value.expires
	} else {
		status.Err = f.cause()
	}
	return status
}

// pending needs mu.
func (f *Feed) pending() bool { return f.value.Load() == nil && errors.Is(f.err, errPending) }

// Watch calls changed after each change of the value, and of the reason for having none.
// Calls may overlap, or come just after stop. They hold no lock of f's, and must not block.
func (f *Feed) Watch(changed func()) (stop func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.watchers == nil {
		f.watchers = make(map[*func()]struct{})
	}
	f.watchers[&changed] = struct{}{}
	return func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		delete(f.watchers, &changed)
	}
}

// Wake is Watch for a goroutine that selects. wake must have a buffer.
func (f *Feed) Wake(wake chan<- struct{}) (stop func()) {
	return f.Watch(func() {
		select {
		case wake <- struct{}{}:
		default:
		}
	})
}

// Answer waits until the source has given a value or failed, and returns why it has none.
func (f *Feed) Answer(ctx context.Context) error {
	changed := make(chan struct{}, 1)
	defer f.Wake(changed)()
	for f.Status().Pending && ctx.Err() == nil {
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
	_, err := f.Need()
	return err
}

// update runs change under mu, and then tells the watchers if it reports that there is news.
func (f *Feed) update(change func() (news bool)) {
	var watchers []*func()
	f.mu.Lock()
	if !f.stopped && change() {
		watchers = slices.Collect(maps.Keys(f.watchers))
	}
	f.mu.Unlock()
	for _, changed := range watchers {
		(*changed)()
	}
}

// Refresh asks for a new value, since a peer refused this text. It returns a channel that
// is closed when the fetch has ended and the watchers know, or nil if there will be none.
func (f *Feed) Refresh(refused string) <-chan struct{} {
	if value, ok := f.Load(); !ok || f.kind != Text || value.Text() != refused {
		return nil
	}
	if f.demand != nil {
		return f.demand.Ask()
	}
	for _, input := range f.inputs {
		if over := input.Refresh(refused); over != nil {
			return over
		}
	}
	return nil
}
