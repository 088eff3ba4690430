package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
)

// process is a server that the benchmark started.
type process struct {
	cmd *exec.Cmd
	// part is the name of its configuration, such as "http". Only Sendling has an admin port.
	part, address, admin, logPath string
	started                       time.Time
	// alive ends when the process has exited.
	alive context.Context
}

func (p *process) start(ctx context.Context) error {
	log, err := os.Create(p.logPath)
	if err != nil {
		return err
	}
	defer log.Close()
	p.cmd.Stdout, p.cmd.Stderr, p.started = log, log, time.Now()
	if err := p.cmd.Start(); err != nil {
		return err
	}
	alive, exited := context.WithCancelCause(context.WithoutCancel(ctx))
	p.alive = alive
	go func() { exited(p.cmd.Wait()) }()
	return nil
}

// await tries until an attempt succeeds, the process exits or its time is up.
func (p *process) await(limit time.Duration, attempt func() error) error {
	for deadline := time.Now().Add(limit); ; {
		err := attempt()
		if err == nil {
			return nil
		}
		select {
		case <-p.alive.Done():
			return fmt.Errorf("%v exited%s", p.cmd.Args, p.logTail())
		case <-time.After(time.Millisecond):
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("%v is not ready after %v: %w%s", p.cmd.Args, limit, err, p.logTail())
		}
	}
}

func (p *process) listens() error {
	conn, err := net.Dial("tcp", p.address)
	if err != nil {
		return err
	}
	return conn.Close()
}

// logTail returns the end of the process's output, to follow an error.
func (p *process) logTail() string {
	text, _ := os.ReadFile(p.logPath)
	if len(text) == 0 {
		return ""
	}
	return "\n" + strings.TrimSpace(string(text[max(len(text)-2000, 0):]))
}

func (p *process) stop() {
	_ = p.cmd.Process.Kill()
	<-p.alive.Done()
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

// memory is in MiB. The part of resident that is not anonymous is mostly the binary, which processes share.
type memory struct{ resident, anonymous, peak float64 }

func (p *process) memory() (memory, error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.cmd.Process.Pid))
	if err != nil {
		return memory{}, err
	}
	return parseMemory(string(status))
}

func parseMemory(status string) (m memory, err error) {
	mebibytes := func(field string) (kib float64) {
		if _, scanErr := fmt.Sscanf(valueOf(status, field), "%f kB", &kib); scanErr != nil {
			err = cmp.Or(err, errors.New("the kernel reports no "+field))
		}
		return kib / 1024
	}
	m = memory{resident: mebibytes("VmRSS"), anonymous: mebibytes("RssAnon"), peak: mebibytes("VmHWM")}
	return m, err
}

// valueOf reads the first "name: value" line of a file in /proc.
func valueOf(text, name string) string {
	for line := range strings.Lines(text) {
		if key, value, _ := strings.Cut(line, ":"); strings.TrimSpace(key) == name {
			return strings.TrimSpace(value)
		}
	}
	return ""
}
