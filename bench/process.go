package main

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"time"
)

// process is a server that the benchmark started.
type process struct {
	cmd    *exec.Cmd
	exited chan struct{}
}

func pinned(ctx context.Context, core string, command []string) *exec.Cmd {
	return exec.CommandContext(ctx, "taskset", append([]string{"-c", core}, command...)...)
}

// startServer returns once address takes connections.
func startServer(cmd *exec.Cmd, dir, address string) (*process, error) {
	cmd.Dir, cmd.Stderr = dir, os.Stderr
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	p := &process{cmd: cmd, exited: make(chan struct{})}
	go func() {
		_ = cmd.Wait()
		close(p.exited)
	}()
	timeout := time.After(10 * time.Second)
	for {
		if conn, err := net.Dial("tcp", address); err == nil {
			return p, conn.Close()
		}
		select {
		case <-time.After(10 * time.Millisecond):
		case <-p.exited:
			return nil, fmt.Errorf("%v exited at once", cmd.Args)
		case <-timeout:
			p.stop()
			return nil, fmt.Errorf("%v did not listen on %s", cmd.Args, address)
		}
	}
}

func (p *process) stop() {
	_ = p.cmd.Process.Kill()
	<-p.exited
}

// cpuTime is the time that all of the process's threads have spent on a core, in the kernel or not.
func (p *process) cpuTime() (total time.Duration, err error) {
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", p.cmd.Process.Pid))
	for _, thread := range threads {
		text, err := os.ReadFile(thread)
		if err != nil {
			return 0, err
		}
		var nanoseconds int64
		if _, err := fmt.Sscan(string(text), &nanoseconds); err != nil {
			return 0, fmt.Errorf("%s: %w", thread, err)
		}
		total += time.Duration(nanoseconds)
	}
	if total == 0 {
		return 0, fmt.Errorf("the kernel reports no CPU time for %v", p.cmd.Args)
	}
	return total, nil
}

func (p *process) peakMiB() (float64, error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.cmd.Process.Pid))
	kib := numbers(`VmHWM:\s+(\d+) kB`, string(status))
	if kib == nil {
		return 0, fmt.Errorf("the kernel reports no peak memory for %v: %w", p.cmd.Args, err)
	}
	return float64(kib[0]) / 1024, nil
}
