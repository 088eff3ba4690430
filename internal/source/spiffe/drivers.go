package spiffe

import "github.com/sendling/sendling/internal/source"

// Drivers returns this package's kinds of source.
func Drivers() []source.Driver { return nil }
