//go:build !linux

package socket

import (
	"errors"
	"net"
)

// Splice exists only on Linux.
type Splice struct{}

// NewSplice returns nil, so bytes are copied.
func NewSplice(net.Conn, net.Conn) *Splice { return nil }

// Fill takes nothing.
func (*Splice) Fill() bool { return false }

// Drain fails.
func (*Splice) Drain() (int, error) { return 0, errors.ErrUnsupported }

// Close does nothing.
func (*Splice) Close() {}
