//go:build !linux

package sandbox

import (
	"errors"
	"io/fs"
	"net"

	"github.com/sendling/sendling/cmd/sendling/internal/run/child"
)

var errNotLinux = errors.New("--isolate needs Linux; run in a Linux container or virtual machine, or leave it out")

// Sandbox exists only on Linux.
type Sandbox struct{}

// Open fails.
func Open([]string) (*Sandbox, error) { return nil, errNotLinux }

// Init fails.
func Init() error { return errNotLinux }

// Listen fails.
func (*Sandbox) Listen(_, _ string) (net.Listener, error) { return nil, errNotLinux }

// Start fails.
func (*Sandbox) Start(*Plan, child.Command) (child.Process, error) { return nil, errNotLinux }

// Close does nothing.
func (*Sandbox) Close() error { return nil }

// OpenAnnex does nothing.
func (*Sandbox) OpenAnnex(*Plan) {}

func linkCount(fs.FileInfo) uint64 { return 1 }
