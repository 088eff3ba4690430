package scrub

// Observer is told what a [Scrubber] comes across, on whichever goroutine reads the reply.
type Observer interface {
	// Replaced counts overlapping occurrences as one.
	Replaced(count int)
	// Unreadable says why a body was cut short. The error quotes nothing of the reply.
	Unreadable(why error)
}

// Scrubber blanks a set's secrets out of replies.
type Scrubber struct {
	Set      *Set
	Observer Observer
}

// stream scrubs text that comes in pieces. Its output does not depend on where they are cut.
type stream struct {
	Scrubber
	// held is the undecided tail, as it came.
	held []byte
	// covered is how much of held belongs to an occurrence that started before it.
	covered int
	// scratch holds the output whenever that is not a part of the input as it stands.
	scratch []byte
}

// feed returns what can be passed on, which is valid until the next call. It does not change piece.
// After a last piece nothing is held back, and the next one starts another text.
func (s *stream) feed(piece []byte, last bool) []byte {
	data, copied := piece, len(s.held) > 0
	if copied {
		s.scratch = append(append(s.scratch[:0], s.held...), piece...)
		data = s.scratch
	}
	decided := len(data)
	if !last {
		decided = s.Set.undecided(data)
	}
	found := s.Set.find(data)
	s.held = append(s.held[:0], data[decided:]...)

	out := data[:decided]
	if !copied && len(found) > 0 {
		s.scratch = append(s.scratch[:0], out...)
		out = s.scratch
	}
	fill(out, 0, s.covered)
	count := 0
	for _, occurrence := range found {
		if occurrence.start >= decided {
			break // It will be found again.
		}
		if occurrence.start >= s.covered {
			count++
		}
		fill(out, max(occurrence.start, s.covered), occurrence.end)
		s.covered = max(s.covered, occurrence.end)
	}
	s.covered = max(s.covered-decided, 0)
	if count > 0 {
		s.Observer.Replaced(count)
	}
	return out
}

func fill(data []byte, start, end int) {
	for i := start; i < min(end, len(data)); i++ {
		data[i] = blank
	}
}

// whole scrubs a text that has come in full. It does not change data.
func (s Scrubber) whole(data []byte) []byte {
	one := stream{Scrubber: s}
	return one.feed(data, true)
}

func (s Scrubber) text(text string) string {
	if len(text) < MinLength || len(s.Set.find([]byte(text))) == 0 {
		return text
	}
	return string(s.whole([]byte(text)))
}
