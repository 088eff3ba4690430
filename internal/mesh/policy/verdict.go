package policy

import (
	"fmt"
	"net/netip"
)

// Connection is an inbound connection to our workload.
type Connection struct {
	// Source is the TCP peer.
	Source netip.Addr
	// Destination is the local IP and the final port.
	Destination netip.AddrPort
	// Identity is the SPIFFE ID that the peer proved. It is empty for plaintext.
	Identity string
}

// Reason is the ground of a decision.
type Reason string

// The last three refuse for want of knowledge.
const (
	NoAllowPolicy   Reason = "no ALLOW policy applies"
	AllowMatched    Reason = "an ALLOW policy matches"
	DenyMatched     Reason = "a DENY policy matches"
	NoAllowMatched  Reason = "no ALLOW policy matches"
	PolicyMissing   Reason = "a policy that this workload lists has not arrived"
	PoliciesUnknown Reason = "the control plane has not sent the policies yet"
	WorkloadUnknown Reason = "this workload is unknown to the control plane"
)

// Decision is the outcome of one set of policies.
type Decision struct {
	Allowed bool
	Reason  Reason
	// Policy is the namespace/name of the one that decided, if one did.
	Policy string
}

func (d Decision) String() string {
	if d.Policy == "" {
		return string(d.Reason)
	}
	return fmt.Sprintf("%s: %q", d.Reason, d.Policy)
}

func (d Decision) provisional() bool {
	return d.Reason == PolicyMissing || d.Reason == PoliciesUnknown || d.Reason == WorkloadUnknown
}

// Verdict is the decision to act on.
type Verdict struct {
	Decision
	// DryRun is what it would be if dry-run policies were enforced too. It is zero if none applies.
	DryRun Decision
}

// ruleset is the policies that apply to our workload. It never changes.
type ruleset struct {
	// policies are in order of name.
	policies  []*Policy
	anyDryRun bool
	// gap is the refusal for want of knowledge, or zero.
	gap Decision
}

func (r *ruleset) judge(f *facts) Verdict {
	v := Verdict{Decision: r.decide(f, false)}
	if r.anyDryRun {
		v.DryRun = r.decide(f, true)
	}
	return v
}

func (r *ruleset) decide(f *facts, withDryRun bool) Decision {
	decision := Decision{Allowed: true, Reason: NoAllowPolicy}
	for _, p := range r.policies {
		switch {
		case p.DryRun && !withDryRun:
		case p.Action == actionDeny:
			if p.matches(f) {
				return Decision{Reason: DenyMatched, Policy: p.key}
			}
		case decision.Reason == AllowMatched:
		case p.matches(f):
			decision = Decision{Allowed: true, Reason: AllowMatched, Policy: p.key}
		default:
			decision = Decision{Reason: NoAllowMatched}
		}
	}
	if r.gap.provisional() {
		return r.gap
	}
	return decision
}
