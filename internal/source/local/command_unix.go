//go:build unix

package local

import (
	"errors"
	"os"
	"os/exec"
	"syscall"
)

// cancelAsGroup makes cancelling cmd end whatever it has started too.
func cancelAsGroup(cmd *exec.Cmd) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error {
		err := syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
		if errors.Is(err, syscall.ESRCH) {
			return os.ErrProcessDone
		}
		return err
	}
}
