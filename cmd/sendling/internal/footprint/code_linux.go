package footprint

import (
	"fmt"
	"os"
	"reflect"
	"strings"

	"golang.org/x/sys/unix"
)

// releaseCode unmaps the program's code and constants, and lists them among the first pages for the
// kernel to reclaim. Initialising some hundreds of packages touches most of them once. They stay in
// the page cache, so those that are still needed come back without a read from disk.
func releaseCode() {
	smaps, err := os.ReadFile("/proc/self/smaps")
	if err != nil {
		return
	}
	for _, m := range unchangedParts(parseMappings(string(smaps)), reflect.ValueOf(releaseCode).Pointer()) {
		// Both are only advice, which an old kernel or a sandbox may refuse.
		for _, advice := range [...]uintptr{unix.MADV_COLD, unix.MADV_DONTNEED} {
			_, _, _ = unix.Syscall(unix.SYS_MADVISE, m.start, m.end-m.start, advice)
		}
	}
}

type mapping struct {
	start, end  uintptr
	permissions string
	device      string
	inode       uint64
	// noneCopied and noneSwapped say that every page is still the file's. A loader's
	// relocations and a debugger's breakpoints are in copies, which must not be dropped.
	noneCopied, noneSwapped bool
}

func parseMappings(smaps string) (all []mapping) {
	for line := range strings.Lines(smaps) {
		name, value, _ := strings.Cut(line, " ")
		if !strings.HasSuffix(name, ":") {
			var m mapping
			var offset uint64
			if _, err := fmt.Sscanf(line, "%x-%x %s %x %s %d", &m.start, &m.end, &m.permissions, &offset, &m.device, &m.inode); err != nil {
				return nil
			}
			all = append(all, m)
		} else if len(all) > 0 && strings.TrimSpace(value) == "0 kB" {
			switch m := &all[len(all)-1]; name {
			case "Anonymous:":
				m.noneCopied = true
			case "Swap:":
				m.noneSwapped = true
			}
		}
	}
	return all
}

// unchangedParts returns the read-only mappings of the file that holds code, if they are as it has them.
func unchangedParts(all []mapping, code uintptr) (parts []mapping) {
	var program mapping
	for _, m := range all {
		if m.start <= code && code < m.end {
			program = m
		}
	}
	for _, m := range all {
		isProgram := m.inode != 0 && m.inode == program.inode && m.device == program.device
		if isProgram && (m.permissions == "r-xp" || m.permissions == "r--p") && m.noneCopied && m.noneSwapped {
			parts = append(parts, m)
		}
	}
	return parts
}
