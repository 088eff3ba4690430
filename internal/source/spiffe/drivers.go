// Package spiffe has the sources that ask a SPIFFE Workload API, such as SPIRE's agent.
package spiffe

import "github.com/sendling/sendling/internal/source"

// Drivers returns this package's kinds of source.
func Drivers() []source.Driver {
	return []source.Driver{
		source.NewDriver("spiffe_jwt", planJWT),
		source.NewDriver("spiffe_certificate", planCertificate),
		source.NewDriver("spiffe_bundle", planBundle),
		source.NewDriver("spiffe_jwks", planJWKS),
	}
}
