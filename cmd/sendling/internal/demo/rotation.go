package demo

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
)

const (
	loadClients    = 8
	tokenRotations = 20
)

// load keeps both upstreams busy.
type load struct {
	// inFlight is read-locked by each request, so locking it waits for those under way.
	inFlight     sync.RWMutex
	sent, failed atomic.Int64
	firstFailure atomic.Pointer[error]
	stopping     atomic.Bool
	clients      sync.WaitGroup
}

func (t *tour) startLoad(ctx context.Context) *load {
	l := &load{}
	for i := range loadClients {
		target := []*upstream{t.orders, t.billing}[i%2]
		l.clients.Go(func() {
			for !l.stopping.Load() && ctx.Err() == nil {
				l.inFlight.RLock()
				_, err := t.call(ctx, target)
				l.inFlight.RUnlock()
				l.sent.Add(1)
				if err != nil {
					l.failed.Add(1)
					l.firstFailure.CompareAndSwap(nil, &err)
				}
			}
		})
	}
	return l
}

func (l *load) stop() {
	l.stopping.Store(true)
	l.clients.Wait()
}

func (t *tour) showRotation(ctx context.Context) error {
	l := t.startLoad(ctx)
	defer l.stop()

	for range tokenRotations {
		for _, u := range []*upstream{t.orders, t.billing} {
			number, err := t.pushToken(u)
			if err != nil {
				return err
			}
			if err := t.callUntil(ctx, u, func(got receipt) bool { return got.TokenNumber == number }); err != nil {
				return err
			}
			l.inFlight.Lock()
			u.revokeOldTokens()
			l.inFlight.Unlock()
		}
	}
	t.say("   each token was replaced %d times, and the old one revoked", tokenRotations)

	name, err := t.pushCertificate()
	if err != nil {
		return err
	}
	if err := t.callUntil(ctx, t.billing, func(got receipt) bool { return got.ClientCertificate == name }); err != nil {
		return err
	}
	t.say("   the client certificate was replaced, and billing now sees %s", name)

	l.stop()
	t.say("   %d requests meanwhile, %d failed", l.sent.Load(), l.failed.Load())
	if err := l.firstFailure.Load(); err != nil {
		return fmt.Errorf("the first failure: %w", *err)
	}
	return nil
}

func (t *tour) callUntil(ctx context.Context, u *upstream, done func(receipt) bool) error {
	for {
		if got, err := t.call(ctx, u); err != nil || done(got) {
			return err
		}
	}
}
