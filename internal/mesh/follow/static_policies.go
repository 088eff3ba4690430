package follow

import (
	"net/netip"

	"google.golang.org/protobuf/types/known/emptypb"

	pb "github.com/sendling/sendling/internal/mesh/workloadpb"
)

type localPolicy struct {
	Name, Namespace, Scope, Action string

	Rules  [][][]localMatch
	DryRun bool `yaml:"dryRun"`
}

type localMatch struct {
	Namespaces      []localText    `yaml:"namespaces"`
	NotNamespaces   []localText    `yaml:"notNamespaces"`
	Principals      []localText    `yaml:"principals"`
	NotPrincipals   []localText    `yaml:"notPrincipals"`
	Accounts        []localAccount `yaml:"serviceAccounts"`
	NotAccounts     []localAccount `yaml:"notServiceAccounts"`
	Sources         []string       `yaml:"sourceIps"`
	NotSources      []string       `yaml:"notSourceIps"`
	Destinations    []string       `yaml:"destinationIps"`
	NotDestinations []string       `yaml:"notDestinationIps"`
	Ports           []uint32       `yaml:"destinationPorts"`
	NotPorts        []uint32       `yaml:"notDestinationPorts"`
}

type localText struct {
	Exact    *string     `yaml:"Exact"`
	Prefix   *string     `yaml:"Prefix"`
	Suffix   *string     `yaml:"Suffix"`
	Presence *[]struct{} `yaml:"Presence"`
}

type localAccount struct {
	Namespace string
	Name      string `yaml:"serviceAccount"`
}

func (c *converter) policy(p localPolicy) *pb.Authorization {
	if p.Scope == "" || p.Action == "" {
		c.fail("it lacks a scope or an action")
	}
	rules := func(matches []localMatch) *pb.Rules { return &pb.Rules{Matches: each(matches, c.match)} }
	return &pb.Authorization{
		Name: p.Name, Namespace: p.Namespace, DryRun: p.DryRun,
		Scope:  enum[pb.Authorization_Scope](c, "scope", p.Scope, "Global", "Namespace", "WorkloadSelector"),
		Action: enum[pb.Authorization_Action](c, "action", p.Action, "Allow", "Deny"),
		Groups: each(p.Rules, func(clauses [][]localMatch) *pb.Group { return &pb.Group{Rules: each(clauses, rules)} }),
	}
}

func (c *converter) match(m localMatch) *pb.Match {
	account := func(a localAccount) *pb.ServiceAccountMatch {
		return &pb.ServiceAccountMatch{Namespace: a.Namespace, ServiceAccount: a.Name}
	}
	return &pb.Match{
		Namespaces: each(m.Namespaces, c.text), NotNamespaces: each(m.NotNamespaces, c.text),
		Principals: each(m.Principals, c.text), NotPrincipals: each(m.NotPrincipals, c.text),
		ServiceAccounts: each(m.Accounts, account), NotServiceAccounts: each(m.NotAccounts, account),
		SourceIps: each(m.Sources, c.prefix), NotSourceIps: each(m.NotSources, c.prefix),
		DestinationIps: each(m.Destinations, c.prefix), NotDestinationIps: each(m.NotDestinations, c.prefix),
		DestinationPorts: m.Ports, NotDestinationPorts: m.NotPorts,
	}
}

func (c *converter) text(t localText) *pb.StringMatch {
	msg, given := new(pb.StringMatch), 0
	if t.Exact != nil {
		msg.MatchType, given = &pb.StringMatch_Exact{Exact: *t.Exact}, given+1
	}
	if t.Prefix != nil {
		msg.MatchType, given = &pb.StringMatch_Prefix{Prefix: *t.Prefix}, given+1
	}
	if t.Suffix != nil {
		msg.MatchType, given = &pb.StringMatch_Suffix{Suffix: *t.Suffix}, given+1
	}
	if t.Presence != nil {
		msg.MatchType, given = &pb.StringMatch_Presence{Presence: new(emptypb.Empty)}, given+1
	}
	if given != 1 {
		c.fail("a string match needs just one of Exact, Prefix, Suffix and Presence: []")
	}
	return msg
}

func (c *converter) prefix(text string) *pb.AddressRange {
	prefix, err := netip.ParsePrefix(text)
	if err != nil {
		c.fail("%q is not an address range, as 10.0.0.0/8 is", text)
	}
	return &pb.AddressRange{Address: prefix.Addr().AsSlice(), Length: uint32(prefix.Bits())}
}
