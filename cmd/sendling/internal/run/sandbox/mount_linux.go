package sandbox

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// mount gives this namespace the command's view of the files.
func (p *Plan) mount() error {
	for _, next := range []struct {
		what string
		do   func() error
	}{
		{"detach the mounts from the host's", func() error { return unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "") }},
		{"mount /proc", mountProc},
		{"mount /dev", p.mountDev},
		{"make files read-only", p.mountReadOnly},
		{"hide files", p.mountVeils},
		{"hide folders", p.mountEmptied},
	} {
		if err := next.do(); err != nil {
			return step(next.what, err)
		}
	}
	return nil
}

// mountProc leaves only the processes' own files writable, as root needs no capability for the rest.
func mountProc() error {
	if err := unix.Mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""); err != nil {
		return err
	}
	// In a user namespace of its own, the command would have capabilities again, and mounts without our pins.
	if err := os.WriteFile("/proc/sys/user/max_user_namespaces", []byte("0"), 0); err != nil {
		return err
	}
	entries, err := os.ReadDir("/proc")
	for _, entry := range entries {
		if entry.Type() != fs.ModeSymlink && strings.Trim(entry.Name(), "0123456789") != "" {
			err = cmp.Or(err, makeReadOnly("/proc/"+entry.Name()))
		}
	}
	return err
}

// mountDev leaves out disks, which hold the hidden files, and other people's terminals.
func (p *Plan) mountDev() error {
	sources := make(map[string]string)
	for _, name := range []string{"null", "zero", "full", "random", "urandom", "tty"} {
		sources[name] = "/dev/" + name
	}
	for fd := range 3 {
		// ttyname must find the terminal somewhere.
		if path, _ := os.Readlink(fmt.Sprint("/proc/self/fd/", fd)); strings.HasPrefix(path, "/dev/pts/") {
			sources["console"] = path
		}
	}
	devices := make(map[string]int)
	for name, path := range sources {
		tree, err := cloneTree(unix.AT_FDCWD, path)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return err
		}
		defer unix.Close(tree)
		devices[name] = tree
	}
	err := cmp.Or(setAttributes("/", unix.MountAttr{Attr_set: unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_NOSUID}), p.pin())
	if err := cmp.Or(err, unix.Mount("tmpfs", "/dev", "tmpfs", unix.MS_NOSUID, "mode=755")); err != nil {
		return err
	}
	for name, tree := range devices {
		err = cmp.Or(err, os.WriteFile("/dev/"+name, nil, 0o600), attach(tree, unix.AT_FDCWD, "/dev/"+name))
	}
	for name, target := range map[string]string{
		"fd": "/proc/self/fd", "stdin": "/proc/self/fd/0", "stdout": "/proc/self/fd/1", "stderr": "/proc/self/fd/2", "ptmx": "pts/ptmx",
	} {
		err = cmp.Or(err, os.Symlink(target, "/dev/"+name))
	}
	return cmp.Or(err, os.Mkdir("/dev/shm", 0o700), os.Mkdir("/dev/pts", 0o755),
		unix.Mount("devpts", "/dev/pts", "devpts", unix.MS_NOSUID|unix.MS_NOEXEC, "newinstance,ptmxmode=666,mode=620"))
}

// pin makes mount points of the pinned paths, since those cannot be renamed or removed. It does
// so in a copy of the tree, which the new /dev then covers: in the tree that the command uses,
// each would be a border that no rename could cross.
func (p *Plan) pin() error {
	const copied, folder, file = "/dev/root", "/dev/folder", "/dev/file"
	root, err := cloneTree(unix.AT_FDCWD, "/")
	if err != nil {
		return err
	}
	defer unix.Close(root)
	if err := unix.Mount("tmpfs", "/dev", "tmpfs", 0, ""); err != nil {
		return err
	}
	err = cmp.Or(os.Mkdir(copied, 0o700), os.Mkdir(folder, 0o700), os.WriteFile(file, nil, 0o600), attach(root, unix.AT_FDCWD, copied))
	// Each is covered after what is below it.
	for _, path := range slices.Backward(p.Pinned) {
		if err != nil || path == "/" || isRemade(path) {
			continue
		}
		if info, _ := os.Lstat(path); info != nil && info.IsDir() {
			err = bind(folder, copied+path)
		} else {
			err = bind(file, copied+path)
		}
	}
	return err
}

func (p *Plan) mountReadOnly() error {
	// A project in /usr/src stays as writable as it was.
	if isProjectFolder(p.Directory) {
		project, err := cloneTree(unix.AT_FDCWD, p.Directory)
		if err != nil {
			return err
		}
		defer unix.Close(project)
		if err := cmp.Or(makeReadOnly(p.System...), attach(project, unix.AT_FDCWD, p.Directory)); err != nil {
			return err
		}
	} else if err := makeReadOnly(p.System...); err != nil {
		return err
	}
	for _, socket := range p.Covered {
		if err := bind("/dev/null", socket); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return makeReadOnly(slices.DeleteFunc(p.ReadOnly, isRemade)...)
}

func isProjectFolder(path string) bool {
	return slices.ContainsFunc([]string{"/usr/src", "/usr/local/src", "/usr/app", "/usr/home"}, func(folder string) bool { return within(path, folder) })
}

func (p *Plan) mountVeils() error {
	for _, folder := range slices.Sorted(maps.Keys(p.Veils)) {
		original, err := os.Open(folder)
		if errors.Is(err, fs.ErrNotExist) {
			continue // It is within what is hidden already.
		} else if err != nil {
			return err
		}
		if err := errors.Join(p.mountVeil(original), original.Close()); err != nil {
			return fmt.Errorf("%s: %w", folder, err)
		}
	}
	return nil
}

func (p *Plan) mountEmptied() error {
	for _, folder := range slices.DeleteFunc(p.Emptied, isRemade) {
		if err := unix.Mount("tmpfs", folder, "tmpfs", unix.MS_RDONLY, "mode=755"); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return pathError("mount", folder, err)
		}
	}
	return nil
}

// mountVeil covers a folder with the annex or a read-only one, in which each entry but the hidden is mounted.
func (p *Plan) mountVeil(original *os.File) error {
	entries, err := original.ReadDir(0)
	if err != nil {
		return err
	}
	entries = shown(entries, p.Veils[original.Name()])
	var cover int
	isAnnex := p.Annex != nil && original.Name() == p.Directory
	if isAnnex {
		entries = slices.DeleteFunc(entries, func(entry fs.DirEntry) bool {
			_, listed := slices.BinarySearch(p.Annex.Shown, entry.Name())
			return !listed
		})
		cover, err = cloneTree(int(original.Fd()), p.Annex.Name)
	} else {
		cover, err = newTmpfs()
	}
	if err != nil {
		return err
	}
	defer unix.Close(cover)
	if err := attach(cover, unix.AT_FDCWD, original.Name()); err != nil {
		return err
	}
	for _, entry := range entries {
		if err := showEntry(int(original.Fd()), cover, entry); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	if isAnnex {
		return nil
	}
	if err := unix.MountSetattr(cover, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}); err != nil || original.Name() != "/" {
		return err
	}
	// A mount on the root is not seen until it is made the root.
	return cmp.Or(unix.Fchdir(cover), unix.Chroot("."))
}

// shown returns the entries that a veil lets through.
func shown(entries []fs.DirEntry, hidden []string) []fs.DirEntry {
	// A Kubernetes volume may have two versions just now.
	isVolume := slices.ContainsFunc(hidden, func(name string) bool { return strings.HasPrefix(name, "..") })
	return slices.DeleteFunc(entries, func(entry fs.DirEntry) bool {
		name := entry.Name()
		return slices.Contains(hidden, name) || strings.HasPrefix(name, annexPrefix) || isVolume && entry.IsDir() && strings.HasPrefix(name, "..")
	})
}

// showEntry mounts a link too, which could otherwise be replaced in the annex alone.
func showEntry(from, to int, entry fs.DirEntry) error {
	name := entry.Name()
	tree, err := cloneTree(from, name)
	if err != nil {
		return err
	}
	defer unix.Close(tree)
	// A listing tells the type of the mount point.
	switch entry.Type() {
	case fs.ModeDir:
		err = unix.Mkdirat(to, name, 0o700)
	case fs.ModeSymlink:
		err = unix.Symlinkat(name, to, name)
	default:
		err = unix.Mknodat(to, name, unix.S_IFREG|0o600, 0)
	}
	return cmp.Or(err, attach(tree, to, name))
}

func newTmpfs() (int, error) {
	config, err := unix.Fsopen("tmpfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return 0, err
	}
	defer unix.Close(config)
	if err := cmp.Or(unix.FsconfigSetString(config, "mode", "755"), unix.FsconfigCreate(config)); err != nil {
		return 0, err
	}
	return unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_NODEV|unix.MOUNT_ATTR_NOSUID)
}

func makeReadOnly(paths ...string) error {
	for _, path := range paths {
		if path != "/" {
			if err := bind(path, path); err != nil {
				return err
			}
		}
		if err := setAttributes(path, unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}); err != nil {
			return err
		}
	}
	return nil
}

func setAttributes(path string, attributes unix.MountAttr) error {
	return pathError("mount_setattr", path, unix.MountSetattr(unix.AT_FDCWD, path, unix.AT_RECURSIVE, &attributes))
}

// bind follows no link at the end of either path.
func bind(from, to string) error {
	tree, err := cloneTree(unix.AT_FDCWD, from)
	if err != nil {
		return err
	}
	defer unix.Close(tree)
	return attach(tree, unix.AT_FDCWD, to)
}

func cloneTree(folder int, path string) (int, error) {
	tree, err := unix.OpenTree(folder, path, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_RECURSIVE|unix.AT_SYMLINK_NOFOLLOW|unix.AT_NO_AUTOMOUNT)
	return tree, pathError("open_tree", path, err)
}

func attach(tree, folder int, path string) error {
	return pathError("move_mount", path, unix.MoveMount(tree, "", folder, path, unix.MOVE_MOUNT_F_EMPTY_PATH))
}

func pathError(operation, path string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: operation, Path: filepath.Clean(path), Err: err}
}
