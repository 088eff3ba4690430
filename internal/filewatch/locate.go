package filewatch

import (
	"os"
	"path/filepath"
	"strings"
)

// places are where a change to some files would show.
type places struct {
	// entries are the paths, free of links, of the files and of each link on the way to them.
	entries map[string]bool
	// directories are to be watched. In those that map to true, any new entry counts.
	directories map[string]bool
}

func locate(snapshot *Snapshot, directories []string) places {
	p := places{entries: make(map[string]bool), directories: make(map[string]bool)}
	for name, f := range snapshot.files {
		if !f.stream {
			p.trace(name)
		}
	}
	for _, name := range directories {
		if resolved, ok := p.trace(name); ok {
			p.directories[resolved] = true
		}
	}
	return p
}

// trace resolves name one element at a time, and notes each link, and the last entry or
// the first that is missing. Kubernetes swaps a link called ..data, which no configured path names.
func (p places) trace(name string) (resolved string, ok bool) {
	const separator, maxLinks = string(filepath.Separator), 40
	if !filepath.IsAbs(name) {
		workDir, err := os.Getwd()
		if err != nil {
			return "", false
		}
		name = workDir + separator + name
	}
	resolved = separator
	for links, rest := 0, name; rest != "" && links < maxLinks; {
		var element string
		element, rest, _ = strings.Cut(rest, separator)
		entry := filepath.Join(resolved, element)
		link, err := os.Readlink(entry)
		switch {
		case os.IsNotExist(err):
			p.note(entry)
			return "", false
		case err != nil:
			resolved = entry
		default:
			p.note(entry)
			if filepath.IsAbs(link) {
				resolved = separator
			}
			links, rest = links+1, link+separator+rest
		}
	}
	p.note(resolved)
	return resolved, true
}

func (p places) note(entry string) {
	p.entries[entry] = true
	directory := filepath.Dir(entry)
	if _, ok := p.directories[directory]; !ok {
		p.directories[directory] = false
	}
}
