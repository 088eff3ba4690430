package endpoint

import (
	"io/fs"

	"golang.org/x/sys/unix"

	"github.com/sendling/sendling/internal/tokenserver/identity"
)

func peerProcess(fd uintptr) *identity.Process {
	cred, err := unix.GetsockoptXucred(int(fd), unix.SOL_LOCAL, unix.LOCAL_PEERCRED)
	if err != nil || cred.Ngroups < 1 {
		return nil
	}
	return &identity.Process{UID: cred.Uid, GID: cred.Groups[0]}
}

func narrowBeforeBind(uintptr, fs.FileMode) {}
