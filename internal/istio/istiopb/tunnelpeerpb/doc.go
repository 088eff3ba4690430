// Package tunnelpeerpb has the configuration of Istio's two network peer metadata filters.
package tunnelpeerpb
