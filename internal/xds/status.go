package xds

import (
	"maps"
	"slices"
	"sync"
)

// Status is the state of one subscription.
type Status struct {
	TypeURL string
	// Names is nil for a wildcard.
	Names  []string
	Source string
	// Incremental is true once the source has answered in the delta protocol, which is silent about what has not changed.
	Incremental bool
	// Accepted is true once an update was. Version is then the last one that its resources were current in.
	Accepted bool
	Version  string
	// Rejection is nil unless the latest update was rejected.
	Rejection *Rejection
	Connected bool
	// Obstacle says why the source is not connected.
	Obstacle string
}

// Rejection is an update that was refused.
type Rejection struct {
	Version string
	Err     error
}

// Status lists the subscriptions that have started, oldest first. It may be called with or without the lock.
func (c *Client) Status() []Status {
	b := &c.board
	b.mu.Lock()
	defer b.mu.Unlock()
	var list []Status
	for _, place := range slices.Sorted(maps.Keys(b.posted)) {
		list = append(list, b.posted[place])
	}
	return list
}

// Changed returns a channel that is closed when any Status next changes. To miss no
// change, call it before Status.
func (c *Client) Changed() <-chan struct{} {
	b := &c.board
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.changed == nil {
		b.changed = make(chan struct{})
	}
	return b.changed
}

// board has a lock of its own, so that a long update does not hold up a look at it.
type board struct {
	mu      sync.Mutex
	places  uint64
	posted  map[uint64]Status
	changed chan struct{}
}

func (b *board) newPlace() uint64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.posted == nil {
		b.posted = make(map[uint64]Status)
	}
	b.places++
	return b.places
}

func (b *board) post(place uint64, status Status) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.posted[place] = status
	b.announce()
}

func (b *board) remove(place uint64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.posted, place)
	b.announce()
}

func (b *board) announce() {
	if b.changed != nil {
		close(b.changed)
		b.changed = nil
	}
}
