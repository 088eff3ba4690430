//go:build !linux

package listener

import "syscall"

// allowOverlap has nothing to do where a wildcard address does not collide with the others.
func allowOverlap(syscall.RawConn) error { return nil }

// stopListening has nothing to do where only a connected socket can be shut down.
func stopListening(syscall.RawConn) {}
