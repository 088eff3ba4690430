package compile

import "github.com/sendling/sendling/internal/warmup"

// NewPart returns a resource for what stands at s, which can outlive s's own resource and
// serve its successors too. Its caller starts and releases it.
func (s Scope) NewPart() *Resource { return NewResource(s.resource.env, s.Path()) }

// Include makes a compiled part's problems, notes and gates those of s's resource too.
func (s Scope) Include(part *Resource) {
	s.resource.problems = append(s.resource.problems, part.problems...)
	s.resource.notes = append(s.resource.notes, part.notes...)
	for _, gate := range part.gates {
		s.Await(gate)
	}
}

// Gates returns what s's resource waits for, so far.
func (s Scope) Gates() []*warmup.Gate { return s.resource.gates }
