//go:build unix

package child

import (
	"errors"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// interrupted is the status after SIGINT, until [Exit] has it.
const interrupted = -1

// Catch sends c the signals that are passed on. One that we were told to ignore, as by nohup,
// stays ignored for the command too.
func Catch(c chan<- os.Signal) {
	for _, s := range []os.Signal{
		syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGALRM, syscall.SIGABRT,
		syscall.SIGWINCH, syscall.SIGTSTP, syscall.SIGTTIN, syscall.SIGTTOU, syscall.SIGCONT, syscall.SIGPIPE,
	} {
		if !signal.Ignored(s) {
			signal.Notify(c, s)
		}
	}
}

// Run starts a command with start, passes signals on to it, and returns its exit status.
//
// On a terminal the command stays in our process group, so that the shell sees one job, and
// pipelines and scripts keep their share of the terminal. Elsewhere it gets a group of its own,
// so that a signal to ours reaches it only once.
func Run(c Command, start func(Command) (Process, error)) (int, error) {
	tty := openTerminal()
	defer tty.release()
	signals := make(chan os.Signal, 32)
	Catch(signals)
	c.OwnGroup = tty == nil
	process, err := start(c)
	if err != nil {
		return 0, err
	}
	var forwarding sync.WaitGroup
	ended := make(chan struct{})
	defer forwarding.Wait()
	defer close(ended)
	forwarding.Go(func() {
		for {
			select {
			case s := <-signals:
				forward(process, s.(syscall.Signal), tty)
			case <-ended:
				return
			}
		}
	})
	for {
		switch status, err := process.Wait(); {
		case err != nil:
			return 0, err
		case status.Exited():
			return status.ExitStatus(), nil
		case status.Signaled():
			return StatusAfter(status.Signal()), nil
		case stopsTheJob(status.StopSignal(), tty):
			// The shell waits for us, not for the command.
			_ = syscall.Kill(os.Getpid(), syscall.SIGSTOP)
		}
	}
}

// Exit ends this process. A shell goes on with its script unless an interrupt ends us as it did the command.
func Exit(status int) {
	if status == interrupted {
		signal.Reset(syscall.SIGINT)
		_ = syscall.Kill(os.Getpid(), syscall.SIGINT)
		// Another thread may take the signal. We outlive this only if it is ignored.
		time.Sleep(time.Second)
		status = 128 + int(syscall.SIGINT)
	}
	os.Exit(status)
}

// StatusAfter returns the status that stands for an end by a signal.
func StatusAfter(s syscall.Signal) int {
	if s == syscall.SIGINT {
		return interrupted
	}
	return 128 + int(s)
}

func stopsTheJob(s syscall.Signal, tty *terminal) bool {
	switch s {
	case syscall.SIGSTOP:
		// Elsewhere it is from another process, which would wake the command and not us.
		return tty.inForeground()
	case syscall.SIGTTIN, syscall.SIGTTOU:
		// In the foreground, it is news from before the job was continued.
		return !tty.inForeground()
	}
	return true
}

func forward(process Process, s syscall.Signal, tty *terminal) {
	switch s {
	case syscall.SIGPIPE:
		// It is about a write of ours.
	case syscall.SIGTTIN, syscall.SIGTTOU:
		if tty == nil {
			process.Signal(s, false)
		}
	case syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTSTP, syscall.SIGCONT, syscall.SIGWINCH:
		// The terminal and the shell send these to the whole foreground group.
		if !tty.inForeground() {
			process.Signal(s, tty == nil)
		}
	default:
		process.Signal(s, false)
	}
}

// terminal is the controlling terminal. It is nil if there is none.
type terminal struct {
	fd            int
	wasForeground bool
}

func openTerminal() *terminal {
	fd, err := unix.Open("/dev/tty", unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil
	}
	t := &terminal{fd: fd}
	t.wasForeground = t.inForeground()
	return t
}

func (t *terminal) foreground() int {
	group, _ := unix.IoctlGetInt(t.fd, unix.TIOCGPGRP)
	return group
}

func (t *terminal) inForeground() bool { return t != nil && t.foreground() == syscall.Getpgrp() }

// release takes the terminal back from a group that is gone. A shell in a PID namespace cannot
// name our group, and so cannot hand it back.
func (t *terminal) release() {
	if t == nil {
		return
	}
	// From here on, our own last words must not stop us.
	signal.Ignore(syscall.SIGTTOU)
	if group := t.foreground(); t.wasForeground && group > 0 && errors.Is(syscall.Kill(-group, 0), syscall.ESRCH) {
		_ = unix.IoctlSetPointerInt(t.fd, unix.TIOCSPGRP, syscall.Getpgrp())
	}
	_ = unix.Close(t.fd)
}
