// Package userpath says where the paths in a configuration lead. The proxy that reads a file
// and the sandbox that hides it must agree on that.
package userpath

import "path/filepath"

// Resolve starts a relative path at directory.
func Resolve(directory, path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(directory, path)
}

// ResolveOptional is [Resolve] for a field that may be left out, and then stays empty.
func ResolveOptional(directory, path string) string {
	if path == "" {
		return ""
	}
	return Resolve(directory, path)
}
