//go:build !linux && !darwin

package endpoint

import (
	"io/fs"

	"github.com/sendling/sendling/internal/tokenserver/identity"
)

func peerProcess(uintptr) *identity.Process { return nil }

func narrowBeforeBind(uintptr, fs.FileMode) {}
