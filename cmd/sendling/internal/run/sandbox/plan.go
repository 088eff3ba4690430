// Package sandbox runs a command in Linux namespaces whose only way out is the sockets that were
// made in them for the proxy.
//
// [Open] starts this program again as the namespaces' first process, which calls [Init]. That one
// holds no secret. It makes the sockets and the mounts, starts the command, and reaps.
package sandbox

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Policy says what the command may not do with files. All paths are absolute.
type Policy struct {
	// Hidden are files that it cannot see, now or after they are replaced, and folders that it finds empty.
	Hidden []string
	// ReadOnly are those that it can neither change nor replace.
	ReadOnly []string
	// Sockets are covered if they exist. No socket outside can be connected to, covered or not.
	Sockets []string
	// Needed are folders that it must see.
	Needed []string
}

// Plan is a policy with every link resolved.
type Plan struct {
	Directory string
	// Veils holds, by folder, the names that are left out of it. Such a folder shows the entries
	// that it had at the start, and takes no new ones. A mount on the secret itself would fall
	// off when that is rotated by a rename.
	Veils map[string][]string
	// Annex is nil unless Directory has a veil, and takes new entries all the same.
	Annex *Annex
	// Emptied are the hidden folders.
	Emptied []string
	// Pinned are the folders and links on the way to what is protected, which cannot be renamed.
	Pinned                    []string
	ReadOnly, Covered, Needed []string
	// System are read-only too, but for Directory where that is a usual place for a project.
	System []string
}

// Annex is a folder in the working directory, which the command gets in that one's place, with the
// shown entries mounted in it. What the command adds is then on the right disk, to be moved up at the end.
type Annex struct {
	Name  string
	Shown []string
}

// Resolve makes the plan for a command that starts in the working directory.
func (p Policy) Resolve() (*Plan, error) {
	plan := &Plan{Veils: make(map[string][]string), Needed: p.Needed}
	directory, err := os.Getwd()
	if err == nil {
		plan.Directory, err = filepath.EvalSymlinks(directory)
	}
	if err != nil {
		return nil, err
	}
	mounts, err := readMounts()
	if err != nil {
		return nil, err
	}
	for _, path := range p.Hidden {
		err = errors.Join(err, plan.protect(path, true, mounts))
	}
	for _, path := range p.ReadOnly {
		err = errors.Join(err, plan.protect(path, false, mounts))
	}
	for _, path := range p.Sockets {
		if found, err := trace(path); err == nil && found.info != nil && found.info.Mode().Type() == fs.ModeSocket {
			plan.Covered = append(plan.Covered, found.target)
		}
	}
	plan.addSystem(mounts)
	slices.Sort(plan.Pinned)
	plan.Pinned = slices.Compact(plan.Pinned)
	return plan, errors.Join(err, plan.veilRun())
}

func (p *Plan) protect(path string, hide bool, mounts []mount) error {
	found, err := trace(path)
	if err != nil {
		return fmt.Errorf("cannot protect %s: %w", path, err)
	}
	if found.info != nil && found.info.Mode().IsRegular() && linkCount(found.info) > 1 && hide {
		return fmt.Errorf("%s has another hard link, which cannot be hidden; remove that, or use a copy of the file", path)
	}
	if found.info != nil && isStandardStream(found.info) && (hide || found.info.Mode().IsRegular()) {
		return fmt.Errorf("%s is also the command's standard input, output or error, which would give it access; use another file", path)
	}
	p.Pinned = append(p.Pinned, found.way...)
	if hide && found.target == "/" {
		return fmt.Errorf("%s is the root, without which nothing can run; hide what is below it", path)
	}
	// A folder is not rotated by a rename, so its neighbours need no veil.
	empty := hide && found.info != nil && found.info.IsDir() && volumeVersion(found.target) == ""
	if hide && !empty {
		for _, link := range found.links {
			p.veil(link)
		}
	}
	for _, alias := range aliases(found.target, mounts) {
		switch {
		case empty:
			p.Emptied = append(p.Emptied, alias)
		case hide || found.info == nil:
			// The command must not make what is missing, since we would then read it.
			p.veil(alias)
		default:
			p.ReadOnly = append(p.ReadOnly, alias)
		}
	}
	if hide {
		for _, part := range partsMountedElsewhere(found.target, mounts) {
			if info, err := os.Lstat(part); err == nil && info.IsDir() {
				p.Emptied = append(p.Emptied, part)
			} else {
				p.veil(part)
			}
		}
	}
	return nil
}

func isStandardStream(info fs.FileInfo) bool {
	return slices.ContainsFunc([]*os.File{os.Stdin, os.Stdout, os.Stderr}, func(stream *os.File) bool {
		other, err := stream.Stat()
		return err == nil && os.SameFile(info, other)
	})
}

func (p *Plan) veil(path string) {
	if isRemade(path) {
		return
	}
	folder, name := filepath.Dir(path), filepath.Base(path)
	p.Veils[folder] = append(p.Veils[folder], name)
	if version := volumeVersion(folder); version != "" {
		p.veil(version)
	}
}

// volumeVersion returns the folder at or above path in which a Kubernetes volume keeps one version, or "".
func volumeVersion(path string) string {
	for ; path != filepath.Dir(path); path = filepath.Dir(path) {
		if strings.HasPrefix(filepath.Base(path), "..") {
			return path
		}
	}
	return ""
}

// addSystem covers what the proxy and the system read or run, which root could change even
// without capabilities.
func (p *Plan) addSystem(mounts []mount) {
	for _, path := range []string{"/bin", "/boot", "/etc", "/lib", "/lib32", "/lib64", "/sbin", "/sys", "/usr", "/var/spool"} {
		if info, err := os.Lstat(path); err == nil {
			p.Pinned = append(p.Pinned, path, filepath.Dir(path))
			if info.IsDir() {
				p.System = append(p.System, path)
			}
		}
	}
	for _, m := range mounts {
		if _, err := os.Stat(m.point); err == nil && m.controlsKernel() && !isRemade(m.point) && !within(m.point, "/sys") {
			p.ReadOnly = append(p.ReadOnly, m.point)
		}
	}
}

// veilRun hides the sockets, pipes and secrets of the system's services and container engines.
func (p *Plan) veilRun() error {
	entries, err := os.ReadDir("/run")
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		path := filepath.Join("/run", entry.Name())
		isNeeded := within(p.Directory, path) || slices.ContainsFunc(p.Needed, func(needed string) bool { return within(needed, path) })
		if !isNeeded && entry.Type() != fs.ModeSymlink {
			p.veil(path)
		}
	}
	return err
}

// isRemade reports whether path is in a tree that the command gets a new one of.
func isRemade(path string) bool { return within(path, "/dev") || within(path, "/proc") }

func within(path, folder string) bool {
	return path == folder || strings.HasPrefix(path, strings.TrimSuffix(folder, "/")+"/")
}
