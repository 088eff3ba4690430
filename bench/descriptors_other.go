//go:build !linux

package main

import "errors"

func raiseDescriptorLimit(int) (int, error) { return 0, errors.ErrUnsupported }
