package stats

import "strings"

// maxShelf bounds a shelf, which is searched from end to end.
const maxShelf = 128

// shelf holds the statistics of one kind that lie right below the prefix of a held scope. They
// share that prefix, and get whole names only when listed: a proxy may have 10,000 clusters
// with 50 statistics each. A name is on a shelf or among a table's entries, never both.
type shelf[T Kind] struct {
	scope Scope
	items []shelved[T]
}

type shelved[T Kind] struct {
	// name has no dot.
	name string
	stat *T
}

// find returns nil if the name is not there, or sh is nil.
func (sh *shelf[T]) find(name string) *T {
	if sh == nil {
		return nil
	}
	for i := range sh.items {
		if sh.items[i].name == name {
			return sh.items[i].stat
		}
	}
	return nil
}

// findShelved takes a whole name. It needs the table's lock.
func (t *table[T]) findShelved(name string) *T {
	last := strings.LastIndexByte(name, '.') + 1
	return t.shelves[name[:last]].find(name[last:])
}

// shelve returns a statistic below s, or nil if its place is not on a shelf. It needs the store's lock.
func (t *table[T]) shelve(s Scope, name string) *T {
	if s.group == nil || s.group.holders == 0 || strings.Contains(name, ".") {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	prefix := s.prefix.Name
	sh := t.shelves[prefix]
	if stat := sh.find(name); stat != nil {
		return stat
	}
	var onStack [256]byte
	if entry, ok := t.entries[string(append(append(onStack[:0], prefix...), name...))]; ok {
		return entry.Stat
	}
	switch {
	case sh == nil:
		if t.shelves == nil {
			t.shelves = make(map[string]*shelf[T])
		}
		sh = &shelf[T]{scope: s}
		t.shelves[prefix] = sh
		s.group.removals = append(s.group.removals, func() { t.removeShelf(prefix) })
	case len(sh.items) == maxShelf || sh.scope.group != s.group || sh.scope.prefix.Family != s.prefix.Family:
		return nil
	}
	stat := new(T)
	if histogram, ok := any(stat).(*Histogram); ok {
		histogram.follow(&s.store.rules, prefix+name)
	}
	sh.items = append(sh.items, shelved[T]{name, stat})
	return stat
}

func (t *table[T]) removeShelf(prefix string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.shelves, prefix)
}

// named returns the statistic of a name below s.
func named[T Kind](s Scope, t *table[T], name string) *T {
	s.store.mu.Lock()
	stat := t.shelve(s, sanitise(name))
	s.store.mu.Unlock()
	if stat != nil {
		return stat
	}
	return lookUp(s, t, s.identity(name))
}
