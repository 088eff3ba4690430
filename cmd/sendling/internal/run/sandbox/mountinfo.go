package sandbox

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// mount shows the folder root of a device at point.
type mount struct{ device, root, point, filesystem string }

func readMounts() (mounts []mount, err error) {
	text, err := os.ReadFile("/proc/self/mountinfo")
	unescape := strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`).Replace
	for line := range strings.Lines(string(text)) {
		before, after, _ := strings.Cut(line, " - ")
		filesystem, _, _ := strings.Cut(after, " ")
		if fields := strings.Split(before, " "); len(fields) > 4 {
			mounts = append(mounts, mount{fields[2], unescape(fields[3]), unescape(fields[4]), filesystem})
		}
	}
	return mounts, err
}

func (m mount) controlsKernel() bool {
	return slices.Contains([]string{"proc", "sysfs", "cgroup", "cgroup2", "debugfs", "tracefs", "securityfs", "configfs", "binfmt_misc", "bpf"}, m.filesystem)
}

// locate returns the device of a path without links, and the path within that.
func locate(path string, mounts []mount) (device, onDevice string) {
	var home mount
	for _, m := range mounts {
		if within(path, m.point) && len(m.point) >= len(home.point) {
			home = m
		}
	}
	return home.device, filepath.Join(home.root, strings.TrimPrefix(path, home.point))
}

// partsMountedElsewhere returns the bind mounts of what is below a folder.
func partsMountedElsewhere(folder string, mounts []mount) (points []string) {
	device, onDevice := locate(folder, mounts)
	for _, m := range mounts {
		if m.device == device && m.root != onDevice && within(m.root, onDevice) &&
			sameFile(m.point, filepath.Join(folder, strings.TrimPrefix(m.root, onDevice))) {
			points = append(points, m.point)
		}
	}
	return points
}

// aliases returns a path without links, and every other at which a bind mount shows the same entry.
func aliases(path string, mounts []mount) []string {
	all := []string{path}
	device, onDevice := locate(path, mounts)
	for _, m := range mounts {
		if m.device != device || !within(onDevice, m.root) {
			continue
		}
		alias := filepath.Join(m.point, strings.TrimPrefix(onDevice, m.root))
		// Another mount may cover it. For a file that is yet to come, its folder tells.
		if !slices.Contains(all, alias) && (sameFile(alias, path) || sameFile(filepath.Dir(alias), filepath.Dir(path))) {
			all = append(all, alias)
		}
	}
	return all
}

func sameFile(a, b string) bool {
	first, errFirst := os.Lstat(a)
	second, errSecond := os.Lstat(b)
	return errFirst == nil && errSecond == nil && os.SameFile(first, second)
}
