package source

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/secret/renewal"
)

const (
	// defaultInterval is for a value that states no expiry.
	defaultInterval = 5 * time.Minute
	// longestPause bounds a Retry-After, so that one odd reply cannot end all refreshing.
	longestPause = time.Hour
	// The longest back-off is shorter without a value, since requests then fail for want of one.
	longestRetryHolding, longestRetryLacking = 30 * time.Second, 3 * time.Second
)

// RetryAfter marks err as the server's wish not to be asked again for a while.
func RetryAfter(err error, pause time.Duration) error { return pauseError{err, pause} }

type pauseError struct {
	error
	pause time.Duration
}

func (e pauseError) Unwrap() error { return e.error }

// poller keeps a feed filled, one fetch at a time.
type poller struct {
	Sink
	fetch func(context.Context) (*Value, error)
	// interval is the configured longest time between fetches, or zero.
	interval time.Duration

	failures int
	// used holds the inputs' values at the last fetch.
	used           []*Value
	due, notBefore time.Time
}

func (p *poller) run(ctx context.Context) {
	inputChanged := make(chan struct{}, 1)
	defer p.Wake(inputChanged)()
	defer p.feed.demand.Close()
	for _, input := range p.feed.inputs {
		_ = input.Answer(ctx) // The fetch knows whether it can do without.
	}
	for ctx.Err() == nil {
		p.feed.demand.Serve(func() time.Time { return p.attempt(ctx) })
		_ = backoff.Sleep(ctx, renewal.ShortestInterval)
		// The demand takes no wish during the provider's pause.
		p.feed.demand.Rest(ctx, p.notBefore, nil)
		for p.feed.demand.Rest(ctx, p.due, inputChanged) {
			if p.inputsCallForFetch() {
				break
			}
		}
	}
}

func (p *poller) attempt(ctx context.Context) (notBefore time.Time) {
	p.used = p.inputValues()
	requested := time.Now()
	value, err := p.fetch(ctx)
	if ctx.Err() != nil {
		return time.Time{}
	}
	p.Report(value, err)
	if err == nil && p.feed.refuse(value) == nil {
		p.failures, p.due = 0, p.refreshAt(requested, value.expires)
		return time.Time{}
	}
	p.failures++
	p.due = time.Now().Add(p.retryDelay())
	if wish, ok := errors.AsType[pauseError](err); ok {
		p.notBefore = time.Now().Add(min(wish.pause, longestPause))
	}
	return p.notBefore
}

func (p *poller) refreshAt(requested, expires time.Time) time.Time {
	interval := p.interval
	if interval == 0 && expires.IsZero() {
		interval = defaultInterval
	}
	periodic := requested.Add(interval - rand.N(interval/10+1))
	if expires.IsZero() {
		return periodic
	}
	if due := renewal.Due(requested, expires); interval == 0 || due.Before(periodic) {
		return due
	}
	return periodic
}

func (p *poller) retryDelay() time.Duration {
	policy := backoff.Policy{Base: 2 * renewal.ShortestInterval, Max: longestRetryLacking}
	value, held := p.feed.Load()
	if !held {
		return policy.Delay(p.failures)
	}
	policy.Max = longestRetryHolding
	if value.expires.IsZero() {
		return policy.Delay(p.failures)
	}
	return min(policy.Delay(p.failures), renewal.Left(value.expires)/2)
}

// inputsCallForFetch is true for a new input that may end a failure, and for a new lasting
// one, such as a client secret, whose old tokens may have been revoked with it. The routine
// renewal of a short-lived input is no reason to fetch.
func (p *poller) inputsCallForFetch() bool {
	for i, value := range p.inputValues() {
		if value != nil && value != p.used[i] && (p.failures > 0 || value.expires.IsZero()) {
			return true
		}
	}
	return false
}

func (p *poller) inputValues() []*Value {
	values := make([]*Value, len(p.feed.inputs))
	for i, input := range p.feed.inputs {
		values[i], _ = input.Load()
	}
	return values
}
