// Package parentv1 holds the transport socket that puts a cluster behind a parent HTTP proxy.
package parentv1
