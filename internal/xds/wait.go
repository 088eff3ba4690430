package xds

import (
	"context"
	"slices"
	"time"

	"github.com/sendling/sendling/internal/backoff"
)

// wait is a time limit that the subscriptions of one update share, so that 10,000 of them
// need one timer and one goroutine.
type wait struct {
	client *Client
	length time.Duration
	cancel context.CancelFunc
	// calls has nil for each that was called off, and left counts the others.
	calls []func()
	left  int
}

// waiter is one place in a wait.
type waiter struct {
	wait  *wait
	place int
}

// await runs call under the lock, once length has passed since the lock was next free or since Start.
func (c *Client) await(length time.Duration, call func()) waiter {
	w := c.forming[length]
	if w == nil {
		var ctx context.Context
		w = &wait{client: c, length: length}
		ctx, w.cancel = context.WithCancel(c.ctx)
		c.forming[length] = w
		c.tasks.Spawn(ctx, w.run)
	}
	w.calls, w.left = append(w.calls, call), w.left+1
	return waiter{w, len(w.calls) - 1}
}

func (w *wait) run(ctx context.Context) {
	defer w.cancel()
	w.client.Update(w.close)
	if backoff.Sleep(ctx, w.length) != nil {
		return
	}
	w.client.updateUnlessDone(ctx, func() {
		// One call may call off the next, so each is read in its turn.
		for call := range slices.Values(w.calls) {
			if call != nil {
				call()
			}
		}
	})
}

// close lets no more join.
func (w *wait) close() {
	if w.client.forming[w.length] == w {
		delete(w.client.forming, w.length)
	}
}

// leave calls it off. It is called once.
func (p waiter) leave() {
	w := p.wait
	w.calls[p.place] = nil
	if w.left--; w.left == 0 {
		w.close()
		w.cancel()
	}
}
