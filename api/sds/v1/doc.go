// Package sdsv1 holds the configuration of the token server.
package sdsv1
