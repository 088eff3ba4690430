// Package accesslog writes access logs.
package accesslog

// Sinks holds the open logs of one proxy.
type Sinks struct{}
