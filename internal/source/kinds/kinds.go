// Package kinds is the table of every kind of source.
package kinds

import (
	"slices"

	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/source/istioca"
	"github.com/sendling/sendling/internal/source/kubernetes"
	"github.com/sendling/sendling/internal/source/local"
	"github.com/sendling/sendling/internal/source/spiffe"
	"github.com/sendling/sendling/internal/source/web"
)

// Drivers returns a driver for each member of Source.kind that package source does not handle itself.
func Drivers() []source.Driver {
	return slices.Concat(local.Drivers(), web.Drivers(), spiffe.Drivers(), kubernetes.Drivers(), istioca.Drivers())
}
