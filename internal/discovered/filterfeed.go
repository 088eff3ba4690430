package discovered

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/warmup"
	"github.com/sendling/sendling/internal/xds"
)

// filterFeed follows one filter's configuration over ECDS, for every slot that names it.
type filterFeed[Filter any] struct {
	*feed
	name    string
	compile func(extension.Context, *anypb.Any) Filter
	slots   map[*slot[Filter]]struct{}
	dump    *line[*adminv3.EcdsConfigDump_EcdsFilterConfig]

	reloads, failures, conflicts *stats.Counter

	// warming is nil unless a version waits to take the place of the one that is serving.
	warming *filterVersion[Filter]
	serving atomic.Pointer[filterVersion[Filter]]
	// retired versions are still in use. Each has a waiter that releases it.
	retired map[*filterVersion[Filter]]*waiter

	promotion, readiness *waiter
}

// filterVersion is one compiled configuration of a filter.
type filterVersion[Filter any] struct {
	member[Filter]
	typeName, version string
	// promoted is opened once the version serves.
	promoted *warmup.Gate
	// users counts the requests or connections in the filter, and one more while it is
	// serving. A connection can outlast many versions, and needs its routes, secrets and
	// logs to the end.
	users  atomic.Int64
	unused chan struct{}
}

func (v *filterVersion[Filter]) is(packed *anypb.Any) bool { return v != nil && v.member.is(packed) }

func (v *filterVersion[Filter]) release() {
	if v != nil {
		v.resource.Release()
	}
}

func (v *filterVersion[Filter]) leave() {
	if v.users.Add(-1) == 0 {
		close(v.unused)
	}
}

func newFilterFeed[Filter any](f *feed, name string, first *slot[Filter]) *filterFeed[Filter] {
	// The filter may hold credentials, which a proxy can be told to wait for.
	f.ready = warmup.NewCredentialGate(fmt.Sprintf("what filter %q refers to", name))
	c := &filterFeed[Filter]{
		feed: f, name: name, compile: first.Compile, dump: f.set.filterDumps.reserve(f.ctx.Scope, name),
		slots: map[*slot[Filter]]struct{}{first: {}}, retired: make(map[*filterVersion[Filter]]*waiter),
		reloads: f.ctx.Stats.Counter("config_reload"), failures: f.ctx.Stats.Counter("config_fail"),
		conflicts: f.ctx.Stats.Counter("config_conflict"),
		promotion: f.newWaiter(), readiness: f.newWaiter(),
	}
	f.ctx.OnRelease(c.releaseVersions)
	return c
}

// releaseVersions leaves serving in place, for requests that outlive their cluster.
func (c *filterFeed[Filter]) releaseVersions() {
	c.warming.release()
	c.serving.Load().release()
	for v, w := range c.retired {
		w.stop()
		v.release()
	}
}

// enter returns the version that is serving, or nil. The caller must leave it.
func (c *filterFeed[Filter]) enter() *filterVersion[Filter] {
	for {
		v := c.serving.Load()
		if v == nil {
			return nil
		}
		// No users means that it was replaced just now.
		if n := v.users.Load(); n > 0 && v.users.CompareAndSwap(n, n+1) {
			return v
		}
	}
}

// Apply implements [xds.Consumer].
func (c *filterFeed[Filter]) Apply(update xds.Update) error {
	defer c.review()
	if len(update.Removed) > 0 {
		c.answered = true
		c.setWarming(nil)
		c.serve(nil)
	}
	for _, resource := range update.Changed {
		c.answered = true
		if err := c.accept(resource); err != nil {
			c.failures.Inc()
			return err
		}
	}
	return nil
}

func (c *filterFeed[Filter]) accept(resource xds.Resource) (err error) {
	cfg := resource.Message.(*corev3.TypedExtensionConfig)
	packed := pack(cfg)
	switch {
	case c.warming.is(packed):
		return nil
	case c.serving.Load().is(packed):
		c.setWarming(nil)
		return nil
	}
	v := &filterVersion[Filter]{typeName: compile.TypeName(cfg.GetTypedConfig()), version: resource.Version, unused: make(chan struct{})}
	v.packed, v.promoted = packed, warmup.NewGate(fmt.Sprintf("the latest version of filter %q", c.name))
	v.resource, err = c.ctx.Admit("filter", c.name, cfg, func(ctx extension.Context) {
		ctx = ctx.Field("typed_config")
		ctx.Stats, ctx.FilterName, ctx.Inbound = c.ctx.Stats, c.name, c.ctx.Inbound
		for s := range c.slots {
			if !s.check(ctx.Scope, v.typeName) {
				return
			}
		}
		v.value = c.compile(ctx, cfg.GetTypedConfig())
	})
	if err == nil {
		c.setWarming(v)
	}
	return err
}

func (c *filterFeed[Filter]) setWarming(v *filterVersion[Filter]) {
	c.promotion.stop()
	c.warming.release()
	c.warming = v
}

func (c *filterFeed[Filter]) gates() []*warmup.Gate {
	if c.warming == nil {
		return nil
	}
	return append(slices.Clone(c.warming.resource.Gates()), c.warming.promoted)
}

func (c *filterFeed[Filter]) review() {
	if v := c.warming; v != nil {
		c.readiness.stop()
		c.promotion.whenSettled(v.resource.Gates(), func() {
			c.warming = nil
			c.serve(v)
			v.promoted.Open()
			c.review()
		})
		return
	}
	if v := c.serving.Load(); v != nil {
		c.ready.GiveUp()
		c.readiness.await(v.resource.Gates(), true, c.ready.Open)
		return
	}
	c.whenAnswered(c.readiness, nil, c.ready.Open)
}

// serve gives new requests v, or their slot's default if v is nil.
func (c *filterFeed[Filter]) serve(v *filterVersion[Filter]) {
	if v == nil {
		c.dump.clear()
	} else {
		v.users.Store(1)
		entry := &adminv3.EcdsConfigDump_EcdsFilterConfig{VersionInfo: v.version, EcdsFilter: v.packed, LastUpdated: timestamppb.Now()}
		c.dump.set(func() *adminv3.EcdsConfigDump_EcdsFilterConfig { return entry })
	}
	previous := c.serving.Swap(v)
	if previous != v {
		c.reloads.Inc()
	}
	if previous != nil {
		c.retire(previous)
	}
}

func (c *filterFeed[Filter]) retire(v *filterVersion[Filter]) {
	if v.leave(); v.users.Load() == 0 {
		v.release()
		return
	}
	w := &waiter{feed: c.feed}
	c.retired[v] = w
	w.after(func(ctx context.Context) {
		select {
		case <-v.unused:
		case <-ctx.Done():
		}
	}, func() {
		delete(c.retired, v)
		v.release()
	})
}
