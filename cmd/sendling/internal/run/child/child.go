// Package child runs a command as if there were nothing between it and whoever started us.
package child

import (
	"errors"
	"fmt"
	"io/fs"
	"os/exec"
)

// The exit statuses that are not the command's own, as env and timeout have them.
const (
	StatusFailed    = 125
	StatusCannotRun = 126
	StatusNotFound  = 127
)

// Command is a program to run on our standard input, output and error.
type Command struct {
	Args, Env []string
	// OwnGroup makes it the leader of a process group.
	OwnGroup bool
}

// StartError says why a command could not be started.
type StartError struct {
	Status int
	Text   string
}

func (e *StartError) Error() string { return e.Text }

func (c Command) lookPath() (string, error) {
	path, err := exec.LookPath(c.Args[0])
	if err != nil && !errors.Is(err, exec.ErrDot) {
		return "", c.explain(err)
	}
	return path, nil
}

func (c Command) explain(err error) error {
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return &StartError{StatusNotFound, fmt.Sprintf("cannot run %q: it was not found, or its interpreter was not; check the name and PATH", c.Args[0])}
	}
	for errors.Unwrap(err) != nil {
		err = errors.Unwrap(err)
	}
	return &StartError{StatusCannotRun, fmt.Sprintf("cannot run %q: %v; name an executable file", c.Args[0], err)}
}
