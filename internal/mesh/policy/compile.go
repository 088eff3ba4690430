package policy

import (
	"fmt"
	"math"
	"net/netip"

	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/mesh/workloadpb"
)

// compiler reads one policy. What it does not understand, it takes in the strictest way:
// as always met in a DENY policy, and as never met in an ALLOW policy.
type compiler struct {
	deny bool
	// doubts counts what was not understood, and err tells of the first.
	doubts int
	err    error
}

func (c *compiler) doubt(format string, args ...any) {
	if c.doubts++; c.err == nil {
		c.err = fmt.Errorf(format+"; it is enforced in its strictest reading, until it is mended", args...)
	}
}

func (c *compiler) understands(msg proto.Message, extensions ...*workloadpb.Extension) bool {
	switch m := msg.ProtoReflect(); {
	case len(m.GetUnknown()) > 0:
		c.doubt("a field of %s is unknown", m.Descriptor().Name())
	case len(extensions) > 0:
		c.doubt("extension %q is not supported", extensions[0].GetName())
	default:
		return true
	}
	return false
}

// compile returns a policy to enforce even beside an error.
func compile(change Change) (*Policy, error) {
	msg := change.Authorization
	p := &Policy{key: change.Name, Name: msg.GetName(), Namespace: msg.GetNamespace(), Scope: scopeGlobal, Action: actionDeny}
	c := &compiler{deny: true}
	if change.Err != nil {
		c.doubt("%v", change.Err)
		p.Rules, p.Problem = []group{{}}, c.err.Error()
		return p, c.err
	}
	p.DryRun = msg.GetDryRun()
	switch msg.GetScope() {
	case workloadpb.Authorization_GLOBAL:
	case workloadpb.Authorization_NAMESPACE:
		p.Scope = scopeNamespace
	case workloadpb.Authorization_WORKLOAD_SELECTOR:
		p.Scope = scopeSelector
	default:
		c.doubt("scope %d is unknown", msg.GetScope())
	}
	switch msg.GetAction() {
	case workloadpb.Authorization_DENY:
	case workloadpb.Authorization_ALLOW:
		p.Action, c.deny = actionAllow, false
	default:
		c.doubt("action %d is unknown", msg.GetAction())
	}
	p.Rules = []group{}
	if c.understands(msg, msg.GetExtensions()...) && c.err == nil {
		for _, g := range msg.GetGroups() {
			if compiled, ok := c.group(g); ok {
				p.Rules = append(p.Rules, compiled)
			}
		}
	} else if c.deny {
		p.Rules = []group{{}}
	}
	if c.err != nil {
		p.Problem = c.err.Error()
	}
	return p, c.err
}

// group reports false for one that can never match.
func (c *compiler) group(msg *workloadpb.Group) (group, bool) {
	g := group{}
	if !c.understands(msg) {
		return g, c.deny
	}
	for _, rules := range msg.GetRules() {
		if !c.understands(rules) {
			if !c.deny {
				return nil, false
			}
			continue
		}
		alternatives, always := clause{}, false
		for _, m := range rules.GetMatches() {
			before := c.doubts
			compiled := c.match(m)
			if doubtful := c.doubts > before; doubtful && !c.deny {
				compiled = match{}
			} else if doubtful && compiled.empty() {
				always = true
			}
			alternatives = append(alternatives, compiled)
		}
		if !always {
			g = append(g, alternatives)
		}
	}
	return g, true
}

// match leaves out each list that it has doubts about, which can only make it match more.
func (c *compiler) match(m *workloadpb.Match) match {
	c.understands(m, m.GetExtensions()...)
	return match{
		Namespaces: list(c, m.GetNamespaces(), c.text), NotNamespaces: list(c, m.GetNotNamespaces(), c.text),
		Principals: list(c, m.GetPrincipals(), c.text), NotPrincipals: list(c, m.GetNotPrincipals(), c.text),
		Accounts: list(c, m.GetServiceAccounts(), c.account), NotAccounts: list(c, m.GetNotServiceAccounts(), c.account),
		Sources: list(c, m.GetSourceIps(), c.prefix), NotSources: list(c, m.GetNotSourceIps(), c.prefix),
		Destinations: list(c, m.GetDestinationIps(), c.prefix), NotDestinations: list(c, m.GetNotDestinationIps(), c.prefix),
		Ports: list(c, m.GetDestinationPorts(), c.port), NotPorts: list(c, m.GetNotDestinationPorts(), c.port),
	}
}

func list[In, Out any](c *compiler, in []In, convert func(In) Out) (out []Out) {
	before := c.doubts
	for _, element := range in {
		out = append(out, convert(element))
	}
	if c.doubts > before {
		return nil
	}
	return out
}

func (c *compiler) text(msg *workloadpb.StringMatch) (t textMatch) {
	c.understands(msg)
	switch kind := msg.GetMatchType().(type) {
	case *workloadpb.StringMatch_Exact:
		t.Exact = &kind.Exact
	case *workloadpb.StringMatch_Prefix:
		t.Prefix = &kind.Prefix
	case *workloadpb.StringMatch_Suffix:
		t.Suffix = &kind.Suffix
	case *workloadpb.StringMatch_Presence:
		c.understands(kind.Presence)
		t.Presence = new([0]int)
	default:
		c.doubt("a string match is empty")
	}
	return t
}

func (c *compiler) account(msg *workloadpb.ServiceAccountMatch) account {
	c.understands(msg)
	return account{msg.GetNamespace(), msg.GetServiceAccount()}
}

func (c *compiler) prefix(msg *workloadpb.AddressRange) netip.Prefix {
	c.understands(msg)
	ip, ok := netip.AddrFromSlice(msg.GetAddress())
	if !ok || msg.GetLength() > uint32(ip.BitLen()) {
		c.doubt("%d bytes with a prefix of %d bits are no address range", len(msg.GetAddress()), msg.GetLength())
		return netip.Prefix{}
	}
	const mappedBits = 96
	if ip.Is4In6() && msg.GetLength() >= mappedBits {
		return netip.PrefixFrom(ip.Unmap(), int(msg.GetLength())-mappedBits)
	}
	return netip.PrefixFrom(ip, int(msg.GetLength()))
}

func (c *compiler) port(port uint32) uint16 {
	if port > math.MaxUint16 {
		c.doubt("port %d is out of range", port)
	}
	return uint16(port)
}
