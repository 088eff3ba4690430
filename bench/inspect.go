package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/sendling/sendling/bench/internal/report"
)

const profileSeconds = 5

// workload loads an entrant for a while, and returns the units of work that were done.
type workload func(time.Duration) (float64, error)

// inspect does what would disturb the rounds, after them.
func inspect(ctx context.Context, r *rig, row string, e *entrant, work workload) error {
	if r.syscalls {
		r.progress.show("counting the system calls of %s", e.Name)
		counts, err := countSyscalls(ctx, e, work, r.duration)
		if err != nil {
			return err
		}
		e.Note = counts
	}
	if r.profiles == "" || e.Role != report.Subject {
		return nil
	}
	r.progress.show("profiling %s", e.Name)
	prefix := filepath.Join(r.profiles, row)
	if len(r.binaries) > 1 {
		prefix += "." + e.Name
	}
	err := saveProfiles(ctx, e, work, "profile", prefix, ".cpu.pprof")
	if err == nil && r.cores > 1 {
		err = saveProfiles(ctx, e, work, "mutex", prefix, ".mutex.pprof")
	}
	return err
}

func saveProfiles(ctx context.Context, e *entrant, work workload, page, prefix, suffix string) error {
	if err := os.MkdirAll(filepath.Dir(prefix), 0o755); err != nil {
		return err
	}
	saved := make(chan error)
	for _, p := range e.processes {
		go func() {
			profile, err := p.adminPage(ctx, fmt.Sprintf("/debug/pprof/%s?seconds=%d", page, profileSeconds))
			if err == nil {
				err = os.WriteFile(prefix+"."+p.part+suffix, profile, 0o644)
			}
			saved <- err
		}()
	}
	_, err := work(profileSeconds * time.Second)
	for range e.processes {
		err = errors.Join(err, <-saved)
	}
	return err
}

func (p *process) adminPage(ctx context.Context, path string) ([]byte, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+p.admin+path, nil)
	if err != nil {
		return nil, err
	}
	resp, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("the admin port answers %s with %s", path, resp.Status)
	}
	return io.ReadAll(resp.Body)
}

// countSyscalls uses perf. /proc/PID/io leaves out send and recv, and strace slows a proxy into larger batches.
func countSyscalls(ctx context.Context, e *entrant, work workload, duration time.Duration) (string, error) {
	events := "raw_syscalls:sys_enter"
	for _, call := range []string{"read", "recvfrom", "write", "writev", "sendto", "splice", "epoll_wait", "epoll_pwait", "epoll_ctl", "futex", "nanosleep"} {
		events += ",syscalls:sys_enter_" + call
	}
	var ids []string
	for _, p := range e.processes {
		ids = append(ids, strconv.Itoa(p.cmd.Process.Pid))
	}
	// Perf counts for as long as cat runs, and an echo shows that it has begun.
	perf := exec.CommandContext(ctx, "perf", "stat", "-x", ",", "-e", events, "-p", strings.Join(ids, ","), "--", "cat")
	var output bytes.Buffer
	perf.Stderr = &output
	in, errIn := perf.StdinPipe()
	echo, errOut := perf.StdoutPipe()
	if err := errors.Join(errIn, errOut, perf.Start()); err != nil {
		return "", fmt.Errorf("-syscalls needs perf: %w", err)
	}
	_, _ = in.Write([]byte{'\n'})
	_, _ = echo.Read(make([]byte, 1))
	done, errWork := work(duration)
	_ = in.Close()
	if err := perf.Wait(); err != nil {
		return "", fmt.Errorf("perf, which may need root: %w\n%s", err, &output)
	}
	return describeSyscalls(output.String(), done), errWork
}

// describeSyscalls reads perf's CSV, and leaves out the calls that are rare.
func describeSyscalls(csv string, work float64) string {
	var parts []string
	for line := range strings.Lines(csv) {
		fields := strings.Split(line, ",")
		if count, err := strconv.ParseFloat(fields[0], 64); err == nil && len(fields) > 2 && count/work >= 0.005 {
			name, found := strings.CutPrefix(fields[2], "syscalls:sys_enter_")
			if !found {
				name = "system calls"
			}
			parts = append(parts, fmt.Sprintf("%.2f %s", count/work, name))
		}
	}
	return strings.Join(parts, ", ")
}
