package extension

import (
	"sync/atomic"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
)

// LiveRoutes lets the inline routes of a listener's successor serve that listener's open
// connections too, so that a reload withdraws a rule at once. It needs the configuration lock.
type LiveRoutes map[string]*liveTable

// InlineRoutes are a table that is its own source.
type InlineRoutes interface {
	RouteSource
	RouteTable
}

// liveTable gives each match the latest routes, also that of a request which is routed again.
type liveTable struct {
	serving atomic.Pointer[InlineRoutes]
	users   int
}

func (t *liveTable) For(*message.Request) RouteTable { return t }

func (t *liveTable) Match(req *message.Request) message.Route { return (*t.serving.Load()).Match(req) }

func (t *liveTable) InternalOnlyHeaders() []string { return (*t.serving.Load()).InternalOnlyHeaders() }

// Share puts routes in the place of any of that name once s starts, and none when the last of
// the name is released. If l is nil, it returns routes as they are.
func (l LiveRoutes) Share(s compile.Scope, name string, routes, none InlineRoutes) RouteSource {
	if l == nil {
		return routes
	}
	if l[name] == nil {
		l[name] = new(liveTable)
		l[name].serving.Store(&routes)
	}
	t := l[name]
	t.users++
	s.OnStart(func() error {
		t.serving.Store(&routes)
		return nil
	})
	s.OnRelease(func() {
		if t.users--; t.users == 0 {
			t.serving.Store(&none)
			delete(l, name)
		}
	})
	return t
}
