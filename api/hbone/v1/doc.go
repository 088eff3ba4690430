// Package hbonev1 holds the transport socket that puts a cluster behind an HBONE peer.
package hbonev1
