// Package istiopb has the configuration of those of Istio's extensions for which istio.io/api has no
// message, or not the whole of it. Names and numbers are Istio's. Two of its messages are both named
// Config, and so have packages of their own below this one.
package istiopb
