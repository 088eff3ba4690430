package compile

import (
	"slices"
	"time"
)

// Credential is a secret, as far as those who do not read it are concerned.
type Credential interface {
	Name() string
	// Changed is closed when the value next changes.
	Changed() <-chan struct{}
	State() CredentialState
}

// CredentialKind is what a credential is, in the words of a message.
type CredentialKind string

// The kinds of credential.
const (
	TokenCredential       CredentialKind = "token"
	CertificateCredential CredentialKind = "certificate"
	TrustCredential       CredentialKind = "CA bundle"
)

// CredentialState is what may be told of a credential's value.
type CredentialState struct {
	Kind CredentialKind
	// Held is false if there is no value to present.
	Held bool
	// Expires is when the latest value ends or ended, going by its own word. Zero is unknown.
	Expires time.Time
	// Since is when the value last changed.
	Since time.Time
}

// Need is a way by which something is fetched: a cluster, or the aggregated discovery stream.
type Need struct {
	// Scope is where the configuration asks for it.
	Scope Scope
	// Cluster is empty for the aggregated stream.
	Cluster string
	// Secret names what is fetched, if that is a secret.
	Secret string
}

// Use records that the resource holds a secret, which is what the needs recorded below s are for.
func (s Scope) Use(credential Credential) {
	if !slices.Contains(s.resource.credentials, credential) {
		s.resource.credentials = append(s.resource.credentials, credential)
	}
	for i := range s.resource.needs {
		if need := &s.resource.needs[i]; need.Secret == "" && need.Scope.Path().Within(s.Path()) {
			need.Secret = credential.Name()
		}
	}
}

// Indirectly runs acquire, whose secrets only serve to fetch another. The resource does not
// present them itself, so they are left out of its credentials.
func (s Scope) Indirectly(acquire func()) {
	own := len(s.resource.credentials)
	acquire()
	s.resource.credentials = s.resource.credentials[:own]
}

// Need records that what is configured here is fetched through a cluster or, if its name
// is empty, over the aggregated stream.
func (s Scope) Need(cluster string) {
	s.resource.needs = append(s.resource.needs, Need{Scope: s, Cluster: cluster})
}
