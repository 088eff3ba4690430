package socket

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"
)

// CanRedirect reports whether this system has [OriginalDestination], [Mark], [Transparent] and [FreeBind].
const CanRedirect = true

func trackedDestination(fd uintptr, ipv4 bool) (netip.AddrPort, error) {
	// Package unix has no call for this option, so these borrow ones whose results begin with enough room.
	if ipv4 {
		result, err := unix.GetsockoptIPv6Mreq(int(fd), unix.SOL_IP, unix.SO_ORIGINAL_DST)
		if err != nil {
			return netip.AddrPort{}, trackingFailure(err)
		}
		sockaddr := result.Multiaddr
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(sockaddr[4:8])), binary.BigEndian.Uint16(sockaddr[2:4])), nil
	}
	result, err := unix.GetsockoptIPv6MTUInfo(int(fd), unix.SOL_IPV6, unix.SO_ORIGINAL_DST)
	if err != nil {
		return netip.AddrPort{}, trackingFailure(err)
	}
	port := binary.BigEndian.Uint16(binary.NativeEndian.AppendUint16(nil, result.Addr.Port))
	return netip.AddrPortFrom(netip.AddrFrom16(result.Addr.Addr), port), nil
}

func trackingFailure(err error) error {
	// The connection is not tracked, or none is.
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOPROTOOPT) {
		return ErrNotRedirected
	}
	return os.NewSyscallError("getsockopt SO_ORIGINAL_DST", err)
}

func setMark(fd uintptr, mark uint32) error {
	return unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, int(mark))
}

// Transparent returns the option that lets a socket of either family take what a TPROXY rule sends it.
func Transparent() Option { return IntOption(unix.SOL_IP, unix.IP_TRANSPARENT, 1) }

// FreeBind returns the option that lets a socket of either family bind an address that the host lacks.
func FreeBind() Option { return IntOption(unix.SOL_IP, unix.IP_FREEBIND, 1) }
