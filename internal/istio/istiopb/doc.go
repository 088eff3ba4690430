// Package istiopb has the configuration of those of Istio's extensions for which istio.io/api has no
// message, or not the whole of it. Numbers are Istio's, and so is each name that neither istio.io/api nor
// Istio registers. Two of its messages are both named Config, and so have packages of their own below this one.
package istiopb
