package userpath

import "strings"

// IsPasted reports whether a file name is really a key or the like, which must not be quoted.
func IsPasted(filename string) bool { return strings.Contains(filename, "-----BEGIN ") }
