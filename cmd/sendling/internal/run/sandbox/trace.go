package sandbox

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// mostLinks is the kernel's limit for one path.
const mostLinks = 40

// traced is how a path resolves.
type traced struct {
	// target has no link in it. If info is nil, it is the first part of the path that is missing.
	target string
	info   fs.FileInfo
	// way holds every folder and link that was passed, and links those links that stand for the target itself.
	way, links []string
}

func trace(path string) (found traced, err error) {
	found.target = "/"
	rest := strings.Split(strings.TrimRight(path, "/"), "/")
	for followed := 0; len(rest) > 0; {
		found.target, rest = filepath.Join(found.target, rest[0]), rest[1:]
		if found.info, err = os.Lstat(found.target); errors.Is(err, fs.ErrNotExist) {
			return found, nil
		} else if err != nil {
			return found, err
		}
		if found.info.Mode().Type() != fs.ModeSymlink {
			if len(rest) > 0 {
				found.way = append(found.way, found.target)
			}
			continue
		}
		if followed++; followed > mostLinks {
			return found, errors.New("its links form a loop")
		}
		destination, err := os.Readlink(found.target)
		if err != nil {
			return found, err
		}
		found.way = append(found.way, found.target)
		if len(rest) == 0 {
			found.links = append(found.links, found.target)
		}
		if found.target = filepath.Dir(found.target); filepath.IsAbs(destination) {
			found.target = "/"
		}
		rest = append(strings.Split(strings.TrimRight(destination, "/"), "/"), rest...)
	}
	return found, nil
}
