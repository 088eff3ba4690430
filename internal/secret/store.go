// Package secret holds tokens, certificates and CA bundles.
package secret

// Store holds the secrets of one proxy.
type Store struct{}
