// Package policy decides on inbound connections by Istio's Authorization policies, and
// cuts open ones that a change forbids. Whatever it does not know or understand refuses.
package policy

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/sendling/sendling/internal/mesh/workloadpb"
)

// Change is a new version of a policy.
type Change struct {
	// Name is namespace/name.
	Name          string
	Authorization *workloadpb.Authorization
	// Err is why it could not be decoded.
	Err error
}

// Workload is what selects the policies for our workload.
type Workload struct {
	Namespace string
	// Policies are those that it lists.
	Policies []string
}

// Engine holds the policies of one workload's mesh. It is safe for concurrent use.
type Engine struct {
	rules   atomic.Pointer[ruleset]
	tracker tracker

	mu sync.Mutex
	// policies is nil before the first update.
	policies map[string]*Policy
	workload *Workload
}

// New returns an engine that refuses everything until it has a workload and a first update.
func New() *Engine {
	e := new(Engine)
	e.tracker.rules = &e.rules
	e.rules.Store(e.gather())
	return e
}

// Close ends the rechecking of connections, and waits for any that is under way.
func (e *Engine) Close() { e.tracker.close() }

// Apply takes an update, and returns an error for each policy that it rejects. Such a policy
// is enforced all the same, in its strictest reading, since its last version may allow more.
func (e *Engine) Apply(changes []Change, removed []string) (rejections []error) {
	e.update(func() {
		if e.policies == nil {
			e.policies = make(map[string]*Policy)
		}
		for _, name := range removed {
			delete(e.policies, name)
		}
		for _, change := range changes {
			var err error
			if e.policies[change.Name], err = compile(change); err != nil {
				rejections = append(rejections, fmt.Errorf("policy %q: %w", change.Name, err))
			}
		}
	})
	return rejections
}

// SetWorkload takes our workload, or nil if it is unknown.
func (e *Engine) SetWorkload(w *Workload) { e.update(func() { e.workload = w }) }

func (e *Engine) update(change func()) {
	e.mu.Lock()
	change()
	old, rules := e.rules.Load(), e.gather()
	same := old.gap == rules.gap && slices.Equal(old.policies, rules.policies)
	if !same {
		e.rules.Store(rules)
	}
	e.mu.Unlock()
	if !same {
		e.tracker.recheck()
	}
}

func (e *Engine) gather() *ruleset {
	switch {
	case e.workload == nil:
		return &ruleset{gap: Decision{Reason: WorkloadUnknown}}
	case e.policies == nil:
		return &ruleset{gap: Decision{Reason: PoliciesUnknown}}
	}
	r := new(ruleset)
	for _, name := range e.workload.Policies {
		if e.policies[name] == nil {
			r.gap = Decision{Reason: PolicyMissing, Policy: name}
		}
	}
	for name, p := range e.policies {
		if p.Scope == scopeGlobal || p.Scope == scopeNamespace && p.Namespace == e.workload.Namespace || slices.Contains(e.workload.Policies, name) {
			r.policies, r.anyDryRun = append(r.policies, p), r.anyDryRun || p.DryRun
		}
	}
	slices.SortFunc(r.policies, byKey)
	return r
}

func byKey(a, b *Policy) int { return cmp.Compare(a.key, b.key) }

// Check decides on a connection, and takes no lock. For one that stays open, use Admit.
func (e *Engine) Check(conn Connection) Verdict {
	f := factsOf(conn)
	return e.rules.Load().judge(&f)
}

// Size returns how many policies are held.
func (e *Engine) Size() int {
	e.mu.Lock()
	defer e.mu.Unlock()
	return len(e.policies)
}

// Dump returns all policies in order of name. They must not be changed.
func (e *Engine) Dump() []*Policy {
	e.mu.Lock()
	defer e.mu.Unlock()
	policies := slices.AppendSeq([]*Policy{}, maps.Values(e.policies))
	slices.SortFunc(policies, byKey)
	return policies
}
