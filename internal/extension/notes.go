package extension

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"github.com/sendling/sendling/internal/compile"
)

// Notes lists what was left out of the resources in use, or looks unwise in them.
// The zero value is ready.
type Notes struct {
	mu sync.Mutex
	// holders counts the resources with each note, since a successor has it before its predecessor goes.
	holders map[string]int
}

// Keep lists the resource's notes until it is released, and logs those that are new.
func (n *Notes) Keep(resource *compile.Resource, locate func(compile.Path) string) {
	for _, note := range resource.Notes() {
		if note.Harmless {
			n.Add(resource.Scope(), slog.LevelInfo, locate(note.Path)+": left out: "+note.Text)
		} else {
			n.Add(resource.Scope(), slog.LevelWarn, locate(note.Path)+": "+note.Text)
		}
	}
}

// Add lists one note until s is released, and logs it if it is new.
func (n *Notes) Add(s compile.Scope, level slog.Level, text string) {
	if n.count(text, 1) == 1 {
		s.Log().With("component", "config").Log(context.Background(), level, text)
	}
	s.OnRelease(func() { n.count(text, -1) })
}

func (n *Notes) count(text string, change int) int {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.holders == nil {
		n.holders = make(map[string]int)
	}
	if n.holders[text] += change; n.holders[text] == 0 {
		delete(n.holders, text)
	}
	return n.holders[text]
}

// List returns the notes, sorted.
func (n *Notes) List() []string {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Sorted(maps.Keys(n.holders))
}
