// Package certpool makes the pools that crypto/x509 verifies with.
package certpool

import "crypto/x509"

// Of returns a pool of certs. It is never nil, which as roots would stand for the system's.
func Of(certs []*x509.Certificate) *x509.CertPool {
	pool := x509.NewCertPool()
	for _, cert := range certs {
		pool.AddCert(cert)
	}
	return pool
}
