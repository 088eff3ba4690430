package main

import (
	"cmp"
	"context"
	"debug/buildinfo"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strings"
)

// describeSetup names the hardware, the versions and the length of the rounds.
func describeSetup(ctx context.Context, r *rig) string {
	cpus, _ := os.ReadFile("/proc/cpuinfo")
	kernel, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	cores := "cores"
	if strings.Contains(valueOf(string(cpus), "flags"), "hypervisor") {
		cores = "virtual cores"
	}
	parts := []string{
		fmt.Sprintf("%d %s of %s", runtime.NumCPU(), cores, cmp.Or(valueOf(string(cpus), "model name"), runtime.GOARCH)),
		"Linux " + findVersion(string(kernel)),
	}
	if info, err := buildinfo.ReadFile(r.contenders[0].binary); err == nil {
		parts = append(parts, "Go "+findVersion(info.GoVersion))
	}
	for _, c := range r.contenders {
		if c.product == sendling {
			continue
		}
		ask := "-v"
		if c.product == caddy || c.product == traefik {
			ask = "version"
		}
		output, _ := exec.CommandContext(ctx, c.binary, ask).CombinedOutput()
		parts = append(parts, c.name+" "+findVersion(string(output)))
	}
	return fmt.Sprintf("%s; `-rounds %d -duration %v`", strings.Join(parts, ", "), r.rounds, r.duration)
}

func findVersion(text string) string {
	return cmp.Or(regexp.MustCompile(`\d+(\.\d+)+`).FindString(text), "of an unknown version")
}
