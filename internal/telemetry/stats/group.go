package stats

// group is the statistics below a prefix that is held.
type group struct {
	holders  int
	removals []func()
}

// Hold returns s as a scope whose statistics are dropped when the last holder of its
// prefix lets go. A resource's successor holds it first, and so goes on counting.
func (s Scope) Hold() (held Scope, release func()) {
	store, prefix := s.store, s.prefix.Name
	store.mu.Lock()
	defer store.mu.Unlock()
	if s.group = store.groups[prefix]; s.group == nil {
		if store.groups == nil {
			store.groups = make(map[string]*group)
		}
		s.group = &group{}
		store.groups[prefix] = s.group
	}
	s.group.holders++
	return s, func() {
		store.mu.Lock()
		defer store.mu.Unlock()
		if s.group.holders--; s.group.holders > 0 {
			return
		}
		delete(store.groups, prefix)
		for _, remove := range s.group.removals {
			remove()
		}
	}
}

func lookUp[T Kind](s Scope, t *table[T], id Identity) *T {
	s.store.mu.Lock()
	defer s.store.mu.Unlock()
	if s.group != nil && s.group.holders == 0 {
		// A request that outlives its resource counts in private.
		return new(T)
	}
	stat, isNew := getOrAdd(t, id, &s.store.rules)
	if isNew && s.group != nil {
		s.group.removals = append(s.group.removals, func() { t.remove(id.Name) })
	}
	return stat
}
