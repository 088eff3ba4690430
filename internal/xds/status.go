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
		list = append(list, b.posted[place].status())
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

// round is a response that a topic has shared out. What it did not change is current in its
// version too, which is worked out when asked for and not told to each subscription.
type round struct {
	number      uint64
	version     string
	incremental bool
}

// outcome is how a subscription's updates have gone.
type outcome struct {
	accepted bool
	// version is the last one accepted, and round the number of the topic's round at that time.
	version   string
	round     uint64
	rejection *Rejection
}

func (o outcome) carriedInto(latest round) bool {
	return o.accepted && o.rejection == nil && latest.number > o.round
}

// versionAt returns the last version that the resources were current in.
func (o outcome) versionAt(latest round) string {
	if o.carriedInto(latest) {
		return latest.version
	}
	return o.version
}

// posting is a copy of what can change about a subscription.
type posting struct {
	sub *Subscription
	outcome
	incremental, connected bool
	obstacle               string
}

func (p posting) status() Status {
	latest := p.sub.topic.round
	return Status{
		TypeURL: p.sub.watch.Type.URL(), Names: p.sub.watch.Names, Source: p.sub.source.String(),
		Incremental: p.incremental || p.carriedInto(latest) && latest.incremental,
		Accepted:    p.accepted, Version: p.versionAt(latest), Rejection: p.rejection,
		Connected: p.connected, Obstacle: p.obstacle,
	}
}

// board has a lock of its own, so that a long update does not hold up a look at it.
type board struct {
	mu      sync.Mutex
	places  uint64
	posted  map[uint64]posting
	changed chan struct{}
}

func (b *board) newPlace() uint64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.posted == nil {
		b.posted = make(map[uint64]posting)
	}
	b.places++
	return b.places
}

// advance starts a topic's next round.
func (b *board) advance(t *topic, n *news) {
	b.mu.Lock()
	defer b.mu.Unlock()
	t.round = round{number: t.round.number + 1, version: n.version, incremental: n.incremental}
	b.announce()
}

func (b *board) post(place uint64, p posting) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.posted[place] = p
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
