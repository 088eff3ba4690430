package compile

import "slices"

// Credential is a secret, as far as those who do not read it are concerned.
type Credential interface {
	Name() string
	// Changed is closed when the value next changes.
	Changed() <-chan struct{}
}

// Need is a way by which something is fetched: a cluster, or the aggregated discovery stream.
type Need struct {
	// Scope is where the configuration asks for it.
	Scope Scope
	// Cluster is empty for the aggregated stream.
	Cluster string
}

// Use records that the resource holds a secret.
func (s Scope) Use(credential Credential) {
	if !slices.Contains(s.resource.credentials, credential) {
		s.resource.credentials = append(s.resource.credentials, credential)
	}
}

// Need records that what is configured here is fetched through a cluster or, if its name
// is empty, over the aggregated stream.
func (s Scope) Need(cluster string) {
	s.resource.needs = append(s.resource.needs, Need{Scope: s, Cluster: cluster})
}
