package extension

import (
	"sync/atomic"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
)

// LiveRoutes lets the inline routes of a listener's successor serve that listener's open
// connections too, so that a reload withdraws a rule at once. It needs the configuration lock.
type LiveRoutes map[string]*liveTable

type liveTable struct {
	serving atomic.Pointer[RouteSource]
	users   int
}

func (t *liveTable) For(req *message.Request) RouteTable { return (*t.serving.Load()).For(req) }

// Share puts routes in the place of any of that name once s starts, and none when the last of
// the name is released. If l is nil, it returns routes as they are.
func (l LiveRoutes) Share(s compile.Scope, name string, routes, none RouteSource) RouteSource {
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
