package xds

import "sync"

// pauses counts who holds back the requests of each type.
type pauses struct {
	mu      sync.Mutex
	holders map[Type]int
	resumed chan struct{}
}

// Pause holds back the aggregated stream's requests of a type, answers included, until
// resume is called. A new stream still asks at once for a type that the last one had asked
// for. Pauses nest, and either call may be made with or without the lock.
func (c *Client) Pause(t Type) (resume func()) {
	p := &c.pauses
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.holders == nil {
		p.holders = make(map[Type]int)
	}
	p.holders[t]++
	return sync.OnceFunc(func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.holders[t]--; p.holders[t] == 0 && p.resumed != nil {
			close(p.resumed)
			p.resumed = nil
		}
	})
}

// check returns nil unless t is paused, and then a channel that is closed when any pause ends.
func (p *pauses) check(t Type) <-chan struct{} {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.holders[t] == 0 {
		return nil
	}
	if p.resumed == nil {
		p.resumed = make(chan struct{})
	}
	return p.resumed
}
