package main

import "syscall"

// raiseDescriptorLimit returns how many of the wanted descriptors this process and its children may each have.
func raiseDescriptorLimit(wanted int) (int, error) {
	var limit syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit); err != nil {
		return 0, err
	}
	raised := max(limit.Max, uint64(wanted))
	if syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: raised, Max: raised}) == nil {
		return wanted, nil
	}
	// Go has done this for itself, but would undo it for children.
	limit.Cur = limit.Max
	return int(limit.Max), syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)
}
