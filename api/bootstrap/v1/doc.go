// Package bootstrapv1 holds Sendling's own bootstrap extensions.
package bootstrapv1
