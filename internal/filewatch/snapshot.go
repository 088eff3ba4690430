package filewatch

import (
	"bytes"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/sendling/sendling/internal/compile"
)

// Snapshot is what some files held at about one moment. The zero value holds none.
type Snapshot struct {
	files map[string]file
}

type file struct {
	data     []byte
	err      error
	modified time.Time
	// stream marks a pipe or a device, which has nothing to give a second time.
	stream bool
}

// Read returns the named file, which it adds to the snapshot if it is not there yet.
func (s *Snapshot) Read(name string) ([]byte, error) {
	f := s.add(name, true)
	return f.data, f.err
}

// AddRegular adds the named file, unless it is there. Reading it then fails if it is a pipe or a device.
func (s *Snapshot) AddRegular(name string) { s.add(name, false) }

func (s *Snapshot) add(name string, allowStream bool) file {
	f, ok := s.files[name]
	if !ok {
		if s.files == nil {
			s.files = make(map[string]file)
		}
		f = readFile(name, allowStream)
		s.files[name] = f
	}
	return f
}

// Len returns the number of files.
func (s *Snapshot) Len() int { return len(s.files) }

func readFile(name string, allowStream bool) file {
	var f file
	if info, err := os.Stat(name); err == nil {
		f.modified, f.stream = info.ModTime(), !info.Mode().IsRegular() && !info.IsDir()
	}
	if f.stream && !allowStream {
		return file{err: fmt.Errorf("%s is not a regular file", name)}
	}
	f.data, f.err = compile.ReadFile(name)
	return f
}

func (s *Snapshot) reread() *Snapshot {
	next := &Snapshot{files: maps.Clone(s.files)}
	for name, f := range s.files {
		if !f.stream {
			next.files[name] = readFile(name, false)
		}
	}
	return next
}

func (f file) sameContent(other file) bool {
	if f.err != nil || other.err != nil {
		return f.err != nil && other.err != nil && f.err.Error() == other.err.Error()
	}
	return bytes.Equal(f.data, other.data)
}

func (s *Snapshot) sameContent(other *Snapshot) bool {
	return maps.EqualFunc(s.files, other.files, file.sameContent)
}

// untouchedIn reports whether nothing was written before later was taken, not even the same bytes.
func (s *Snapshot) untouchedIn(later *Snapshot) bool {
	return maps.EqualFunc(s.files, later.files, func(a, b file) bool {
		return a.sameContent(b) && a.modified.Equal(b.modified)
	})
}

// growsIn reports whether some file was still being written, going by what it became.
func (s *Snapshot) growsIn(later *Snapshot) bool {
	for name, f := range s.files {
		if data := later.files[name].data; len(data) > len(f.data) && bytes.HasPrefix(data, f.data) {
			return true
		}
	}
	return false
}

func (s *Snapshot) hasBlankFile() bool {
	// The marks and the NULs are what is left of an empty line in UTF-8 or UTF-16.
	const blank = " \t\r\n\x00\xef\xbb\xbf\xfe\xff"
	isText := func(c byte) bool { return strings.IndexByte(blank, c) < 0 }
	for _, f := range s.files {
		if f.err == nil && !slices.ContainsFunc(f.data, isText) {
			return true
		}
	}
	return false
}
