package accesslog

import (
	"sync"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
)

const (
	// maxMessage keeps a message well within the 4 MiB that gRPC servers take by default.
	maxMessage = 1 << 20
	// entryField is the number of log_entry, in the lists of both HTTP and TCP entries.
	entryField = 1
)

// patience is how long one logger lets entries gather: until they have this size, or for this time.
type patience struct {
	size     int
	interval time.Duration
}

// queue holds the entries that wait for a stream. They are encoded, so that their size is
// exact and they keep nothing of a request alive.
type queue struct {
	// sooner says that due has moved.
	sooner chan struct{}

	mu      sync.Mutex
	waiting entryList
	due     time.Time
	closed  bool
}

// entryList is the wire form of a list of entries.
type entryList struct {
	encoded []byte
	count   uint64
}

// add copies entry, and reports whether there was room.
func (q *queue) add(entry []byte, p patience) bool {
	due := time.Now()
	q.mu.Lock()
	defer q.mu.Unlock()
	list := &q.waiting
	if q.closed || len(entry) > maxMessage || len(list.encoded)+len(entry) > maxBuffered {
		return false
	}
	list.encoded = protowire.AppendBytes(protowire.AppendTag(list.encoded, entryField, protowire.BytesType), entry)
	if len(list.encoded) < p.size {
		due = due.Add(p.interval)
	}
	if list.count++; list.count == 1 || due.Before(q.due) {
		q.due = due
		signal(q.sooner)
	}
	return true
}

// close makes what is waiting due, and refuses more.
func (q *queue) close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed, q.due = true, time.Time{}
	signal(q.sooner)
}

// await reports true once entries are due, and false once there will be none or cancel is closed.
func (q *queue) await(cancel <-chan struct{}) bool {
	for {
		q.mu.Lock()
		count, due, closed := q.waiting.count, q.due, q.closed
		q.mu.Unlock()

		var timeUp <-chan time.Time
		switch wait := time.Until(due); {
		case count > 0 && wait <= 0:
			return true
		case count > 0:
			timeUp = time.After(wait)
		case closed:
			return false
		}
		select {
		case <-timeUp:
		case <-q.sooner:
		case <-cancel:
			return false
		}
	}
}

// take removes the oldest entries, until they have limit bytes or more.
func (q *queue) take(limit int) (taken entryList) {
	q.mu.Lock()
	defer q.mu.Unlock()
	list := &q.waiting
	if len(list.encoded) <= limit {
		taken, *list = *list, entryList{}
		return taken
	}
	end := 0
	for ; end < limit; taken.count++ {
		_, _, size := protowire.ConsumeField(list.encoded[end:])
		end += size
	}
	taken.encoded = list.encoded[:end:end]
	list.encoded, list.count = list.encoded[end:], list.count-taken.count
	return taken
}
