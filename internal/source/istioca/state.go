package istioca

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/textfile"
)

// stateVersion is that of the file's format. Every later release must read each earlier one.
const stateVersion = 1

// stateFolder keeps an identity across restarts. The empty one keeps nothing.
type stateFolder string

// stateFile holds all in one file, so that one rename replaces the key and its certificate together.
type stateFile struct {
	Version int `json:"version"`
	identity
}

func (s stateFolder) file() string { return filepath.Join(string(s), "identity.json") }

func (s stateFolder) load() (id identity, found bool, err error) {
	if s == "" {
		return id, false, nil
	}
	info, err := os.Stat(s.file())
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return id, false, nil
	case err != nil:
		return id, false, err
	case info.Mode().Perm()&0o002 != 0:
		// It holds the roots that peers are checked against.
		return id, false, errors.New("anyone could have written it; if nobody has, give it mode 0600")
	}
	data, err := compile.ReadFile(s.file())
	if err != nil {
		return id, false, err
	}
	var stored stateFile
	if json.Unmarshal(textfile.Decode(data), &stored) != nil {
		return id, false, errors.New("it is damaged")
	}
	if stored.Version != stateVersion {
		return id, false, fmt.Errorf("it has format version %d, and this release reads %d", stored.Version, stateVersion)
	}
	return stored.identity, true, nil
}

func (s stateFolder) save(id identity) error {
	if s == "" {
		return nil
	}
	data, err := json.Marshal(stateFile{Version: stateVersion, identity: id})
	if err != nil {
		return err
	}
	if err := os.MkdirAll(string(s), 0o700); err != nil {
		return err
	}
	// One fixed name, so that crashes leave no heap of keys behind.
	draft := s.file() + ".new"
	_ = os.Remove(draft)
	file, err := os.OpenFile(draft, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	if err = errors.Join(err, file.Sync(), file.Close()); err == nil {
		err = os.Rename(draft, s.file())
	}
	if err != nil {
		_ = os.Remove(draft)
		return err
	}
	folder, err := os.Open(string(s))
	if err != nil {
		return err
	}
	return errors.Join(folder.Sync(), folder.Close())
}
