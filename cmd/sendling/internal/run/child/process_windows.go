package child

import (
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"unsafe"

	"golang.org/x/sys/windows"
)

// Process is a command that has started.
type Process interface {
	Wait() (*os.ProcessState, error)
}

// Protect does nothing: on Windows, a process's owner can always grant itself access to it.
func Protect() error { return nil }

// Start starts the command in a job that ends with this process.
func Start(c Command) (Process, error) {
	path, err := c.lookPath()
	if err != nil {
		return nil, err
	}
	if err := joinNewJob(); err != nil {
		return nil, fmt.Errorf("cannot tie the command's life to ours: %w", err)
	}
	process, err := os.StartProcess(path, c.Args, &os.ProcAttr{Env: c.Env, Files: []*os.File{os.Stdin, os.Stdout, os.Stderr}})
	if err != nil {
		return nil, c.explain(err)
	}
	return process, nil
}

// joinNewJob leaves the job's only handle open, for our exit to close.
func joinNewJob() error {
	job, err := windows.CreateJobObject(nil, nil)
	if err != nil {
		return err
	}
	var limits windows.JOBOBJECT_EXTENDED_LIMIT_INFORMATION
	limits.BasicLimitInformation.LimitFlags = windows.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
	_, err = windows.SetInformationJobObject(job, windows.JobObjectExtendedLimitInformation, uintptr(unsafe.Pointer(&limits)), uint32(unsafe.Sizeof(limits)))
	if err != nil {
		return err
	}
	return windows.AssignProcessToJobObject(job, windows.CurrentProcess())
}

// Run starts a command with start, and returns its exit status.
func Run(c Command, start func(Command) (Process, error)) (int, error) {
	// The console tells the command of Ctrl-C itself.
	signal.Notify(make(chan os.Signal, 1), os.Interrupt)
	process, err := start(c)
	if err != nil {
		return 0, err
	}
	state, err := process.Wait()
	if err != nil {
		return 0, err
	}
	return state.ExitCode(), nil
}

// Exit ends this process.
func Exit(status int) { os.Exit(status) }

// StatusAfter returns the status that stands for an end by a signal.
func StatusAfter(s syscall.Signal) int { return 128 + int(s) }
