package staging

// UpdateStatic adds a resource to those of the bootstrap, or replaces the one of its name.
func (s *Set[Config, Compiled]) UpdateStatic(name string, cfg Config) error {
	if s.entries[name] == nil {
		s.entries[name] = &Entry[Config, Compiled]{Name: name, Static: true}
	}
	return s.replace(s.entries[name], "", cfg)
}

// RetainStatic removes the resources of the bootstrap whose names are not to be kept.
func (s *Set[Config, Compiled]) RetainStatic(keep func(name string) bool) {
	for name, e := range s.entries {
		if e.Static && !keep(name) {
			delete(s.entries, name)
			s.remove(e)
		}
	}
}
