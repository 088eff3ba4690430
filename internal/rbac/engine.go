// Package rbac judges a request or a connection by Envoy's RBAC policies. Judging changes
// nothing, so it serves a dry run as well as the filters.
package rbac

import (
	"maps"
	"slices"
	"strings"

	rbacv3 "github.com/envoyproxy/go-control-plane/envoy/config/rbac/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
)

// Layer is what policies can see.
type Layer bool

// The layers.
const (
	Requests    Layer = false
	Connections Layer = true
)

// Engine is a compiled set of policies. It is safe for concurrent use.
type Engine struct {
	action   rbacv3.RBAC_Action
	policies []policy
	// judgesOverrides is true if a policy asks how an upstream might read the request.
	judgesOverrides bool
}

type policy struct {
	name                  string
	permission, principal predicate
}

// Verdict is an engine's answer.
type Verdict struct {
	Allowed bool
	// Matched is true if a policy matched, and Policy is the first that did, in order of name.
	Matched bool
	Policy  string
	// Override is why a request was denied that would have been allowed without it, or nil.
	Override *Override
}

// Compile returns nil if cfg is nil, which stands for no policies at all. An empty cfg denies everything.
func Compile(s compile.Scope, cfg *rbacv3.RBAC, layer Layer) *Engine {
	if cfg == nil {
		return nil
	}
	e := &Engine{action: cfg.GetAction()}
	c := compiler{engine: e, layer: layer}
	for _, name := range slices.Sorted(maps.Keys(cfg.GetPolicies())) {
		at, p := s.Field("policies").Key(name), cfg.GetPolicies()[name]
		e.policies = append(e.policies, policy{
			name:       name,
			permission: anyOf(compileEach(at.Field("permissions"), p.GetPermissions(), c.permission)),
			principal:  anyOf(compileEach(at.Field("principals"), p.GetPrincipals(), c.principal)),
		})
	}
	return e
}

// OnlyLogs reports whether the action is LOG, which allows everything.
func (e *Engine) OnlyLogs() bool { return e.action == rbacv3.RBAC_LOG }

// JudgeConnection judges a connection before any of its bytes.
func (e *Engine) JudgeConnection(conn *message.Conn) Verdict { return e.judge(subject{conn: conn}) }

// JudgeRequest judges a request, whose Info need have no connection.
func (e *Engine) JudgeRequest(req *message.Request) Verdict {
	s := subject{conn: req.Info.Conn, req: req}
	verdict := e.judge(s)
	if verdict.Allowed && e.judgesOverrides {
		if override := e.refusedOverride(req); override != nil {
			return Verdict{Override: override}
		}
	}
	return verdict
}

func (e *Engine) judge(s subject) (v Verdict) {
	for i := range e.policies {
		if p := &e.policies[i]; p.permission(s) && p.principal(s) {
			v.Matched, v.Policy = true, p.name
			break
		}
	}
	v.Allowed = e.OnlyLogs() || v.Matched == (e.action == rbacv3.RBAC_ALLOW)
	return v
}

// Where the HTTP filter leaves its verdict in a request's dynamic metadata. A statistics prefix goes before the key.
const (
	HTTPNamespace     = "envoy.filters.http.rbac"
	EnforcedPolicyKey = "enforced_effective_policy_id"
)

const denialDetails = "rbac_access_denied_matched_policy["

// Details returns a denial's %RESPONSE_CODE_DETAILS%.
func (v Verdict) Details() string {
	if !v.Matched {
		return denialDetails + "none]"
	}
	return denialDetails + strings.Join(strings.Fields(v.Policy), "_") + "]"
}

// Denied reports whether the HTTP filter refused a request.
func Denied(info *message.Info) bool { return strings.HasPrefix(info.Details, denialDetails) }

// MatchedPolicy returns the name of the policy by which the HTTP filter judged a request, or "".
func MatchedPolicy(info *message.Info) string {
	return info.Metadata[HTTPNamespace].GetFields()[EnforcedPolicyKey].GetStringValue()
}

// RouteRules is a route's compiled RBACPerRoute.
type RouteRules interface {
	message.FilterConfig
	// Enforced returns nil if the route turns the policies off.
	Enforced() *Engine
}
