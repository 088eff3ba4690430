// Package httppeerpb has the configuration of Istio's HTTP peer metadata filter.
package httppeerpb
