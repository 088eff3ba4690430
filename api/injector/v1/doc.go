// Package injectorv1 holds Sendling's own kind of credential for Envoy's credential_injector.
package injectorv1
