package jwks

import (
	"slices"
	"sync"
	"time"

	"github.com/sendling/sendling/internal/message"
)

const (
	// refetchPatience is how long after a refetch was asked for requests still wait on it.
	refetchPatience = time.Second
	// refetchPause follows a refetch that was in vain. One that finds its key costs nothing,
	// since only the issuer can bring that about.
	refetchPause = 3 * time.Second
	// maxAwaitedIDs lets any number of requests wait for a real new key, but few of a
	// burst of invented ones.
	maxAwaitedIDs = 8
)

// refetches passes requests' wishes for new keys to the goroutine that fetches.
type refetches struct {
	// wanted holds a value while pending is yet to be claimed.
	wanted chan struct{}

	mu          sync.Mutex
	pending     *refetch
	pausedUntil time.Time
	stopped     bool
}

type refetch struct {
	kids     []string
	deadline time.Time
	done     chan struct{}
}

func newRefetches() *refetches { return &refetches{wanted: make(chan struct{}, 1)} }

func (r *refetches) await(req *message.Request, kid string) {
	joined := r.join(kid)
	if joined == nil {
		return
	}
	timer := time.NewTimer(time.Until(joined.deadline))
	defer timer.Stop()
	select {
	case <-joined.done:
	case <-timer.C:
	case <-req.Context().Done():
	}
}

// join returns the refetch to wait for, which it may start, or nil.
func (r *refetches) join(kid string) *refetch {
	now := time.Now()
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.stopped || now.Before(r.pausedUntil) {
		return nil
	}
	if r.pending == nil {
		r.pending = &refetch{deadline: now.Add(refetchPatience), done: make(chan struct{})}
		r.wanted <- struct{}{}
	}
	if !slices.Contains(r.pending.kids, kid) {
		if len(r.pending.kids) == maxAwaitedIDs {
			return nil
		}
		r.pending.kids = append(r.pending.kids, kid)
	}
	return r.pending
}

// claim reports whether the fetch that is about to start answers a wish. One that is
// already under way does not, since it may have been answered before the key was published.
func (r *refetches) claim() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	select {
	case <-r.wanted:
	default:
	}
	return r.pending != nil
}

// finish ends the claimed refetch. before and after are the keys on either side of it, or nil.
func (r *refetches) finish(before, after *Set) {
	r.mu.Lock()
	defer r.mu.Unlock()
	arrived := func(kid string) bool { return after != nil && after.Has(kid) && (before == nil || !before.Has(kid)) }
	if !slices.ContainsFunc(r.pending.kids, arrived) {
		r.pausedUntil = time.Now().Add(refetchPause)
	}
	close(r.pending.done)
	r.pending = nil
}

// stop lets go of the waiting requests once nothing fetches any more.
func (r *refetches) stop() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stopped = true
	if r.pending != nil {
		close(r.pending.done)
	}
}
