// Package warmup tracks what a proxy must have in hand before it serves.
package warmup

import (
	"context"
	"sync"
	"sync/atomic"
)

// Gate stands for the first value of something fetched: a secret, a key set, a DNS
// answer. Whoever fetches bounds the wait, and calls GiveUp when the bound passes.
type Gate struct {
	subject    string
	credential bool
	obstacle   atomic.Pointer[string]

	mu            sync.Mutex
	held, settled chan struct{}
	// watches are told when the gate is settled.
	watches map[*watch]bool
}

// NewGate returns a gate for a subject such as `DNS name "api.example.com"`.
func NewGate(subject string) *Gate {
	return &Gate{subject: subject, held: make(chan struct{}), settled: make(chan struct{})}
}

// NewCredentialGate returns a gate for a secret or a key set, which a proxy can be told
// to go on waiting for after GiveUp.
func NewCredentialGate(subject string) *Gate {
	g := NewGate(subject)
	g.credential = true
	return g
}

// Open records that the value is in hand. It may be called again.
func (g *Gate) Open() { g.settle(true) }

// GiveUp lets the proxy start without the value. Open may still follow.
func (g *Gate) GiveUp() { g.settle(false) }

func (g *Gate) settle(open bool) {
	g.mu.Lock()
	if open && !g.IsOpen() {
		close(g.held)
	}
	if !g.IsSettled() {
		close(g.settled)
	}
	watches := g.watches
	g.watches = nil
	g.mu.Unlock()
	for w := range watches {
		w.countDown()
	}
}

// SetObstacle records why the value has not come. It must quote no secret.
func (g *Gate) SetObstacle(why string) { g.obstacle.Store(&why) }

// Settled is closed by Open or GiveUp.
func (g *Gate) Settled() <-chan struct{} { return g.settled }

// IsOpen reports whether Open was called.
func (g *Gate) IsOpen() bool { return isClosed(g.held) }

// IsSettled reports whether Open or GiveUp was called.
func (g *Gate) IsSettled() bool { return isClosed(g.settled) }

// String names the subject and the latest obstacle.
func (g *Gate) String() string {
	if why := g.obstacle.Load(); why != nil {
		return g.subject + ": " + *why
	}
	return g.subject
}

// AllSettled reports whether none of the gates is still waited for.
func AllSettled(gates []*Gate) bool {
	for _, g := range gates {
		if !g.IsSettled() {
			return false
		}
	}
	return true
}

// Wait blocks until every gate is settled or, with requireCredentials, until those for
// credentials are open too.
func Wait(ctx context.Context, gates []*Gate, requireCredentials bool) error {
	for _, g := range gates {
		done := g.settled
		if requireCredentials && g.credential {
			done = g.held
		}
		select {
		case <-done:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
