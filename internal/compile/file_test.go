//go:build unix

package compile

import (
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestAPipeThatNobodyWritesIsGivenUp(t *testing.T) {
	path := filepath.Join(t.TempDir(), "pipe")
	if err := unix.Mkfifo(path, 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := openPipe(path, time.Millisecond); err == nil || !strings.Contains(err.Error(), "no program opened it for writing") {
		t.Errorf("error = %v", err)
	}
}
