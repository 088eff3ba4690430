// Package renewal holds the rules for when a credential is fetched again.
package renewal

import (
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
)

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
}

// NewDemand returns a Demand with nothing asked for.
func NewDemand() *Demand { return &Demand{asked: make(chan struct{}, 1)} }

// Ask returns a channel that is closed when a fetch has ended, or nil if it is too soon for one.
func (d *Demand) Ask() <-chan struct{} {
	d.mu.Lock()
	defer d.mu.Unlock()
	if now := time.Now(); d.over == nil && !now.Before(d.notBefore) {
		d.over, d.notBefore = make(chan struct{}), now.Add(DemandInterval)
		d.asked <- struct{}{}
	}
	return d.over
}

// Asked tells the fetcher that it is wanted.
func (d *Demand) Asked() <-chan struct{} { return d.asked }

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
