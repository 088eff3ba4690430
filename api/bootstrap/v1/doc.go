// Package sendlingv1 holds Sendling's own bootstrap extensions. `make generate` rebuilds it.
package sendlingv1
