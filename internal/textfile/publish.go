package textfile

import (
	"errors"
	"os"
	"path/filepath"
)

// Publish replaces a file in one step, with one that everybody may read whatever the umask.
func Publish(path string, data []byte) error {
	draft, err := os.CreateTemp(filepath.Dir(path), ".sendling-*")
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	_, err = draft.Write(data)
	if err := errors.Join(err, draft.Chmod(0o644), draft.Close()); err != nil {
		return err
	}
	return os.Rename(draft.Name(), path)
}
