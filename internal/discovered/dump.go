package discovered

import (
	"cmp"
	"maps"
	"slices"
	"sync"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
)

// RoutesDump returns the route configurations that came over RDS, each with the virtual
// hosts that VHDS added. Like the other dumps it is a copy, is not redacted, and may be
// asked for with or without the discovery client's lock.
func (s *Set) RoutesDump() *adminv3.RoutesConfigDump {
	return &adminv3.RoutesConfigDump{DynamicRouteConfigs: s.routeDumps.list()}
}

// ScopedRoutesDump returns the scopes, both inline and from SRDS.
func (s *Set) ScopedRoutesDump() *adminv3.ScopedRoutesConfigDump {
	return &adminv3.ScopedRoutesConfigDump{
		InlineScopedRouteConfigs:  s.inlineScopeDumps.list(),
		DynamicScopedRouteConfigs: s.dynamicScopeDumps.list(),
	}
}

// ExtensionsDump returns the filters that came over ECDS and are in service.
func (s *Set) ExtensionsDump() *adminv3.EcdsConfigDump {
	return &adminv3.EcdsConfigDump{EcdsFilters: s.filterDumps.list()}
}

// listing is one list in a dump. The zero value is ready.
type listing[Entry proto.Message] struct {
	mu    sync.Mutex
	lines map[*line[Entry]]func() Entry
}

// line is one owner's place in a listing.
type line[Entry proto.Message] struct {
	listing *listing[Entry]
	name    string
}

// reserve returns a line that is empty at first, and again once s is released.
func (l *listing[Entry]) reserve(s compile.Scope, name string) *line[Entry] {
	reserved := &line[Entry]{l, name}
	s.OnRelease(reserved.clear)
	return reserved
}

// set takes a function that is called without any lock, and so reads only what never changes.
func (n *line[Entry]) set(entry func() Entry) {
	n.listing.mu.Lock()
	defer n.listing.mu.Unlock()
	if n.listing.lines == nil {
		n.listing.lines = make(map[*line[Entry]]func() Entry)
	}
	n.listing.lines[n] = entry
}

func (n *line[Entry]) clear() {
	n.listing.mu.Lock()
	defer n.listing.mu.Unlock()
	delete(n.listing.lines, n)
}

func (l *listing[Entry]) list() (entries []Entry) {
	l.mu.Lock()
	lines := maps.Clone(l.lines)
	l.mu.Unlock()
	for _, n := range slices.SortedFunc(maps.Keys(lines), func(a, b *line[Entry]) int { return cmp.Compare(a.name, b.name) }) {
		entries = append(entries, proto.CloneOf(lines[n]()))
	}
	return entries
}
