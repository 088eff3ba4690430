//go:build unix

package child

import (
	"errors"
	"syscall"
)

// Process is a command that has started.
type Process interface {
	// Signal sends a signal to the process, or to the group that it leads.
	Signal(signal syscall.Signal, toGroup bool)
	// Wait returns when the process next stops, or ends.
	Wait() (syscall.WaitStatus, error)
}

// Local is a child of this process.
type Local struct {
	pid int
	// ReapsOrphans makes Wait collect every other child too, as a namespace's first process must.
	ReapsOrphans bool
}

// Start starts the command. The goroutine must stay locked to its thread until the command has
// ended, since Linux takes the end of that thread for the parent's death.
func Start(c Command) (Process, error) { return StartLocal(c) }

// StartLocal is [Start] with the process's own type.
func StartLocal(c Command) (*Local, error) {
	path, err := c.lookPath()
	if err != nil {
		return nil, err
	}
	attributes := &syscall.SysProcAttr{Setpgid: c.OwnGroup}
	dieWithParent(attributes)
	pid, err := syscall.ForkExec(path, c.Args, &syscall.ProcAttr{Env: c.Env, Files: []uintptr{0, 1, 2}, Sys: attributes})
	if err != nil {
		return nil, c.explain(err)
	}
	return &Local{pid: pid}, nil
}

// Signal implements [Process].
func (l *Local) Signal(signal syscall.Signal, toGroup bool) {
	pid := l.pid
	if toGroup {
		pid = -pid
	}
	_ = syscall.Kill(pid, signal) // It may have ended just now.
}

// Wait implements [Process].
func (l *Local) Wait() (status syscall.WaitStatus, _ error) {
	awaited := l.pid
	if l.ReapsOrphans {
		awaited = -1
	}
	for {
		pid, err := syscall.Wait4(awaited, &status, syscall.WUNTRACED, nil)
		if pid == l.pid || err != nil && !errors.Is(err, syscall.EINTR) {
			return status, err
		}
	}
}
