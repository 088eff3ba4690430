//go:build !linux

package listener

import "syscall"

// allowOverlap has nothing to do where a wildcard address does not collide with the others.
func allowOverlap(syscall.RawConn) error { return nil }
