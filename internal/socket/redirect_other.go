//go:build !linux

package socket

import (
	"errors"
	"fmt"
	"net/netip"
)

// CanRedirect reports whether this system has [OriginalDestination], [Mark], [Transparent] and [FreeBind].
const CanRedirect = false

func trackedDestination(uintptr, bool) (netip.AddrPort, error) {
	return netip.AddrPort{}, fmt.Errorf("only Linux has SO_ORIGINAL_DST: %w", errors.ErrUnsupported)
}

func setMark(uintptr, uint32) error {
	return fmt.Errorf("only Linux has SO_MARK: %w", errors.ErrUnsupported)
}

// Transparent returns an option that cannot be set.
func Transparent() Option { return Option{} }

// FreeBind returns an option that cannot be set.
func FreeBind() Option { return Option{} }
