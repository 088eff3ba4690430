package warmup

import "sync/atomic"

// watch counts down the gates that someone waits for.
type watch struct {
	left    atomic.Int64
	settled func()
}

func (w *watch) countDown() {
	if w.left.Add(-1) == 0 {
		w.settled()
	}
}

// Notify is [Wait] without a goroutine. It calls settled once every gate is, which may be at
// once. That runs in whoever settles the last, under their locks, and so must not wait. It
// may still run just after stop.
func Notify(gates []*Gate, settled func()) (stop func()) {
	w := &watch{settled: settled}
	w.left.Store(int64(len(gates)) + 1)
	for _, g := range gates {
		if !g.watch(w) {
			w.countDown()
		}
	}
	w.countDown()
	return func() {
		for _, g := range gates {
			g.mu.Lock()
			delete(g.watches, w)
			g.mu.Unlock()
		}
	}
}

// watch returns false if there is nothing more for w to wait for here.
func (g *Gate) watch(w *watch) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.IsSettled() || g.watches[w] {
		return false
	}
	if g.watches == nil {
		g.watches = make(map[*watch]bool)
	}
	g.watches[w] = true
	return true
}
