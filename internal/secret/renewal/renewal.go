// Package renewal holds the rules for when a credential is fetched again.
package renewal

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"
)

const (
	// ShortestInterval is the least time between two fetches, whatever prompts them.
	ShortestInterval = 100 * time.Millisecond
	// DemandInterval is the least time between two fetches that refusals prompt. Any client
	// can provoke a refusal, and must not be able to flood the identity provider by it.
	DemandInterval = 10 * time.Second
	// glance is the longest that a fetcher waits without a look at the wall clock.
	glance = time.Second
)

// Left returns the time until t by whichever clock is further on. The monotonic one, and so every
// timer, stands still while the machine sleeps, and the wall clock may be set back.
func Left(t time.Time) time.Duration {
	now := time.Now()
	return min(t.Sub(now), t.Round(0).Sub(now))
}

// Passed reports whether a credential that is good until expires has ended. The zero time is never.
func Passed(expires time.Time) bool { return !expires.IsZero() && Left(expires) <= 0 }

// Due returns a time at 45% to 55% of a credential's life, so that replicas do not ask in step.
func Due(requested, expires time.Time) time.Time {
	twentieth := max(expires.Sub(requested)/20, 0)
	return requested.Add(9*twentieth + rand.N(2*twentieth+1))
}

// Demand carries the wish for an early fetch from many users to one fetcher.
type Demand struct {
	asked chan struct{}

	mu sync.Mutex
	// over is nil unless a fetch is asked for or under way.
	over      chan struct{}
	notBefore time.Time
	closed    bool
}

// NewDemand returns a Demand with nothing asked for.
func NewDemand() *Demand { return &Demand{asked: make(chan struct{}, 1)} }

// Ask returns a channel that is closed when a fetch has ended, or nil if it is too soon for one.
func (d *Demand) Ask() <-chan struct{} {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.over == nil && !d.closed && Left(d.notBefore) <= 0 {
		d.over, d.notBefore = make(chan struct{}), time.Now().Add(DemandInterval)
		d.asked <- struct{}{}
	}
	return d.over
}

// Close says that the fetcher has stopped, so that nobody waits for it.
func (d *Demand) Close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.over != nil {
		close(d.over)
	}
	d.over, d.closed = nil, true
}

// Rest returns when a fetch is due or asked for, or ctx has ended. It returns true if news came first.
func (d *Demand) Rest(ctx context.Context, due time.Time, news <-chan struct{}) bool {
	for left := Left(due); left > 0; left = Left(due) {
		select {
		case <-time.After(min(left, glance)):
		case <-news:
			return true
		case <-d.asked:
			d.asked <- struct{}{} // It stands until Serve.
			return false
		case <-ctx.Done():
			return false
		}
	}
	return false
}

// Serve runs fetch, which answers all who ask before it returns. It returns the time before
// which the provider wants no other fetch, or the zero time.
func (d *Demand) Serve(fetch func() (notBefore time.Time)) {
	d.mu.Lock()
	if d.over == nil {
		d.over = make(chan struct{})
	}
	select {
	case <-d.asked:
	default:
	}
	d.mu.Unlock()

	notBefore := fetch()

	d.mu.Lock()
	defer d.mu.Unlock()
	close(d.over)
	d.over = nil
	if notBefore.After(d.notBefore) {
		d.notBefore = notBefore
	}
}
