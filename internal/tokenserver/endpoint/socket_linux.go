package endpoint

import (
	"io/fs"

	"golang.org/x/sys/unix"

	"github.com/sendling/sendling/internal/tokenserver/identity"
)

func peerProcess(fd uintptr) *identity.Process {
	cred, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return nil
	}
	return &identity.Process{UID: cred.Uid, GID: cred.Gid}
}

// narrowBeforeBind keeps the socket's file from being more open than mode even for a moment.
func narrowBeforeBind(fd uintptr, mode fs.FileMode) { _ = unix.Fchmod(int(fd), uint32(mode)) }
