package sandbox

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const annexPrefix = ".sendling-new-"

// openAnnex is an annex until it has been moved up.
type openAnnex struct {
	Annex
	directory *os.Root
	hidden    []string
}

// OpenAnnex gives the plan an annex, if the working directory has a veil and could otherwise be written.
func (s *Sandbox) OpenAnnex(p *Plan) {
	closed := slices.Concat(p.ReadOnly, p.Emptied)
	if !isProjectFolder(p.Directory) {
		closed = append(closed, p.System...)
	}
	if len(p.Veils[p.Directory]) == 0 || p.Directory == "/" || slices.ContainsFunc(closed, func(folder string) bool { return within(p.Directory, folder) }) {
		return
	}
	directory, err := os.OpenRoot(p.Directory)
	if err != nil {
		return
	}
	a := &openAnnex{Annex: Annex{Name: annexPrefix + rand.Text()[:8]}, directory: directory, hidden: p.Veils[p.Directory]}
	entries, err := fs.ReadDir(directory.FS(), ".")
	if err != nil || directory.Mkdir(a.Name, 0o700) != nil {
		_ = directory.Close()
		return
	}
	for _, entry := range shown(entries, a.hidden) {
		a.Shown = append(a.Shown, entry.Name())
	}
	s.annex, p.Annex = a, &a.Annex
}

// moveUp must follow the end of every process in the sandbox. It replaces nothing.
func (a *openAnnex) moveUp() error {
	defer a.directory.Close()
	_ = a.directory.Chmod(a.Name, 0o700)
	entries, _ := fs.ReadDir(a.directory.FS(), a.Name)
	for _, entry := range entries {
		name, path := entry.Name(), filepath.Join(a.Name, entry.Name())
		// Some file systems ignore case.
		isHidden := slices.ContainsFunc(a.hidden, func(hidden string) bool { return strings.EqualFold(hidden, name) })
		if _, isMountPoint := slices.BinarySearch(a.Shown, name); isMountPoint {
			if info, err := entry.Info(); err == nil && (info.Size() == 0 || !info.Mode().IsRegular()) {
				_ = a.directory.Remove(path)
			}
		} else if _, err := a.directory.Lstat(name); errors.Is(err, fs.ErrNotExist) && !isHidden {
			_ = a.directory.Rename(path, name)
		}
	}
	if err := a.directory.Remove(a.Name); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("some of what the command added could not take its name, which may be in use or a secret's; look in %s",
			filepath.Join(a.directory.Name(), a.Name))
	}
	return nil
}
