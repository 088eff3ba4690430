// Package series keeps statistics whose labels come from traffic: it finds them by a
// comparable key, bounds their number, and drops those that fall idle.
package series

import (
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Unlimited is the limit for a row that must be added.
const Unlimited = math.MaxUint64

// Table is safe for concurrent use. The zero value is ready.
type Table[Key comparable, Stats any] struct {
	mu   sync.RWMutex
	rows map[Key]*Row[Stats]
	// weight changes under mu.
	weight atomic.Uint64
}

// Row is the statistics with one set of labels.
type Row[Stats any] struct {
	Stats Stats

	source *stats.Foreign
	weight uint64
	users  atomic.Int64
	// used says that the row was let go since the last sweep, which spares its users a look at the clock.
	used atomic.Bool
	// idleSince is under the table's lock.
	idleSince time.Time
}

// Hold returns the row of key, which stays until it is released, or nil if there is none.
func (t *Table[Key, Stats]) Hold(key *Key) *Row[Stats] {
	t.mu.RLock()
	defer t.mu.RUnlock()
	row := t.rows[*key]
	if row != nil {
		row.users.Add(1)
	}
	return row
}

// Add is Hold for a row that may be new. It returns nil if the weights would add up to more than limit.
func (t *Table[Key, Stats]) Add(key Key, weight, limit uint64, build func() (Stats, *stats.Foreign)) *Row[Stats] {
	if t.Weight()+weight > limit {
		// A flood of new labels does not get to hold up the other rows.
		return t.Hold(&key)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	row := t.rows[key]
	if row == nil {
		if t.Weight()+weight > limit {
			return nil
		}
		if t.rows == nil {
			t.rows = make(map[Key]*Row[Stats])
		}
		row = &Row[Stats]{weight: weight}
		row.Stats, row.source = build()
		t.rows[key] = row
		t.weight.Add(weight)
	}
	row.users.Add(1)
	return row
}

// Weight returns that of all rows.
func (t *Table[Key, Stats]) Weight() uint64 { return t.weight.Load() }

// Release undoes one Hold or Add.
func (r *Row[Stats]) Release() {
	if !r.used.Load() {
		r.used.Store(true)
	}
	r.users.Add(-1)
}

// Sweep drops the rows that nobody holds and that have expired. A row is idle from the first sweep after its last use.
func (t *Table[Key, Stats]) Sweep(expired func(of Stats, idle time.Duration) bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	for key, row := range t.rows {
		if row.users.Load() > 0 {
			continue
		}
		if row.used.Swap(false) {
			row.idleSince = now
		}
		if expired(row.Stats, now.Sub(row.idleSince)) {
			delete(t.rows, key)
			t.weight.Add(-row.weight)
			row.source.Release()
		}
	}
}
