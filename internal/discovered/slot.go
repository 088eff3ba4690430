package discovered

import (
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/xds"
)

// slot is one position in a chain whose filter comes over ECDS.
type slot[Filter any] struct {
	extension.Slot[Filter]
	feed       *filterFeed[Filter]
	fallback   Filter
	hasDefault bool
}

// HTTPFilter implements [extension.Discovered].
func (s *Set) HTTPFilter(ctx extension.Context, position extension.Slot[message.Filter]) message.Filter {
	return httpSlot{newSlot(s, ctx, s.httpFilters, position)}
}

// NetworkFilter implements [extension.Discovered].
func (s *Set) NetworkFilter(ctx extension.Context, position extension.Slot[message.NetworkFilter]) message.NetworkFilter {
	return networkSlot{newSlot(s, ctx, s.networkFilters, position), ctx.Stats.Counter("network_extension_config_missing")}
}

func newSlot[Filter any](set *Set, ctx extension.Context, feeds map[feedKey]*filterFeed[Filter], position extension.Slot[Filter]) *slot[Filter] {
	s := &slot[Filter]{Slot: position}
	s.compileDefault(ctx)
	user, name := ctx.Field("config_source"), ctx.FilterName
	source, ok := sourceKey(user, s.Config.GetConfigSource())
	if !ok {
		return s
	}
	from := origin{
		key: feedKey{name, source, s.Kind}, source: s.Config.GetConfigSource(), kind: xds.ExtensionConfigType(), names: []string{name},
		stats: ctx.RootStats.Sub("extension_config_discovery").Sub(s.Kind).Labelled("envoy_extension_config_name", name),
	}
	s.feed = share(set, user, feeds, from, func(f *feed) *filterFeed[Filter] { return newFilterFeed(f, name, s) })
	s.feed.slots[s] = struct{}{}
	ctx.OnRelease(func() { delete(s.feed.slots, s) })
	ctx.OnStart(func() error {
		s.reportConflict(ctx.Scope)
		return nil
	})
	if !s.Config.GetApplyDefaultConfigWithoutWarming() {
		s.feed.warm(ctx)
	}
	return s
}

func (s *slot[Filter]) compileDefault(ctx extension.Context) {
	packed, at := s.Config.GetDefaultConfig(), ctx.Field("default_config")
	switch {
	case packed == nil && s.Config.GetApplyDefaultConfigWithoutWarming():
		ctx.Field("apply_default_config_without_warming").Fail("there is no default to apply", "set default_config")
	case packed != nil && s.check(at.Scope, compile.TypeName(packed)):
		s.fallback, s.hasDefault = s.Compile(at, packed), true
	}
}

// check fails at unless a filter of this type can stand in the slot.
func (s *slot[Filter]) check(at compile.Scope, typeName string) bool {
	switch refusal, listed := s.Refusals[typeName]; {
	case !listed:
		at.Failf("use a type that is listed there, or add this one", "type %q is not in the type_urls of the filter's config_discovery", typeName)
	case refusal != "":
		at.Fail(refusal, "use another of the types in type_urls")
	}
	return s.takes(typeName)
}

func (s *slot[Filter]) takes(typeName string) bool {
	refusal, listed := s.Refusals[typeName]
	return listed && refusal == ""
}

// reportConflict is for a slot that joins a feed whose filter it cannot take.
func (s *slot[Filter]) reportConflict(at compile.Scope) {
	v := s.feed.warming
	if v == nil {
		v = s.feed.serving.Load()
	}
	if v != nil && !s.takes(v.typeName) {
		s.feed.conflicts.Inc()
		at.Log().With("component", "config").Warn(
			"a discovered filter has a type that a new chain does not take, so that chain uses its default_config or refuses traffic",
			"filter", s.feed.name, "type", v.typeName)
	}
}

// use calls run with the slot's filter, and returns false if it has none.
func (s *slot[Filter]) use(run func(Filter)) bool {
	if v := s.feed.enter(); v != nil {
		defer v.leave()
		if s.takes(v.typeName) {
			run(v.value)
			return true
		}
	}
	if s.hasDefault {
		run(s.fallback)
	}
	return s.hasDefault
}

type httpSlot struct{ *slot[message.Filter] }

// RoundTrip refuses the request if there is no filter, which might have been one that guards.
func (s httpSlot) RoundTrip(req *message.Request, next message.Handler) (resp *message.Response, err error) {
	if s.use(func(filter message.Filter) { resp, err = filter.RoundTrip(req, next) }) {
		return resp, err
	}
	req.Info.Flags |= message.NoFilterConfigFound
	return message.LocalReply(req, 500, "", ""), nil
}

// Skipped implements [message.SkipAware].
func (s httpSlot) Skipped(req *message.Request) {
	s.use(func(filter message.Filter) {
		if aware, ok := filter.(message.SkipAware); ok {
			aware.Skipped(req)
		}
	})
}

type networkSlot struct {
	*slot[message.NetworkFilter]
	missing *stats.Counter
}

// Serve returns at once if there is no filter, and the listener closes the connection.
func (s networkSlot) Serve(conn *message.Conn, next message.ConnHandler) {
	if !s.use(func(filter message.NetworkFilter) { filter.Serve(conn, next) }) {
		s.missing.Inc()
	}
}
