//go:build !unix

package socket

import "errors"

func (Option) set(uintptr) error { return errors.ErrUnsupported }
