package discovered

import (
	"context"
	"sync"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/warmup"
	"github.com/sendling/sendling/internal/xds"
)

// feed is a subscription that lasts as long as any of the resources that use it.
type feed struct {
	set *Set
	// ctx is that of the feed's own resource, and its Stats are the subscription's.
	ctx      extension.Context
	resource *compile.Resource
	users    int
	start    func() error
	started  bool

	// subscription is nil while a file is first read.
	subscription *xds.Subscription
	// answered is true once an update has come, good or bad.
	answered bool
	// ready stands for the first update together with all that it waits for.
	ready *warmup.Gate
}

// feedKey is equal for users that can share a feed.
type feedKey struct {
	name, source string
	// variant is whatever else the users must agree on.
	variant string
}

// consumer is a type that embeds a feed.
type consumer interface {
	xds.Consumer
	common() *feed
	// review looks at what the feed still waits for. It may be called at any time.
	review()
}

func (f *feed) common() *feed { return f }

// origin is where and what a feed subscribes to.
type origin struct {
	key    feedKey
	source *corev3.ConfigSource
	kind   xds.Type
	// names is nil for a wildcard.
	names []string
	stats stats.Scope
}

// sourceKey checks the config source at ctx, and returns false if it cannot be used.
func sourceKey(ctx extension.Context, cfg *corev3.ConfigSource) (string, bool) {
	if cfg == nil {
		ctx.Fail("no source is given", "set ads, api_config_source or path_config_source")
		return "", false
	}
	source := ctx.Discovery.Compile(ctx.Scope, cfg)
	if source == nil {
		return "", false
	}
	return source.Key, true
}

// share returns the feed for an origin, which user holds until it is released. If there is
// none yet, create makes it, and it then subscribes. user is the config source's position.
func share[C consumer](set *Set, user extension.Context, feeds map[feedKey]C, from origin, create func(*feed) C) C {
	c, found := feeds[from.key]
	if !found {
		c = create(newFeed(set, user, from.stats))
		feeds[from.key] = c
		subscribe(c, user, from)
	}
	f := c.common()
	f.users++
	user.OnStart(f.start)
	user.OnRelease(func() {
		if f.users--; f.users == 0 {
			delete(feeds, from.key)
			f.resource.Release()
		}
	})
	return c
}

func newFeed(set *Set, user extension.Context, scope stats.Scope) *feed {
	resource := user.NewPart()
	ctx := extension.Context{Scope: resource.Scope(), Services: user.Services}
	ctx.Stats = ctx.HoldStats(scope)
	return &feed{set: set, ctx: ctx, resource: resource, start: sync.OnceValue(resource.Start)}
}

func subscribe(c consumer, user extension.Context, from origin) {
	f := c.common()
	// The first user's compiled source would go with that user, so the feed has its own.
	if source := f.ctx.Discovery.Compile(f.ctx.Scope, from.source); source != nil {
		f.subscription = source.Subscribe(f.ctx.Scope, xds.Watch{Type: from.kind, Names: from.names, Consumer: c, Stats: f.ctx.Stats})
	}
	user.Include(f.resource)
	f.ctx.OnStart(func() error {
		f.started = true
		c.review()
		return nil
	})
}

// warm keeps user warming until the feed is ready. The subscription's own gate is there
// to say what stands in the way.
func (f *feed) warm(user extension.Context) {
	if f.subscription != nil {
		user.Await(f.subscription.Gate())
	}
	user.Await(f.ready)
}

// whenAnswered calls then once an update has come or the wait for one has run out, and
// the gates are settled.
func (f *feed) whenAnswered(w *waiter, gates []*warmup.Gate, then func()) {
	if !f.answered {
		if f.subscription == nil {
			return
		}
		gates = append(gates, f.subscription.Gate())
	}
	w.whenSettled(gates, then)
}

// countReload records that an update changed what serves.
func (f *feed) countReload() {
	f.ctx.Stats.Counter("config_reload").Inc()
	f.ctx.Stats.Gauge("config_reload_time_ms").Set(time.Now().UnixMilli())
}

// waiter runs one function under the lock when something has happened. Giving it another,
// or releasing its feed, drops the first.
type waiter struct {
	feed   *feed
	cancel context.CancelFunc
}

func (f *feed) newWaiter() *waiter {
	w := &waiter{feed: f}
	f.ctx.OnRelease(w.stop)
	return w
}

func (w *waiter) stop() {
	if w.cancel != nil {
		w.cancel()
		w.cancel = nil
	}
}

func (w *waiter) whenSettled(gates []*warmup.Gate, then func()) { w.await(gates, false, then) }

// await calls then before it returns if there is nothing to wait for. Otherwise it does
// nothing until the feed has started, when review calls it again.
func (w *waiter) await(gates []*warmup.Gate, requireCredentials bool, then func()) {
	w.stop()
	passed := true
	for _, gate := range gates {
		passed = passed && (gate.IsOpen() || gate.IsSettled() && !requireCredentials)
	}
	switch {
	case passed:
		then()
	case w.feed.started:
		w.after(func(ctx context.Context) { _ = warmup.Wait(ctx, gates, requireCredentials) }, then)
	}
}

// after runs wait, which must return when its context ends, without the lock.
func (w *waiter) after(wait func(context.Context), then func()) {
	ctx, cancel := context.WithCancel(w.feed.set.open)
	w.cancel = cancel
	w.feed.set.spawn(func() {
		defer cancel()
		if wait(ctx); ctx.Err() != nil {
			return
		}
		w.feed.ctx.Discovery.Update(func() {
			if ctx.Err() == nil {
				then()
			}
		})
	})
}
