// Package tasks gives goroutines an owner.
package tasks

import (
	"context"
	"sync"
)

// Group owns goroutines, and holds them back until it starts. The zero value is ready.
type Group struct {
	mu              sync.Mutex
	started, closed bool
	waiting         []func()
	running         sync.WaitGroup
}

// Spawn runs task in a goroutine, unless ctx ends first. The task must end with ctx.
func (g *Group) Spawn(ctx context.Context, task func(context.Context)) {
	run := func() {
		if ctx.Err() == nil {
			task(ctx)
		}
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	switch {
	case g.closed:
	case g.started:
		g.running.Go(run)
	default:
		g.waiting = append(g.waiting, run)
	}
}

// Start runs the tasks that were held back.
func (g *Group) Start() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, run := range g.waiting {
		g.running.Go(run)
	}
	g.started, g.waiting = true, nil
}

// Close waits for the tasks that run, and runs no more.
func (g *Group) Close() {
	g.mu.Lock()
	g.closed, g.waiting = true, nil
	g.mu.Unlock()
	g.running.Wait()
}
