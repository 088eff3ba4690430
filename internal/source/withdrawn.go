package source

// Withdrawn reports whether the lack of a value is final: the source had one and lost it, or its
// origin says that there is none. Otherwise it has just not been able to get one yet.
func (s Status) Withdrawn() bool {
	_, gone := s.Err.(goneError)                                       //nolint:errorlint // Only the outermost mark counts.
	return !s.Held && (!s.Since.IsZero() || gone || s.Err == errEmpty) //nolint:errorlint // As above.
}
