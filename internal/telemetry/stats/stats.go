// Package stats keeps counters, gauges, histograms and text readouts under Envoy's names.
//
// Look a statistic up when compiling and keep the pointer: updating it is one atomic
// operation, while the look-up takes a lock.
package stats

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"sync"
)

// Label is a variable part of a statistic's name, such as a cluster's.
type Label struct {
	Name, Value string
	// start and end bound what a family's name leaves out. They are zero for a label that a scope did not make.
	start, end int32
}

// labelAt returns a label that takes up length bytes after prefix.
func labelAt(name, value, prefix string, length int) Label {
	return Label{name, value, int32(len(prefix)), int32(len(prefix) + length)}
}

// Span returns the part of the statistic's name that the label stands for.
func (l Label) Span() (start, end int) { return int(l.start), int(l.end) }

// Tag returns the label's name as Envoy has it outside Prometheus: envoy.cluster_name.
func (l Label) Tag() string {
	if rest, ok := strings.CutPrefix(l.Name, "envoy_"); ok && l.end > 0 {
		return "envoy." + rest
	}
	return l.Name
}

// Identity names a statistic.
type Identity struct {
	// Name is the whole dotted name: cluster.billing.upstream_rq_total.
	Name string
	// Family is Name without its labels: cluster.upstream_rq_total.
	Family string
	Labels []Label
	// Foreign is true if Prometheus shows Family without a prefix.
	Foreign bool
}

// Kind is any of the kinds of statistic.
type Kind interface {
	Counter | Gauge | Histogram | Text
}

// Entry is a statistic in a [Store].
type Entry[T Kind] struct {
	Identity
	Stat *T
}

// Store holds one proxy's statistics. The zero value is ready.
type Store struct {
	counters   table[Counter]
	gauges     table[Gauge]
	histograms table[Histogram]
	texts      table[Text]

	rules Rules

	mu     sync.Mutex
	groups map[string]*group
}

// Root returns the scope with no prefix.
func (s *Store) Root() Scope { return Scope{store: s} }

// Counters returns every shown counter, sorted by name.
func (s *Store) Counters() []Entry[Counter] { return list(&s.counters, &s.rules) }

// Gauges returns every shown gauge, sorted by name.
func (s *Store) Gauges() []Entry[Gauge] { return list(&s.gauges, &s.rules) }

// Histograms returns every shown histogram, sorted by name.
func (s *Store) Histograms() []Entry[Histogram] { return list(&s.histograms, &s.rules) }

// Texts returns every shown text readout, sorted by name.
func (s *Store) Texts() []Entry[Text] { return list(&s.texts, &s.rules) }

// table holds the statistics of one kind. Its long operations are functions, since Go compiles
// a generic type's methods again in every package that sees the type.
type table[T Kind] struct {
	mu      sync.Mutex
	entries map[string]Entry[T]
	// shelves are by prefix.
	shelves map[string]*shelf[T]
	// latest is the shelf that last grew, and so is likely to be asked for next.
	latest     *shelf[T]
	vocabulary vocabulary
	views      views
}

func getOrAdd[T Kind](t *table[T], id Identity, rules *Rules) (stat *T, isNew bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if stat := t.findShelved(id.Name); stat != nil {
		return stat, false
	}
	entry, ok := t.entries[id.Name]
	if !ok {
		if t.entries == nil {
			t.entries = make(map[string]Entry[T])
		}
		entry = Entry[T]{Identity: id, Stat: new(T)}
		if histogram, ok := any(entry.Stat).(*Histogram); ok {
			histogram.follow(rules, id.Name)
		}
		t.entries[id.Name] = entry
	}
	return entry.Stat, !ok
}

func (t *table[T]) remove(name string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.entries, name)
}

func sorted[T Kind](t *table[T]) []Entry[T] {
	t.mu.Lock()
	entries := slices.Collect(maps.Values(t.entries))
	// Shelves and the vocabulary only grow, so these copies can be read without the lock.
	shelves, size := make([]shelf[T], 0, len(t.shelves)), 0
	for _, sh := range t.shelves {
		shelves, size = append(shelves, *sh), size+len(sh.words)
	}
	words := t.vocabulary.words
	t.mu.Unlock()
	entries = slices.Grow(entries, size)
	for _, sh := range shelves {
		entries = appendEntries(entries, &sh, words)
	}
	slices.SortFunc(entries, func(a, b Entry[T]) int { return cmp.Compare(a.Name, b.Name) })
	return entries
}

// Scope is a prefix of names. Asking twice for one name gives the same statistic.
type Scope struct {
	store  *Store
	prefix Identity
	// group is nil for statistics that are kept for good.
	group *group
}

// Sub returns the scope below a fixed part of the name.
func (s Scope) Sub(name string) Scope {
	s.prefix = s.identity(name + ".")
	return s
}

// Labelled returns the scope below a variable part, which Prometheus shows as a label.
func (s Scope) Labelled(label, value string) Scope {
	value = sanitise(value)
	s.prefix.Labels = append(slices.Clip(s.prefix.Labels), labelAt(label, value, s.prefix.Name, len(value)+1))
	s.prefix.Name += value + "."
	return s
}

// Counter returns the named counter.
func (s Scope) Counter(name string) *Counter { return named(s, &s.store.counters, name) }

// LabelledCounter returns the counter NAME.VALUE, whose last part Prometheus shows as a label.
func (s Scope) LabelledCounter(name, label, value string) *Counter {
	id, value := s.identity(name), sanitise(value)
	id.Labels = append(slices.Clip(id.Labels), labelAt(label, value, id.Name, len(value)+1))
	id.Name += "." + value
	return lookUp(s, &s.store.counters, id)
}

// Gauge returns the named gauge.
func (s Scope) Gauge(name string) *Gauge { return named(s, &s.store.gauges, name) }

// Histogram returns the named histogram.
func (s Scope) Histogram(name string) *Histogram {
	return named(s, &s.store.histograms, name)
}

// Text returns the named text readout.
func (s Scope) Text(name string) *Text { return named(s, &s.store.texts, name) }

func (s Scope) identity(name string) Identity {
	name = sanitise(name)
	return Identity{Name: s.prefix.Name + name, Family: s.prefix.Family + name, Labels: s.prefix.Labels}
}

// sanitise keeps a user's name from breaking the "name: value" lines of /stats.
func sanitise(name string) string {
	if isPlain(name) {
		return name
	}
	return strings.Map(func(r rune) rune {
		if r == ':' || r < ' ' {
			return '_'
		}
		return r
	}, name)
}

// isPlain is true of nearly every name, and several times quicker than mapping one.
func isPlain(name string) bool {
	for i := range len(name) {
		if c := name[i]; c == ':' || c < ' ' || c > '~' {
			return false
		}
	}
	return true
}
