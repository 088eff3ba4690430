// Package meshv1 holds the extensions with which a proxy stands in for ztunnel beside one workload.
package meshv1
