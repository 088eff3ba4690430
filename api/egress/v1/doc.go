// Package egressv1 holds the short file, and the extensions that it compiles to beside Envoy's own.
package egressv1
