package orca

import (
	"slices"
	"sync"
	"time"
)

// Scale holds the weight that one endpoint's reports give it. It is safe for concurrent use.
type Scale struct {
	policy *Policy

	mu     sync.Mutex
	weight uint32
	// since is when the present run of reports began, and latest when it last went on.
	since, latest time.Time
}

// NewScale returns the scale of an endpoint that has yet to report.
func (p *Policy) NewScale() *Scale { return &Scale{policy: p} }

// Take ignores a report that lacks a rate or a utilization.
func (s *Scale) Take(r *Report) {
	weight := s.policy.weigh(r)
	if weight == 0 {
		return
	}
	now := time.Now()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.expired(now) {
		s.since = now
	}
	s.weight, s.latest = weight, now
}

func (s *Scale) expired(now time.Time) bool {
	return s.weight == 0 || now.Sub(s.latest) > s.policy.expiry
}

// read returns 0 during the blackout, and once the reports have stopped.
func (s *Scale) read(now time.Time) uint32 {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.expired(now) || now.Sub(s.since) < s.policy.blackout {
		return 0
	}
	return s.weight
}

// Weights reads the scales of one priority level. Those that show nothing get the median of the others.
func Weights(scales []*Scale) []uint32 {
	now, weights := time.Now(), make([]uint32, len(scales))
	var known []uint32
	for i, s := range scales {
		if weights[i] = s.read(now); weights[i] > 0 {
			known = append(known, weights[i])
		}
	}
	median := uint32(1)
	if n := len(known); n > 0 {
		slices.Sort(known)
		median = uint32((uint64(known[(n-1)/2]) + uint64(known[n/2])) / 2)
	}
	for i := range weights {
		if weights[i] == 0 {
			weights[i] = median
		}
	}
	return weights
}
