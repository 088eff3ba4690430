package policy

import (
	"net/netip"
	"slices"
	"strings"
)

// These are spelled as in ztunnel's dump.
const (
	scopeGlobal, scopeNamespace, scopeSelector = "Global", "Namespace", "WorkloadSelector"
	actionAllow, actionDeny                    = "Allow", "Deny"
)

// Policy is a compiled Authorization, as it is enforced. Its JSON is that of ztunnel's /config_dump.
type Policy struct {
	Name      string  `json:"name"`
	Namespace string  `json:"namespace"`
	Scope     string  `json:"scope"`
	Action    string  `json:"action"`
	Rules     []group `json:"rules"`
	DryRun    bool    `json:"dryRun"`
	// Problem says why it was rejected, if it was.
	Problem string `json:"problem,omitempty"`

	key string
}

// group needs all its clauses to match.
type group []clause

// clause needs any one match, unless it has none.
type clause []match

type match struct {
	Namespaces      []textMatch    `json:"namespaces,omitempty"`
	NotNamespaces   []textMatch    `json:"notNamespaces,omitempty"`
	Accounts        []account      `json:"serviceAccounts,omitempty"`
	NotAccounts     []account      `json:"notServiceAccounts,omitempty"`
	Principals      []textMatch    `json:"principals,omitempty"`
	NotPrincipals   []textMatch    `json:"notPrincipals,omitempty"`
	Sources         []netip.Prefix `json:"sourceIps,omitempty"`
	NotSources      []netip.Prefix `json:"notSourceIps,omitempty"`
	Destinations    []netip.Prefix `json:"destinationIps,omitempty"`
	NotDestinations []netip.Prefix `json:"notDestinationIps,omitempty"`
	Ports           []uint16       `json:"destinationPorts,omitempty"`
	NotPorts        []uint16       `json:"notDestinationPorts,omitempty"`
}

// textMatch has one field set.
type textMatch struct {
	Exact, Prefix, Suffix *string `json:",omitempty"`
	Presence              *[0]int `json:",omitempty"`
}

type account struct {
	Namespace string `json:"namespace"`
	Name      string `json:"serviceAccount"`
}

// facts are a connection in the terms of a match.
type facts struct {
	source, destination netip.Addr
	port                uint16
	// principal is empty for plaintext, and account unless the identity has Istio's form.
	principal string
	account   account
}

func factsOf(conn Connection) facts {
	f := facts{source: conn.Source.Unmap().WithZone(""), destination: conn.Destination.Addr().Unmap().WithZone(""), port: conn.Destination.Port()}
	if principal, ok := strings.CutPrefix(conn.Identity, "spiffe://"); ok {
		f.principal = principal
		if parts := strings.Split(principal, "/"); len(parts) == 5 && parts[1] == "ns" && parts[3] == "sa" {
			f.account = account{parts[2], parts[4]}
		}
	}
	return f
}

func (p *Policy) matches(f *facts) bool {
	return slices.ContainsFunc(p.Rules, func(g group) bool {
		return !slices.ContainsFunc(g, func(c clause) bool { return !c.matches(f) })
	})
}

func (c clause) matches(f *facts) bool {
	for i := range c {
		if c[i].matches(f) {
			return true
		}
	}
	return len(c) == 0
}

func (m *match) empty() bool {
	return len(m.Namespaces)+len(m.NotNamespaces)+len(m.Accounts)+len(m.NotAccounts)+len(m.Principals)+len(m.NotPrincipals)+
		len(m.Sources)+len(m.NotSources)+len(m.Destinations)+len(m.NotDestinations)+len(m.Ports)+len(m.NotPorts) == 0
}

func (m *match) matches(f *facts) bool {
	return !m.empty() &&
		meets(m.Ports, m.NotPorts, func(port uint16) bool { return port == f.port }) &&
		meets(m.Sources, m.NotSources, func(p netip.Prefix) bool { return p.Contains(f.source) }) &&
		meets(m.Destinations, m.NotDestinations, func(p netip.Prefix) bool { return p.Contains(f.destination) }) &&
		meets(m.Principals, m.NotPrincipals, func(t textMatch) bool { return t.matches(f.principal) }) &&
		meets(m.Namespaces, m.NotNamespaces, func(t textMatch) bool { return t.matches(f.account.Namespace) }) &&
		meets(m.Accounts, m.NotAccounts, func(a account) bool { return a == f.account && a != account{} })
}

func meets[T any](wanted, unwanted []T, hit func(T) bool) bool {
	return (len(wanted) == 0 || slices.ContainsFunc(wanted, hit)) && !slices.ContainsFunc(unwanted, hit)
}

// matches is false for what the peer does not have.
func (t textMatch) matches(text string) bool {
	switch {
	case text == "":
		return false
	case t.Exact != nil:
		return text == *t.Exact
	case t.Prefix != nil:
		return strings.HasPrefix(text, *t.Prefix)
	case t.Suffix != nil:
		return strings.HasSuffix(text, *t.Suffix)
	}
	return true
}
