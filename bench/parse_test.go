package main

import (
	"slices"
	"testing"
)

func TestParseMemory(t *testing.T) {
	const status = "Name:\tsendling\nVmHWM:\t   51200 kB\nVmRSS:\t   40960 kB\n"
	if got, err := parseMemory(status + "RssAnon:\t     512 kB\n"); err != nil || got != (memory{resident: 40, anonymous: 0.5, peak: 50}) {
		t.Errorf("got %+v, %v", got, err)
	}
	if _, err := parseMemory(status); err == nil {
		t.Error("a missing field passed for zero")
	}
}

func TestDescribeSyscalls(t *testing.T) {
	got := describeSyscalls(`a warning
4500,,raw_syscalls:sys_enter,1000,100.00,,
2000,,syscalls:sys_enter_read,1000,100.00,,
1,,syscalls:sys_enter_futex,1000,100.00,,
<not counted>,,syscalls:sys_enter_write,0,100.00,,
`, 1000)
	if want := "4.50 system calls, 2.00 read"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestParseMilliseconds(t *testing.T) {
	got := parseMilliseconds("BenchmarkStart \t 1\t  12500000 ns/op\n--- BENCH: BenchmarkStart\n  log.go:12: ready\nBenchmarkStart \t 1\t 750000 ns/op\nPASS\n")
	if want := []float64{12.5, 0.75}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestFindVersion(t *testing.T) {
	for text, want := range map[string]string{
		"HAProxy version 2.6.12-1+deb12u4 2026/10/17": "2.6.12",
		"nginx version: nginx/1.22.1":                 "1.22.1",
		"unknown flag":                                "of an unknown version",
	} {
		if got := findVersion(text); got != want {
			t.Errorf("findVersion(%q) = %q, want %q", text, got, want)
		}
	}
}
