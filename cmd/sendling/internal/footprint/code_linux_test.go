package footprint

import (
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
)

func TestOnlyWhatTheFileCanRestoreIsDropped(t *testing.T) {
	var smaps strings.Builder
	for i, m := range []struct {
		header          string
		copied, swapped int
	}{
		{"r-xp 00000000 fe:00 7 /bin/a b", 0, 0},
		{"r--p 00001000 fe:00 7 /bin/a b", 0, 0},
		{"r--p 00002000 fe:00 7 /bin/a b", 4, 0},
		{"r--p 00003000 fe:00 7 /bin/a b", 0, 4},
		{"rw-p 00004000 fe:00 7 /bin/a b", 0, 0},
		{"r-xp 00000000 fe:00 8 /lib/libc.so", 0, 0},
		{"r-xp 00000000 fe:01 7 /mnt/other", 0, 0},
		{"r-xp 00000000 00:00 0", 0, 0},
	} {
		fmt.Fprintf(&smaps, "%x-%x %s\nAnonymous:  %d kB\nSwap:  %d kB\nVmFlags: rd\n", i<<12, (i+1)<<12, m.header, m.copied, m.swapped)
	}
	for code, want := range map[uintptr][]uintptr{0x10: {0, 0x1000}, 0x7010: nil, 0x9000: nil} {
		var got []uintptr
		for _, m := range unchangedParts(parseMappings(smaps.String()), code) {
			got = append(got, m.start)
		}
		if !slices.Equal(got, want) {
			t.Errorf("with code at %x, the mappings at %x are dropped, want %x", code, got, want)
		}
	}
}

func TestThisKernelsListIsUnderstood(t *testing.T) {
	releaseCode()
	smaps, err := os.ReadFile("/proc/self/smaps")
	if err != nil {
		t.Skip(err)
	}
	if len(unchangedParts(parseMappings(string(smaps)), reflect.ValueOf(releaseCode).Pointer())) == 0 {
		t.Errorf("the program is not found in:\n%s", smaps)
	}
}
