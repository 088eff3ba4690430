// Package jwks holds key sets.
package jwks

// Cache holds the key sets of one proxy.
type Cache struct{}
