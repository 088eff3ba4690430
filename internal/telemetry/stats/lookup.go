package stats

// Value returns the counter or gauge of that name, without creating it.
func (s *Store) Value(name string) (value int64, ok bool) {
	if counter, ok := s.counters.find(name); ok {
		return int64(counter.Value()), true
	}
	if gauge, ok := s.gauges.find(name); ok {
		return gauge.Value(), true
	}
	return 0, false
}

func (t *table[T]) find(name string) (*T, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if stat := t.findShelved(name); stat != nil {
		return stat, true
	}
	entry, ok := t.entries[name]
	return entry.Stat, ok
}
