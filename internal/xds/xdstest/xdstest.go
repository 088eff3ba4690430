// Package xdstest has management servers for tests: go-control-plane's on loopback, and
// a scripted one that needs no socket and so suits testing/synctest.
package xdstest

import (
	"bytes"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
)

// Clusters are handlers by name.
type Clusters map[string]message.Handler

// RequireStatic fails s for an unknown name.
func (c Clusters) RequireStatic(s compile.Scope, name string) {
	if c[name] == nil {
		s.Failf("define it", "no cluster is named %q", name)
	}
}

// Handler returns the named handler.
func (c Clusters) Handler(name string) message.Handler { return c[name] }

// Credentials returns none.
func (Clusters) Credentials(string) []compile.Credential { return nil }

// Eventually waits for a condition, and ends the test if it does not come to hold.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// Log keeps what is logged, at every level.
type Log struct {
	mu   sync.Mutex
	text bytes.Buffer
}

// Logger returns a logger that writes to l.
func (l *Log) Logger() *slog.Logger {
	return slog.New(slog.NewTextHandler(l, &slog.HandlerOptions{Level: slog.LevelDebug}))
}

func (l *Log) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *Log) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

// Count returns how often text was logged.
func (l *Log) Count(text string) int { return strings.Count(l.String(), text) }
