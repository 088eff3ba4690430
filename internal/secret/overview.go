package secret

import (
	"cmp"
	"crypto/x509"
	"maps"
	"slices"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	"github.com/sendling/sendling/internal/userpath"
)

// Overview describes a secret without giving its value away.
type Overview struct {
	Name, Kind, Source string
	// Discovered is true for a secret from SDS.
	Discovered bool
	Held       bool
	// Pending is true while the first value is awaited.
	Pending bool
	// Since is when the value last changed. Expires is zero if it has no end.
	Since, Expires time.Time
	// Problem is why there is no value or, if there is one, why it was not replaced.
	Problem string
}

// Overview lists the secrets in use, but for those of a [Supply], which knows more of them.
func (st *Store) Overview() (list []Overview) {
	st.mu.Lock()
	defer st.mu.Unlock()
	for _, id := range slices.SortedFunc(maps.Keys(st.entries), compareIdentities) {
		e := st.entries[id].entry
		if id.origin == supplied || id.origin == inline && holdsOnlySettings(e.status().secret.GetValidationContext()) {
			continue
		}
		list = append(list, e.(interface{ overview() Overview }).overview())
	}
	return list
}

func holdsOnlySettings(trust *tlsv3.CertificateValidationContext) bool {
	return trust != nil && trust.GetTrustedCa() == nil && trust.GetCustomValidatorConfig() == nil
}

func (e *entry[T]) overview() Overview {
	status, state := e.status(), e.handle.State()
	o := Overview{
		Name: e.handle.name, Kind: e.kind.Noun(), Source: DescribeDefinition(status.secret), Discovered: e.origin == discovered,
		Held: state.Held, Since: state.Since, Expires: state.Expires,
	}
	switch e.origin {
	case discovered:
		o.Source = "SDS"
	case fetched:
		o.Source = "OAuth2"
	}
	if trust, ok := any(e.handle.value.Load()).(*Trust); ok {
		if o.Kind = "CA bundle"; trust != nil {
			o.Expires = LastExpiry(trust.RootCerts)
		}
	}
	switch {
	case status.failure != nil:
		o.Problem = status.failure.details
	case o.Held:
	case status.updated.IsZero():
		o.Problem, o.Pending = e.ready.state()
	case o.Expires.IsZero() || o.Expires.After(time.Now()):
		o.Problem, o.Expires = "it is empty, or its source withdrew it", time.Time{}
	}
	return o
}

// LastExpiry returns when none of the roots is valid any more.
func LastExpiry(roots []*x509.Certificate) (last time.Time) {
	for _, root := range roots {
		if root.NotAfter.After(last) {
			last = root.NotAfter
		}
	}
	return last
}

// DescribeDefinition says where a Secret's value is read from, as in "file tls.crt".
func DescribeDefinition(secret *tlsv3.Secret) string {
	trust := secret.GetValidationContext()
	data := cmp.Or(secret.GetGenericSecret().GetSecret(), secret.GetTlsCertificate().GetCertificateChain(), trust.GetTrustedCa())
	if parts := secret.GetGenericSecret().GetSecrets(); len(parts) > 0 {
		data = parts[slices.Min(slices.Collect(maps.Keys(parts)))]
	}
	if keys := secret.GetSessionTicketKeys().GetKeys(); len(keys) > 0 {
		data = keys[0]
	}
	if data == nil && trust.GetSystemRootCerts() != nil {
		return "the system's roots"
	}
	return describeData(data)
}

func describeData(data *corev3.DataSource) string {
	if name := data.GetFilename(); name != "" && !userpath.IsPasted(name) {
		return "file " + name
	}
	if name := data.GetEnvironmentVariable(); name != "" {
		return "variable " + name
	}
	return "the configuration"
}
