package source

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/sendling/sendling/internal/secret/renewal"
)

const (
	// failureLogInterval spaces out the warnings of a source that keeps failing.
	failureLogInterval = 30 * time.Second
	// clockCheck is how soon watchers learn that sleep, or a step of the clock, has ended a value.
	clockCheck = 10 * time.Second
)

var errEmpty = errors.New("it is empty")

// Sink takes what a driver finds. It is safe for concurrent use. No error may quote a secret.
type Sink struct{ feed *Feed }

// Report is Set if err is nil, Withdraw if err is from [Gone], and else Fail.
func (k Sink) Report(value *Value, err error) {
	// The loss of an input is no word on what was fetched with it.
	if _, gone := err.(goneError); gone { //nolint:errorlint // Only the outermost mark counts.
		k.empty(err)
	} else if err != nil {
		k.Fail(err)
	} else {
		k.Set(value)
	}
}

// Set replaces the value. Empty text withdraws it, and a value that has expired is a failure.
func (k Sink) Set(value *Value) {
	f := k.feed
	if err := f.refuse(value); errors.Is(err, errEmpty) {
		k.empty(err)
		return
	} else if err != nil {
		f.update(func() bool {
			_, held := f.Load()
			if !held {
				f.lapsed = value
				f.schedule()
			}
			return f.fail(err, held) && !held
		})
		return
	}
	f.update(func() bool {
		if f.err != nil && !errors.Is(f.err, errPending) {
			f.log.Info("source works again")
		}
		f.err = nil
		f.warnings.Reset()
		f.refreshes.Inc()
		if old := f.value.Load(); old != nil && old.equal(value) {
			return false
		}
		f.log.Debug("source has a new value", "expires", value.expires)
		f.replace(value)
		return true
	})
}

func (f *Feed) refuse(value *Value) error {
	switch {
	case f.kind == Text && value.Text() == "":
		return errEmpty
	case value.expired():
		return fmt.Errorf("what it gave had expired at %s; renew that, or check the clocks", value.expires.UTC().Format(time.RFC3339))
	}
	return nil
}

// Fail reports a failure, and leaves the last value in place until it expires.
func (k Sink) Fail(err error) {
	f := k.feed
	f.update(func() bool {
		_, held := f.Load()
		return f.fail(err, held) && !held
	})
}

// Withdraw takes the value away, since its origin says that it is no more.
func (k Sink) Withdraw(why error) { k.empty(Gone(why)) }

func (k Sink) empty(why error) {
	f := k.feed
	f.update(func() bool {
		had := f.value.Load() != nil
		f.lapsed = nil
		if had {
			f.warnings.Reset()
			f.replace(nil)
		}
		return f.fail(why, false) || had
	})
}

// fail records err, and reports whether it is a new one. The caller holds mu.
func (f *Feed) fail(err error, held bool) (isNew bool) {
	isNew = f.err == nil || f.err.Error() != err.Error()
	f.err = err
	if errors.Is(err, errPending) {
		return isNew
	}
	f.failures.Inc()
	log := f.log.Debug
	// An input that has no value has said so itself.
	if _, repeats := errors.AsType[*MissingError](err); (held || !repeats) && f.warnings.Allow(failureLogInterval) {
		log = f.log.Warn
	}
	log("source failed", "error", err.Error(), "last_value_usable", held)
	return isNew
}

// replace needs mu. value may be nil.
func (f *Feed) replace(value *Value) {
	f.value.Store(value)
	f.since, f.lapsed = time.Now(), nil
	if value != nil {
		f.expires = value.expires
	}
	f.setGauges()
	f.schedule()
}

// setGauges needs mu.
func (f *Feed) setGauges() {
	f.expiresAt.Set(max(f.expires.Unix(), 0))
	if f.value.Load() == nil {
		f.valid.Set(0)
	} else {
		f.valid.Set(1)
	}
}

// schedule sets the time of the next checkClock, if one is needed. The caller holds mu.
func (f *Feed) schedule() {
	if f.expiry != nil {
		f.expiry.Stop()
	}
	switch value := f.value.Load(); {
	case value != nil && !value.expires.IsZero():
		f.expiry = time.AfterFunc(min(renewal.Left(value.expires), clockCheck), f.checkClock)
	case f.lapsed != nil:
		f.expiry = time.AfterFunc(clockCheck, f.checkClock)
	}
}

// checkClock tells the watchers of an expiry, or of its undoing. Load does not depend on it.
func (f *Feed) checkClock() {
	f.update(func() bool {
		defer f.schedule()
		switch value := f.value.Load(); {
		case value != nil && value.expired():
			f.err = expiredError(value, f.err)
			f.log.Warn("source has no value", "reason", f.err.Error())
			latest := cmp.Or(f.lapsed, value)
			f.replace(nil)
			f.lapsed = latest
		case f.lapsed != nil && !f.lapsed.expired():
			f.log.Info("source has its value back, since the clock was set back")
			f.err = nil
			f.replace(f.lapsed)
		default:
			return false
		}
		return true
	})
}

// Derive calls derive now, and after each change of an input, until ctx ends. The calls do
// not overlap, and each is over before the input's change is. It must not block. again
// calls it once more.
func (k Sink) Derive(ctx context.Context, derive func(again func())) {
	var mu sync.Mutex
	var again func()
	again = func() {
		mu.Lock()
		defer mu.Unlock()
		if ctx.Err() == nil {
			derive(again)
		}
	}
	for _, input := range k.feed.inputs {
		defer input.Watch(again)()
	}
	again()
	<-ctx.Done()
	// A call that is under way ends first.
	again()
}

// Wake signals wake, which must have a buffer, when an input changes.
func (k Sink) Wake(wake chan<- struct{}) (stop func()) {
	stops := make([]func(), len(k.feed.inputs))
	for i, input := range k.feed.inputs {
		stops[i] = input.Wake(wake)
	}
	return func() {
		for _, stop := range stops {
			stop()
		}
	}
}

// Gone marks err as the origin's word that the secret is no more. It must be the outermost wrapper.
func Gone(err error) error { return goneError{err} }

type goneError struct{ error }

func (e goneError) Unwrap() error { return e.error }
