package stats

import (
	"slices"
	"strings"
)

const (
	// maxShelf bounds a shelf, which is searched from end to end.
	maxShelf = 128
	// maxWords and maxWordLength bound a vocabulary, which never shrinks.
	maxWords, maxWordLength = 4096, 128
)

// vocabulary numbers the last parts of shelved names, which repeat from shelf to shelf.
type vocabulary struct {
	numbers map[string]uint16
	// words are sanitised, and have no dot.
	words []string
}

// learn returns false for a name that cannot be shelved.
func (v *vocabulary) learn(name string) (word uint16, ok bool) {
	if word, ok = v.numbers[name]; ok {
		return word, true
	}
	name = sanitise(name)
	if word, ok = v.numbers[name]; ok {
		return word, true
	}
	if len(v.words) == maxWords || len(name) > maxWordLength || strings.Contains(name, ".") {
		return 0, false
	}
	if v.numbers == nil {
		v.numbers = make(map[string]uint16)
	}
	// The name may be a slice of something much larger, such as a request's head.
	name, word = strings.Clone(name), uint16(len(v.words))
	v.numbers[name], v.words = word, append(v.words, name)
	return word, true
}

// shelf holds the statistics of one kind that lie right below the prefix of a held scope. They
// share that prefix, and get whole names only when listed: a proxy may have 10,000 clusters
// with 50 statistics each. A name is on a shelf or among a table's entries, never both.
type shelf[T Kind] struct {
	scope Scope
	words []uint16
	// rows have the statistics in the order of words. Being few objects, they spare the collector.
	rows [][]T
}

// rowLength suits how many of a kind a scope tends to have.
func rowLength[T Kind]() int {
	switch any((*T)(nil)).(type) {
	case *Counter:
		return 16
	case *Gauge:
		return 4
	default:
		return 1
	}
}

func (sh *shelf[T]) at(i int) *T {
	length := len(sh.rows[0])
	return &sh.rows[i/length][i%length]
}

// find returns nil if the word is not there, or sh is nil.
func (sh *shelf[T]) find(word uint16) *T {
	if sh != nil {
		if i := slices.Index(sh.words, word); i >= 0 {
			return sh.at(i)
		}
	}
	return nil
}

func addToShelf[T Kind](sh *shelf[T], word uint16) *T {
	i := len(sh.words)
	if length := rowLength[T](); i%length == 0 {
		sh.rows, sh.words = append(sh.rows, make([]T, length)), slices.Grow(sh.words, length)
	}
	sh.words = append(sh.words, word)
	return sh.at(i)
}

// appendEntries gives the statistics their whole names, which are all cut from one string.
func appendEntries[T Kind](entries []Entry[T], sh *shelf[T], words []string) []Entry[T] {
	id, size := sh.scope.prefix, 0
	for _, word := range sh.words {
		size += len(id.Name) + len(id.Family) + 2*len(words[word])
	}
	var text strings.Builder
	text.Grow(size)
	join := func(prefix, word string) string {
		start := text.Len()
		text.WriteString(prefix)
		text.WriteString(word)
		return text.String()[start:]
	}
	for i, word := range sh.words {
		whole := Identity{Name: join(id.Name, words[word]), Family: join(id.Family, words[word]), Labels: id.Labels}
		entries = append(entries, Entry[T]{whole, sh.at(i)})
	}
	return entries
}

// findShelved takes a whole name. It needs the table's lock.
func (t *table[T]) findShelved(name string) *T {
	last := strings.LastIndexByte(name, '.') + 1
	word, ok := t.vocabulary.numbers[name[last:]]
	if !ok {
		return nil
	}
	return t.shelves[name[:last]].find(word)
}

// shelve returns a statistic below s, or nil if its place is not on a shelf. It needs the store's lock.
func shelve[T Kind](t *table[T], s Scope, name string) *T {
	if s.group == nil || s.group.holders == 0 {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	word, ok := t.vocabulary.learn(name)
	if !ok {
		return nil
	}
	prefix, name, sh := s.prefix.Name, t.vocabulary.words[word], t.latest
	if sh == nil || sh.scope.prefix.Name != prefix {
		sh = t.shelves[prefix]
	}
	if stat := sh.find(word); stat != nil {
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
	case len(sh.words) == maxShelf || sh.scope.group != s.group || sh.scope.prefix.Family != s.prefix.Family:
		return nil
	}
	t.latest = sh
	stat := addToShelf(sh, word)
	if histogram, ok := any(stat).(*Histogram); ok {
		histogram.follow(&s.store.rules, prefix+name)
	}
	return stat
}

func (t *table[T]) removeShelf(prefix string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.shelves, prefix)
	t.latest = nil
}

// named returns the statistic of a name below s.
func named[T Kind](s Scope, t *table[T], name string) *T {
	s.store.mu.Lock()
	stat := shelve(t, s, name)
	s.store.mu.Unlock()
	if stat != nil {
		return stat
	}
	return lookUp(s, t, s.identity(name))
}
