// Package panics keeps a bug that one request or connection runs into from ending the process.
package panics

import (
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"strings"
	"sync/atomic"
	"time"

	"github.com/sendling/sendling/internal/telemetry/logging"
)

// Error is a panic that was recovered. It holds nothing that the code was working on, since
// that may be a secret: neither the panic's own value nor the arguments on the stack.
type Error struct {
	what, stack string
	reported    atomic.Bool
}

func (e *Error) Error() string { return "panicked with " + e.what }

// Is reports whether err is, or wraps, an [Error].
func Is(err error) bool {
	_, ok := errors.AsType[*Error](err)
	return ok
}

// describe must be called while the stack that panicked is still there.
func describe(recovered any) *Error {
	switch cause := recovered.(type) {
	case *Error:
		return cause
	case runtime.Error:
		return &Error{what: cause.Error(), stack: stack()}
	}
	return &Error{what: fmt.Sprintf("a value of type %T", recovered), stack: stack()}
}

func stack() string {
	const ownFrames, mostFrames = 4, 64
	calls := make([]uintptr, mostFrames)
	frames := runtime.CallersFrames(calls[:runtime.Callers(ownFrames, calls)])
	var text strings.Builder
	for more := true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		fmt.Fprintf(&text, "%s (%s:%d)\n", frame.Function, frame.File, frame.Line)
	}
	return text.String()
}

// Catch returns work's panic as an *[Error], or nil. The caller hands that to a [Reporter], or
// panics with it on a goroutine that has one.
func Catch(work func()) (fault error) {
	defer func() {
		if recovered := recover(); recovered != nil {
			fault = describe(recovered)
		}
	}()
	work()
	return nil
}

// Reporter counts and logs panics. A nil one recovers from none, so that tests and fuzzers see them.
type Reporter struct {
	log   *slog.Logger
	count func()
	quiet logging.Throttle
}

// NewReporter returns a Reporter that calls count for each panic.
func NewReporter(log *slog.Logger, count func()) *Reporter { return &Reporter{log: log, count: count} }

// Recover must be deferred itself. After a panic it reports it, and gives it to then, unless that is nil.
func (r *Reporter) Recover(then func(fault error)) {
	if r == nil {
		return
	}
	if recovered := recover(); recovered != nil {
		fault := describe(recovered)
		if r.Report(fault); then != nil {
			then(fault)
		}
	}
}

// Do returns work's error, or its panic once that is reported.
func (r *Reporter) Do(work func() error) (err error) {
	defer r.Recover(func(fault error) { err = fault })
	return work()
}

// Report acts on err if it is a panic that has not been reported yet.
func (r *Reporter) Report(err error) {
	fault, ok := errors.AsType[*Error](err)
	if r == nil || !ok || fault.reported.Swap(true) {
		return
	}
	// A peer that has found a bug can run into it at will.
	if r.count(); r.quiet.Allow(time.Second) {
		r.log.Error("a request or connection panicked, and was ended; please report this", "panic", fault.what, "stack", fault.stack)
	}
}
