package secret

import (
	"context"
	"sync"
)

// tasks owns a store's goroutines, and holds them back until it starts.
type tasks struct {
	mu              sync.Mutex
	started, closed bool
	waiting         []func()
	running         sync.WaitGroup
}

// spawn runs task in a goroutine, unless ctx ends first. The task must end with ctx.
func (t *tasks) spawn(ctx context.Context, task func(context.Context)) {
	run := func() {
		if ctx.Err() == nil {
			task(ctx)
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.closed:
	case t.started:
		t.running.Go(run)
	default:
		t.waiting = append(t.waiting, run)
	}
}

func (t *tasks) start() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, run := range t.waiting {
		t.running.Go(run)
	}
	t.started, t.waiting = true, nil
}

func (t *tasks) close() {
	t.mu.Lock()
	t.closed, t.waiting = true, nil
	t.mu.Unlock()
	t.running.Wait()
}
