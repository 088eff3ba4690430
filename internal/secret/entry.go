package secret

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// entry is one secret in a store: its handle, and the state of what feeds it.
type entry[T Value] struct {
	store  *Store
	kind   kind[T]
	origin origin
	env    compile.Env
	log    *slog.Logger
	stats  stats.Scope
	handle Handle[T]
	ready  readiness
	// pump is nil unless a [Supply] feeds the entry.
	pump *pump[T]

	// own holds what must last until the last user goes, whoever came first.
	own *compile.Resource
	// start starts own, once.
	start func() error
	// ctx ends with the last user.
	ctx    context.Context
	cancel context.CancelFunc

	mu sync.Mutex
	// current gave the value. candidate is a later definition whose files are not usable yet.
	current, candidate *definition
	updated            time.Time
	// files are those that the value was built from.
	files *filewatch.Snapshot
	// failure is the last bad update, unless a good one has followed.
	failure *failure
}

type failure struct {
	version, details string
	at               time.Time
}

func newEntry[T Value](st *Store, k kind[T], id identity, env compile.Env) *entry[T] {
	e := &entry[T]{
		store:  st,
		kind:   k,
		origin: id.origin,
		env:    env,
		log:    st.log.With("secret", id.name, "kind", k.Noun()),
	}
	e.own = compile.NewResource(env, "")
	e.start = sync.OnceValue(e.own.Start)
	var dropStats func()
	e.stats, dropStats = st.stats.Sub("sds").Labelled("envoy_xds_resource_name", id.name).Hold()
	e.own.Scope().OnRelease(dropStats)
	e.handle.name = id.name
	e.ready.subject = fmt.Sprintf("%s %q", k.Noun(), id.name)
	e.ctx, e.cancel = context.WithCancel(st.ctx)
	return e
}

func (e *entry[T]) close() {
	e.cancel()
	e.own.Release()
}

// overdueAfter is when a secret that is awaited without a limit is reported.
const overdueAfter = 15 * time.Second

// await keeps s warming until the first value, or for limit after the store starts. Zero is no limit.
func (e *entry[T]) await(s compile.Scope, limit time.Duration) {
	gate, needsTimer := e.ready.gate(limit)
	s.Await(gate)
	if e.origin == discovered {
		e.ready.addUser(s)
	}
	if !needsTimer || limit <= 0 && e.origin != discovered {
		return
	}
	wait := limit
	if limit <= 0 {
		wait = overdueAfter
	}
	e.store.tasks.Spawn(e.ctx, func(ctx context.Context) {
		select {
		case <-time.After(wait):
		case <-gate.Settled():
			return
		case <-ctx.Done():
			return
		}
		if e.origin == discovered {
			e.markOverdue()
		}
		if limit <= 0 {
			e.log.Warn("secret has not come; what needs it goes on waiting, as its initial_fetch_timeout is 0s", "waited", wait, "state", gate.String())
			return
		}
		if e.origin == discovered {
			e.stats.Counter("init_fetch_timeout").Inc()
		}
		e.log.Warn("secret did not come in time; what needs it is refused until it does", "waited", wait, "state", gate.String())
		gate.GiveUp()
	})
}

// markOverdue has the secret's state say who needs it, and why its server may be silent.
func (e *entry[T]) markOverdue() {
	e.ready.markOverdue(likelyCauses(e.store.node, e.handle.name, e.kind.Field() == (trustKind{}).Field()))
}

// set makes value the secret's, and reports whether that is a change. A nil value is an empty token.
// The caller holds mu.
func (e *entry[T]) set(value *T) (changed bool) {
	first := e.updated.IsZero()
	e.updated, e.failure = time.Now(), nil
	if value == nil {
		changed = e.drop("it is empty")
		e.ready.giveUp("it is empty")
		return changed
	}
	old := e.handle.value.Load()
	if old != nil && e.kind.Equal(old, value) {
		return false
	}
	e.handle.publish(value)
	switch {
	case old != nil:
		e.log.Info("secret rotated")
	case !first || e.origin == discovered || e.origin == fetched:
		e.log.Info("secret received")
	}
	e.ready.open()
	return true
}

// drop takes the value away, and reports whether there was one. The caller holds mu.
func (e *entry[T]) drop(why string) bool {
	if e.handle.value.Load() == nil {
		return false
	}
	e.handle.publish(nil)
	e.log.Warn("secret is no longer used", "reason", why)
	return true
}

// recordFailure notes a bad update for the dump. The caller holds mu.
func (e *entry[T]) recordFailure(version string, err error) {
	e.failure = &failure{version: version, details: err.Error(), at: time.Now()}
}
