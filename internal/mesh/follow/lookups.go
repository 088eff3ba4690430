package follow

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/xds"
)

const (
	// maxPending bounds the names that await an answer, and maxKept those that stay subscribed after one.
	maxPending = 1024
	maxKept    = 16384
	maxName    = 512

	lookupTimeout = 5 * time.Second
)

// lookups asks for addresses on demand. A miss is not remembered: the server would not say
// when the address joins the mesh, and its traffic would go on in plaintext.
type lookups struct {
	server interface {
		Demand(name string)
		Forget(name string)
	}
	asked, misses, timeouts, overflows *stats.Counter

	mu      sync.Mutex
	pending map[string]*lookup
	// kept has the names that were found, and keptOrder has them oldest first.
	kept      map[string]bool
	keptOrder []string
}

// lookup is shared by all who wait for one name.
type lookup struct {
	done chan struct{}
	err  error
	// waiters is guarded by the lock of lookups.
	waiters int
}

func newLookups(scope stats.Scope) *lookups {
	return &lookups{
		pending: make(map[string]*lookup), kept: make(map[string]bool),
		asked: scope.Counter("lookups"), misses: scope.Counter("misses"), timeouts: scope.Counter("timeouts"), overflows: scope.Counter("overflows"),
	}
}

func (l *lookups) fetch(ctx context.Context, name string) error {
	// A client's host name is part of it, and a request that cannot be encoded would end the stream.
	if len(name) > maxName || !utf8.ValidString(name) {
		return errors.New("the name is too long, or is not text")
	}
	shared, err := l.join(name)
	if err != nil {
		return err
	}
	defer l.leave(name, shared)
	timer := time.NewTimer(lookupTimeout)
	defer timer.Stop()
	select {
	case <-shared.done:
		return shared.err
	case <-ctx.Done():
		return ctx.Err()
	case <-timer.C:
		l.timeouts.Inc()
		return fmt.Errorf("the control plane did not answer within %v", lookupTimeout)
	}
}

func (l *lookups) join(name string) (*lookup, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	shared := l.pending[name]
	if shared == nil {
		if len(l.pending) >= maxPending {
			l.overflows.Inc()
			return nil, fmt.Errorf("%d other look-ups are waiting for the control plane", maxPending)
		}
		shared = &lookup{done: make(chan struct{})}
		l.pending[name] = shared
		l.asked.Inc()
		l.server.Demand(name)
	}
	shared.waiters++
	return shared, nil
}

func (l *lookups) leave(name string, shared *lookup) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if shared.waiters--; shared.waiters == 0 && l.pending[name] == shared {
		delete(l.pending, name)
		l.server.Forget(name)
	}
}

// answer wakes those whom an update, already applied, answers.
func (l *lookups) answer(update xds.Update) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, r := range update.Changed {
		for _, name := range append([]string{r.Name}, r.Aliases...) {
			if l.finish(name, r.Err) {
				l.keep(name)
			}
		}
	}
	for _, name := range update.Removed {
		if l.finish(name, nil) {
			l.misses.Inc()
			l.server.Forget(name)
		}
	}
}

func (l *lookups) finish(name string, err error) bool {
	shared := l.pending[name]
	if shared != nil {
		delete(l.pending, name)
		shared.err = err
		close(shared.done)
	}
	return shared != nil
}

func (l *lookups) keep(name string) {
	if l.kept[name] {
		return
	}
	l.kept[name], l.keptOrder = true, append(l.keptOrder, name)
	if len(l.keptOrder) > maxKept {
		oldest := l.keptOrder[0]
		l.keptOrder = l.keptOrder[1:]
		if delete(l.kept, oldest); l.pending[oldest] == nil {
			l.server.Forget(oldest)
		}
	}
}
