// Package urlpath has the normal forms of a request's path, on which the connection manager
// and the egress rules must agree.
package urlpath

import "strings"

// MergeSlashes makes one slash of each run.
func MergeSlashes(path string) string {
	for strings.Contains(path, "//") {
		path = strings.ReplaceAll(path, "//", "/")
	}
	return path
}

// HasDotSegment reports whether a segment of an absolute path is "." or "..".
func HasDotSegment(path string) bool {
	return strings.Contains(path, "/./") || strings.Contains(path, "/../") || strings.HasSuffix(path, "/.") || strings.HasSuffix(path, "/..")
}

// ResolveDots removes the dot segments of an absolute path, as RFC 3986 does.
func ResolveDots(path string) string {
	if !HasDotSegment(path) {
		return path
	}
	var kept []string
	var segment string
	for segment = range strings.SplitSeq(path[1:], "/") {
		if segment == ".." {
			kept = kept[:max(len(kept)-1, 0)]
		} else if segment != "." {
			kept = append(kept, segment)
		}
	}
	if segment == "." || segment == ".." {
		kept = append(kept, "")
	}
	return "/" + strings.Join(kept, "/")
}
