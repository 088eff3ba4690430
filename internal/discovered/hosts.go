package discovered

import (
	"fmt"
	"slices"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/route"
	"github.com/sendling/sendling/internal/warmup"
	"github.com/sendling/sendling/internal/xds"
)

// hostFeed follows one route configuration's virtual hosts over VHDS. Successive versions
// of the configuration share it, as long as they name the same source.
type hostFeed struct {
	*feed
	routes *routeFeed
	warmth *waiter

	// merged is base with the members.
	base, merged *route.Table
	members      members[*route.Host]
	// complete is true once the first hosts have come, or the wait for them has run out.
	complete bool
}

// shareHosts returns nil if the source, at user, cannot be used.
func (r *routeFeed) shareHosts(user extension.Context, source *corev3.ConfigSource, base *route.Table) *hostFeed {
	key, ok := sourceKey(user, source)
	if !ok {
		return nil
	}
	from := origin{
		key: feedKey{source: key}, source: source, kind: xds.VirtualHostType(),
		stats: r.managerStats.Sub("vhds").Labelled("envoy_rds_route_config", r.name),
	}
	h := share(r.set, user, r.hostFeeds, from, func(f *feed) *hostFeed {
		f.ready = warmup.NewGate(fmt.Sprintf("the virtual hosts of route configuration %q", r.name))
		f.ctx.Stats.Counter("config_reload")
		h := &hostFeed{feed: f, routes: r, warmth: f.newWaiter(), base: base, merged: base}
		f.ctx.OnRelease(func() { h.members.releaseAllBut(nil) })
		return h
	})
	h.warm(user)
	return h
}

// Apply implements [xds.Consumer]. The server sends the hosts of every route configuration.
func (h *hostFeed) Apply(update xds.Update) (err error) {
	update.Changed = slices.DeleteFunc(slices.Clone(update.Changed), func(r xds.Resource) bool {
		slash := strings.LastIndexByte(r.Name, '/')
		return slash < 0 || r.Name[:slash] != h.routes.name
	})
	var changed bool
	h.members, changed, err = h.members.apply(update, h.admitter(h.base), func(next members[*route.Host]) error { return h.merge(h.base, next) })
	if changed {
		h.countReload()
	}
	h.answered = true
	h.review()
	return err
}

func (h *hostFeed) admitter(base *route.Table) admitter[*route.Host] {
	return func(name string, msg proto.Message) (host *route.Host, resource *compile.Resource, err error) {
		resource, err = h.ctx.Admit("virtual host", name, msg, func(ctx extension.Context) {
			ctx.Stats = h.ctx.Stats
			host = base.CompileHost(ctx, msg.(*routev3.VirtualHost))
		})
		return host, resource, err
	}
}

// merge changes nothing if it fails.
func (h *hostFeed) merge(base *route.Table, next members[*route.Host]) error {
	hosts, _ := next.sorted()
	merged, err := base.With(hosts)
	if err == nil {
		h.base, h.merged = base, merged
	}
	return err
}

// rebase compiles the hosts again, since they inherit from their route configuration. It
// changes nothing if it fails.
func (h *hostFeed) rebase(base *route.Table) error {
	if base == h.base {
		return nil
	}
	var resources []xds.Resource
	for name, m := range h.members {
		resources = append(resources, xds.Resource{Name: name, Message: unpack(m.packed, &routev3.VirtualHost{})})
	}
	next, err := members[*route.Host](nil).admitChanged(resources, h.admitter(base))
	if err == nil {
		err = h.merge(base, next)
	}
	if err != nil {
		next.releaseAllBut(nil)
		return err
	}
	h.members.releaseAllBut(nil)
	h.members = next
	return nil
}

func (h *hostFeed) review() {
	h.whenAnswered(h.warmth, nil, func() {
		h.complete = true
		h.routes.publish()
		h.ready.Open()
	})
}
