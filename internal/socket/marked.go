package socket

import (
	"encoding/binary"
	"net"
)

// Linux's SOL_SOCKET and SO_MARK, as configuration writes them.
const (
	MarkLevel = 1
	MarkName  = 36
)

// MarkedDialer returns a dialer that puts a [Mark] on its sockets, and on those that look up its names.
func MarkedDialer(mark uint32) *net.Dialer {
	if mark == 0 {
		return new(net.Dialer)
	}
	// Only Go's own resolver lets us at its sockets.
	queries := &net.Dialer{Control: Mark(mark)}
	return &net.Dialer{Control: Mark(mark), Resolver: &net.Resolver{PreferGo: true, Dial: queries.DialContext}}
}

// MarkAmong returns the packet mark that options set, or zero.
func MarkAmong(options []Option) (mark uint32) {
	for _, o := range options {
		if CanRedirect && o.Level == MarkLevel && o.Name == MarkName && len(o.Value) == 4 {
			mark = binary.NativeEndian.Uint32([]byte(o.Value))
		}
	}
	return mark
}
