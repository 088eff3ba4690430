package staging

import (
	"sync"

	"github.com/sendling/sendling/internal/warmup"
)

// warmed queues the activations of versions that have become warm. A gate may be settled with
// or without the discovery client's lock, so they run in a goroutine, and all of them in one.
type warmed struct {
	mu          sync.Mutex
	activations []func()
	closed      bool
	running     sync.WaitGroup
}

// activateOnceWarm waits for as long as v is the entry's warming version.
func (s *Set[Config, Compiled]) activateOnceWarm(e *Entry[Config, Compiled], v *Version[Config, Compiled]) {
	e.stopWaiting = warmup.Notify(v.Resource.Gates(), func() {
		s.warmed.add(s.services.Discovery.Update, func() {
			if e.Warming == v {
				s.activate(e, v)
			}
		})
	})
}

// add has activation run by underLock, soon.
func (w *warmed) add(underLock func(func()), activation func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return
	}
	if w.activations = append(w.activations, activation); len(w.activations) == 1 {
		w.running.Go(func() { underLock(w.activateAll) })
	}
}

func (w *warmed) activateAll() {
	w.mu.Lock()
	activations := w.activations
	w.activations = nil
	w.mu.Unlock()
	for _, activate := range activations {
		activate()
	}
}

func (w *warmed) close() {
	w.mu.Lock()
	w.closed = true
	w.mu.Unlock()
	w.running.Wait()
}
