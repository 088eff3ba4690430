package admissioncontrol

import (
	"sync"
	"time"
)

// window counts the outcomes of the last while, by the second.
type window struct {
	length time.Duration

	mu      sync.Mutex
	seconds []second
	total   tally
}

type tally struct{ requests, successes float64 }

type second struct {
	start time.Time
	tally
}

func newWindow(length time.Duration) *window {
	return &window{length: max(time.Second, length.Round(time.Second))}
}

func (w *window) add(succeeded bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.seconds) == 0 || time.Since(w.seconds[len(w.seconds)-1].start) >= time.Second {
		w.seconds = append(w.seconds, second{start: time.Now()})
	}
	for _, t := range []*tally{&w.total, &w.seconds[len(w.seconds)-1].tally} {
		if t.requests++; succeeded {
			t.successes++
		}
	}
}

func (w *window) sum() tally {
	w.mu.Lock()
	defer w.mu.Unlock()
	for len(w.seconds) > 0 && time.Since(w.seconds[0].start) >= w.length {
		w.total.requests -= w.seconds[0].requests
		w.total.successes -= w.seconds[0].successes
		w.seconds = w.seconds[1:]
	}
	return w.total
}
