package load

import (
	"errors"
	"slices"
	"time"
)

// follower is a connection that makes a request for each time that it takes from due,
// and returns how long after those times the replies came.
type follower interface {
	follow(due <-chan time.Time, end time.Time) ([]time.Duration, error)
}

// Pace makes requests at a fixed rate, whether or not earlier ones have been answered, and
// returns their latencies. These include any wait for a free connection or stream.
func (g Group) Pace(perSecond int, duration time.Duration) ([]time.Duration, error) {
	total := max(int(duration.Seconds()*float64(perSecond)), 1)
	due, began := make(chan time.Time, total), time.Now()
	go func() {
		defer close(due)
		for i := range total {
			time.Sleep(time.Until(began.Add(time.Duration(i) * time.Second / time.Duration(perSecond))))
			// A sleep can overrun by a millisecond. Counting that would hide the proxies' differences.
			due <- time.Now()
		}
	}()
	latencies := make([][]time.Duration, len(g))
	_, err := together(len(g), func(i int) (_ int, err error) {
		conn, ok := g[i].(follower)
		if !ok {
			return 0, errors.New("this protocol's client cannot keep a fixed rate")
		}
		latencies[i], err = conn.follow(due, began.Add(duration))
		return 0, err
	})
	return slices.Concat(latencies...), err
}
