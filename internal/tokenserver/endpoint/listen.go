package endpoint

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"syscall"
)

// Listen binds the address. It replaces a socket file only if nothing listens on it.
func (e Endpoint) Listen() (net.Listener, error) {
	l, err := e.listen()
	switch {
	case err == nil:
		return l, nil
	case errors.Is(err, syscall.EADDRINUSE):
		return nil, fmt.Errorf("cannot listen on %s: it is in use; stop what is using it, or choose another address", e.Name)
	}
	return nil, fmt.Errorf("cannot listen on %s: %w; choose an address that this user can bind", e.Name, err)
}

func (e Endpoint) listen() (net.Listener, error) {
	if !e.IsUnix() {
		return net.Listen(e.network, e.address)
	}
	if err := os.MkdirAll(filepath.Dir(e.address), 0o755); err != nil {
		return nil, err
	}
	removeIfStale(e.address)
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) { narrowBeforeBind(fd, e.mode) })
	}}
	l, err := config.Listen(context.Background(), e.network, e.address)
	if err != nil {
		return nil, err
	}
	// The umask has had its say until now.
	if err := os.Chmod(e.address, e.mode); err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

func removeIfStale(path string) {
	if info, err := os.Lstat(path); err != nil || info.Mode().Type() != fs.ModeSocket {
		return
	}
	if conn, err := net.Dial("unix", path); err == nil {
		_ = conn.Close()
	} else if errors.Is(err, syscall.ECONNREFUSED) {
		_ = os.Remove(path)
	}
}
