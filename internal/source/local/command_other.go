//go:build !unix

package local

import "os/exec"

// cancelAsGroup does nothing where there are no process groups, so only the program itself is ended.
func cancelAsGroup(*exec.Cmd) {}
