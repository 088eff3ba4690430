package socket

import (
	"encoding/binary"
	"syscall"
)

// Option is the arguments of setsockopt.
type Option struct {
	Level, Name int
	// Value is the bytes as the kernel reads them.
	Value string
}

// IntOption returns an option whose value is a C int.
func IntOption(level, name int, value int32) Option {
	return Option{level, name, string(binary.NativeEndian.AppendUint32(nil, uint32(value)))}
}

// Set sets the option on a socket.
func (o Option) Set(raw syscall.RawConn) error { return control(raw, o.set) }
