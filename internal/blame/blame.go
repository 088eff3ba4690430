// Package blame lets the proxy have a config.Bootstrap put file and line to what the compilers
// found. That takes internal types, so it stays out of the public API.
// It also bounds how many problems a file is blamed for.
package blame

// Reporter is embedded in a config.Bootstrap. It has no exported method, so it adds none there.
type Reporter struct{ report func(found error) error }

// NewReporter returns what answers [Report] with report.
func NewReporter(report func(found error) error) Reporter { return Reporter{report} }

func (r Reporter) reporter() Reporter { return r }

// Report returns every problem with a bootstrap, each at its line, or nil if there is none.
// found joins those that checking and compiling found, and may be nil.
func Report(bootstrap interface{ reporter() Reporter }, found error) error {
	return bootstrap.reporter().report(found)
}
