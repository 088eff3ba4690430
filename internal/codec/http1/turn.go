package http1

import (
	"runtime"
	"time"
)

const (
	// crowdedAfter is how long a yield takes, at the least, if another request ran meanwhile.
	crowdedAfter = 20 * time.Microsecond
	// A connection that gains nothing by yielding tries ever more seldom, and a new one not at once.
	firstSkips, mostSkips = 2, 127
)

// turn lets the other requests that are ready run before a write, so that a busy proxy's writes
// come in runs. A peer on the same host is then woken once for many, and waking it can cost more
// than the write. Yielding wakes an idle thread if there is one, so it is kept up only while it pays.
type turn struct {
	born           time.Time
	skips, backOff uint8
}

func newTurn() turn { return turn{born: time.Now(), skips: firstSkips} }

func (t *turn) await() {
	if t.skips > 0 {
		t.skips--
		return
	}
	start := time.Since(t.born) // Unlike time.Now, it reads one clock.
	runtime.Gosched()
	t.learn(time.Since(t.born) - start)
}

func (t *turn) learn(yielded time.Duration) {
	if t.backOff = min(2*t.backOff+1, mostSkips); yielded >= crowdedAfter {
		t.backOff = 0
	}
	t.skips = t.backOff
}
