package message

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"
)

// Causes of cancellation, besides a [Timeout].
var (
	// ErrClientClosed means that the client's connection ended.
	ErrClientClosed = errors.New("the client closed the connection")
	// ErrClientReset means that the client reset this stream.
	ErrClientReset = errors.New("the client reset the stream")
	// ErrExchangeOver is what anything still waiting on a finished request is told.
	ErrExchangeOver = errors.New("the exchange is over")
)

// Timeout names one of a request's deadlines, and is the cause when that one passes.
type Timeout uint8

// The deadlines that a request can have at once.
const (
	RequestTimeout Timeout = iota
	IdleTimeout
	MaxDurationTimeout
	RouteTimeout
	PerTryTimeout
	timeoutKinds
)

func (t Timeout) Error() string {
	return [...]string{"request", "stream idle", "maximum stream duration", "route", "per-try"}[t] + " timeout"
}

// Aborter interrupts something that is blocked on behalf of a request.
type Aborter interface {
	// Abort is called with the Lifetime locked. It must neither block nor use that
	// Lifetime, and a lock that it takes must never be held while calling one.
	Abort(cause error)
}

// Lifetime carries a request's cancellation and deadlines. It does the work of a
// context.Context without allocating, and is safe for concurrent use.
//
// Its one timer outlives the requests that reuse it and is moved only to fire earlier,
// so a busy connection sets deadlines without touching the runtime's timers.
type Lifetime struct {
	mu       sync.Mutex
	cause    error
	watchers []Aborter

	ctx       context.Context
	cancelCtx context.CancelCauseFunc

	deadlines [timeoutKinds]time.Time
	idle      time.Duration
	timer     *time.Timer
	firesAt   time.Time
}

// Cancel ends the request and stops its timer. The first cause stands.
func (l *Lifetime) Cancel(cause error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.cancel(cause)
	if l.timer != nil {
		l.timer.Stop()
		l.firesAt = time.Time{}
	}
}

// Abort is Cancel, so that one Lifetime can watch another.
func (l *Lifetime) Abort(cause error) { l.Cancel(cause) }

func (l *Lifetime) cancel(cause error) {
	if l.cause != nil {
		return
	}
	l.cause = cause
	for _, watcher := range l.watchers {
		watcher.Abort(cause)
	}
	clear(l.watchers)
	l.watchers = l.watchers[:0]
	if l.cancelCtx != nil {
		l.cancelCtx(cause)
	}
}

// renew ends the last request and leaves the timer running for the next.
func (l *Lifetime) renew() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.cancel(ErrExchangeOver)
	l.cause, l.ctx, l.cancelCtx = nil, nil, nil
	l.deadlines, l.idle = [timeoutKinds]time.Time{}, 0
}

// Err returns the cause of cancellation, or nil.
func (l *Lifetime) Err() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.cause
}

// Context returns a context that ends with the request. It allocates, so it is for
// paths that are about to wait.
func (l *Lifetime) Context() context.Context {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ctx == nil {
		l.ctx, l.cancelCtx = context.WithCancelCause(context.Background())
		if l.cause != nil {
			l.cancelCtx(l.cause)
		}
	}
	return l.ctx
}

// Watch has a aborted when the request is cancelled. If that has happened already, it
// returns the cause instead.
func (l *Lifetime) Watch(a Aborter) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.cause == nil {
		l.watchers = append(l.watchers, a)
	}
	return l.cause
}

// Unwatch undoes one Watch. It returns nil only if a was not aborted and never will be.
func (l *Lifetime) Unwatch(a Aborter) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if i := slices.Index(l.watchers, a); i >= 0 {
		l.watchers = slices.Delete(l.watchers, i, i+1)
	}
	return l.cause
}

// SetDeadline cancels the request with kind at the given time. The zero time clears it.
func (l *Lifetime) SetDeadline(kind Timeout, at time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.setDeadline(kind, at)
}

// SetIdleTimeout cancels the request when idle passes, counted from since, without a
// call to Touch. Zero turns that off.
func (l *Lifetime) SetIdleTimeout(idle time.Duration, since time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.idle = idle
	if idle > 0 {
		l.setDeadline(IdleTimeout, since.Add(idle))
	} else {
		l.setDeadline(IdleTimeout, time.Time{})
	}
}

// Touch records progress, which puts off the idle timeout.
func (l *Lifetime) Touch() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.idle > 0 {
		l.deadlines[IdleTimeout] = time.Now().Add(l.idle)
	}
}

func (l *Lifetime) setDeadline(kind Timeout, at time.Time) {
	l.deadlines[kind] = at
	if at.IsZero() || l.cause != nil || (!l.firesAt.IsZero() && !at.Before(l.firesAt)) {
		return
	}
	l.firesAt = at
	if l.timer == nil {
		l.timer = time.AfterFunc(time.Until(at), l.checkDeadlines)
	} else {
		l.timer.Reset(time.Until(at))
	}
}

func (l *Lifetime) checkDeadlines() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.firesAt = time.Time{}
	var first Timeout
	for kind, at := range l.deadlines {
		if !at.IsZero() && (l.deadlines[first].IsZero() || at.Before(l.deadlines[first])) {
			first = Timeout(kind)
		}
	}
	if at := l.deadlines[first]; !at.IsZero() && time.Until(at) <= 0 {
		l.cancel(first)
	} else {
		l.setDeadline(first, at)
	}
}
