package proxytest

import (
	"io"
	"sync"
	"testing"
)

// testLog writes to a test's log until the test ends, after which that would panic.
type testLog struct {
	mu     sync.Mutex
	output io.Writer
}

func newTestLog(t testing.TB) *testLog {
	l := &testLog{output: t.Output()}
	t.Cleanup(func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.output = io.Discard
	})
	return l
}

func (l *testLog) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.output.Write(p)
}
