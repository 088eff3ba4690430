package catalog

import (
	"crypto/rand"
	"sync"

	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/source"
)

// Entry is a secret under one name.
type Entry struct {
	*source.Feed
	name string

	mu     sync.Mutex
	latest *Edition
}

// Edition is one value of a secret, marshalled once for all who are sent it.
type Edition struct {
	*source.Value
	// ID is random, since clients show it and a digest would let a weak secret be guessed.
	ID     string
	Packed *anypb.Any
}

// Edition returns the current value, or nil.
func (e *Entry) Edition() *Edition {
	e.mu.Lock()
	defer e.mu.Unlock()
	value, ok := e.Load()
	if !ok {
		e.latest = nil
	} else if e.latest == nil || e.latest.Value != value {
		e.latest = &Edition{Value: value, ID: rand.Text()[:10], Packed: compile.Pack(value.Secret(e.name))}
	}
	return e.latest
}
