package discovered

import (
	"fmt"
	"sync/atomic"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
)

// scopeRules are what a connection manager says about all of its scopes.
type scopeRules struct {
	set     *Set
	builder keyBuilder
	// routeSource is nil without rds_config_source.
	routeSource    *corev3.ConfigSource
	routeSourceKey string
}

// scope is a compiled ScopedRouteConfiguration.
type scope struct {
	name, key string
	// table is nil until it has come, and index until the scope serves.
	table *route.Table
	index *scopeIndex
	view  atomic.Pointer[scopeView]
}

// compileScope is given a connection manager's statistics in ctx.
func (r *scopeRules) compileScope(ctx extension.Context, cfg *routev3.ScopedRouteConfiguration) *scope {
	s := &scope{name: cfg.GetName(), key: configuredKey(cfg.GetKey())}
	if n := len(cfg.GetKey().GetFragments()); n != len(r.builder) {
		ctx.Field("key").Warn(fmt.Sprintf("it has %d fragments and scope_key_builder makes %d, so no request has this key", n, len(r.builder)))
	}
	switch name, inline := cfg.GetRouteConfigurationName(), cfg.GetRouteConfiguration(); {
	case (name == "") == (inline == nil):
		ctx.Field("route_configuration_name").Fail("a scope needs exactly one route configuration",
			"set either route_configuration_name or route_configuration")
	case inline != nil:
		s.table = route.Compile(ctx.Field("route_configuration"), inline, route.Options{})
	case r.routeSource == nil:
		ctx.Field("route_configuration_name").Fail("there is no source to ask for it",
			"set rds_config_source in the connection manager's scoped_routes")
	default:
		routes := r.set.shareRoutes(ctx.Field("route_configuration_name"), feedKey{name: name, source: r.routeSourceKey}, r.routeSource)
		s.table, routes.followers[s] = routes.serving.Load(), struct{}{}
		ctx.OnRelease(func() { delete(routes.followers, s) })
	}
	return s
}

func (s *scope) setTable(table *route.Table) {
	s.table = table
	s.view.Store(&scopeView{index: s.index, scope: s, table: table})
}

// scopeIndex finds scopes by key. Its keys never change.
type scopeIndex struct {
	builder keyBuilder
	byKey   map[string]*scope
	// outside is the view of a request that is in no scope.
	outside scopeView
}

func (r *scopeRules) emptyIndex() *scopeIndex {
	x := &scopeIndex{builder: r.builder, byKey: make(map[string]*scope)}
	x.outside.index = x
	return x
}

// newIndex changes nothing if two scopes have one key. A scope whose new routes have yet to
// come keeps those that it had in previous, which may be nil.
func (r *scopeRules) newIndex(scopes []*scope, previous *scopeIndex) (*scopeIndex, error) {
	x := r.emptyIndex()
	for _, s := range scopes {
		if rival := x.byKey[s.key]; rival != nil {
			return nil, fmt.Errorf("scopes %q and %q have the same key", rival.name, s.name)
		}
		x.byKey[s.key] = s
	}
	for _, s := range scopes {
		if s.table == nil && previous != nil {
			if before := previous.byKey[s.key]; before != nil && before.name == s.name {
				s.table = before.table
			}
		}
		s.index = x
		s.setTable(s.table)
	}
	return x, nil
}

const distinctKeysFix = "give each scope a key of its own"

// For implements [extension.RouteSource].
func (x *scopeIndex) For(req *message.Request) extension.RouteTable { return x.find(req) }

func (x *scopeIndex) find(req *message.Request) *scopeView {
	var onStack [128]byte
	if key, ok := x.builder.appendKey(onStack[:0], req); ok {
		if s := x.byKey[string(key)]; s != nil {
			return s.view.Load()
		}
	}
	return &x.outside
}

// scopeView is the scopes as one request sees them, with the table of the scope in which it began.
type scopeView struct {
	index *scopeIndex
	scope *scope
	table *route.Table
}

// Match picks the scope again, since a filter may have changed the key.
func (v *scopeView) Match(req *message.Request) message.Route {
	if now := v.index.find(req); now.scope != v.scope {
		v = now
	}
	if v.table == nil {
		return nil
	}
	return v.table.Match(req)
}

// InternalOnlyHeaders implements [extension.RouteTable].
func (v *scopeView) InternalOnlyHeaders() []string {
	if v.table == nil {
		return nil
	}
	return v.table.InternalOnlyHeaders()
}
