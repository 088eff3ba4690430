package jwks

import (
	"sync/atomic"
	"time"

	"github.com/sendling/sendling/internal/message"
)

// Source is where a provider's current keys are read. It is safe for concurrent use.
type Source struct {
	current atomic.Pointer[snapshot]
	// refetches is nil unless the keys are remote.
	refetches *refetches
}

type snapshot struct {
	set *Set
	// staleAt is zero for keys that never go stale.
	staleAt time.Time
}

// Keys returns the key set, or nil if none was fetched yet or the last is too stale. The
// pointer changes only when the document does.
func (s *Source) Keys(now time.Time) *Set {
	held := s.current.Load()
	if held == nil || !held.staleAt.IsZero() && !now.Before(held.staleAt) {
		return nil
	}
	return held.set
}

// Refetch looks for a key ID that the set lacks, and returns what Keys then does. It waits
// for at most a second, and not at all if the keys are local or were refetched too recently.
func (s *Source) Refetch(req *message.Request, kid string) *Set {
	if s.refetches != nil {
		s.refetches.await(req, kid)
	}
	return s.Keys(time.Now())
}

// replace leaves the last keys in place if the document is bad.
func (s *Source) replace(document []byte, staleAt time.Time) error {
	var previous *Set
	if held := s.current.Load(); held != nil {
		previous = held.set
	}
	set, err := parseSet(document, previous)
	if err == nil {
		s.current.Store(&snapshot{set: set, staleAt: staleAt})
	}
	return err
}
