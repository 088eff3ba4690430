package stats

import (
	"slices"
	"sync"
)

// Rules are a bootstrap's say in a store. Any function may be nil.
type Rules struct {
	// Shows reports whether a statistic is listed. One that is not still counts, since the
	// proxy steers by some of them.
	Shows func(name string) bool
	// Relabel returns the family and the labels under which a statistic is listed.
	Relabel func(Identity) Identity
	// Bounds returns a histogram's upper bounds in rising order, or nil for the default ones.
	Bounds func(name string) []float64
	// KeepSamples has each histogram remember its latest observations.
	KeepSamples bool
}

// Follow sets the rules. It must come before the store has a histogram or a second goroutine.
func (s *Store) Follow(rules Rules) { s.rules = rules }

// views remembers what the rules made of each statistic. They run when it is first listed,
// so that their regular expressions cost neither start-up nor a request anything.
type views struct {
	mu sync.Mutex
	// byName has nil for a statistic that is not shown.
	byName map[string]*Identity
}

func list[T Kind](t *table[T], rules *Rules) []Entry[T] {
	entries := sorted(t)
	if rules.Shows == nil && rules.Relabel == nil {
		return entries
	}
	t.views.mu.Lock()
	defer t.views.mu.Unlock()
	current := make(map[string]*Identity, len(entries))
	for i, entry := range entries {
		view, known := t.views.byName[entry.Name]
		if !known {
			view = rules.view(entry.Identity)
		}
		if current[entry.Name] = view; view != nil {
			entries[i].Identity = *view
		}
	}
	t.views.byName = current
	return slices.DeleteFunc(entries, func(entry Entry[T]) bool { return current[entry.Name] == nil })
}

func (r *Rules) view(id Identity) *Identity {
	if r.Shows != nil && !r.Shows(id.Name) {
		return nil
	}
	if r.Relabel != nil {
		id = r.Relabel(id)
	}
	return &id
}
