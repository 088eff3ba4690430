//go:build unix

package config_test

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sendling/sendling/config"
)

func TestNamedPipe(t *testing.T) {
	path := filepath.Join(t.TempDir(), "bootstrap.json")
	if err := unix.Mkfifo(path, 0o600); err != nil {
		t.Fatal(err)
	}
	written := make(chan error, 1)
	go func() { written <- os.WriteFile(path, []byte(`{"node": {"id": "a"}}`), 0o600) }()
	bootstrap, err := config.Read(config.Source{Path: path})
	if err != nil {
		t.Fatal(err)
	}
	if err := <-written; err != nil || bootstrap.Proto().GetNode().GetId() != "a" {
		t.Errorf("read %v; the writer got %v", bootstrap.Proto(), err)
	}
}
