// Package due compares times of which the zero one stands for never.
package due

import "time"

// Earlier returns whichever comes first.
func Earlier(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}
