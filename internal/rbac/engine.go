// Package rbac judges a request or a connection by Envoy's RBAC policies. Judging changes
// nothing, so it serves a dry run as well as the filters.
package rbac

import (
	"maps"
	"slices"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	rbacv3 "github.com/envoyproxy/go-control-plane/envoy/config/rbac/v3"

	"github.com/sendling/sendling/internal/cel"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/matcher/unified"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Layer is what policies can see.
type Layer bool

// The layers.
const (
	Requests    Layer = false
	Connections Layer = true
)

// Surroundings are what policies take from the filter that holds them.
type Surroundings struct {
	Layer Layer
	// Stats is the proxy's root scope, which only a matcher needs.
	Stats stats.Scope
	Node  *corev3.Node
}

// Engine is a compiled set of policies, or a matcher in their place. It is safe for concurrent use.
type Engine struct {
	action   rbacv3.RBAC_Action
	policies []policy
	matcher  *unified.Matcher[*rbacv3.Action]
	logs     bool
	// judgesOverrides is true if a policy asks how an upstream might read the request.
	judgesOverrides bool
}

type policy struct {
	name                  string
	permission, principal predicate
	// condition may be nil.
	condition *cel.Expression
}

// Verdict is an engine's answer.
type Verdict struct {
	Allowed bool
	// Matched is true if a policy matched, and Policy is the first that did, in order of name.
	Matched bool
	Policy  string
	// Logged is true if a LOG action matched.
	Logged bool
	// Override is why a request was denied that would have been allowed without it, or nil.
	Override *Override
}

// Compile returns nil if cfg is nil, which stands for no policies at all. An empty cfg denies everything.
func Compile(s compile.Scope, cfg *rbacv3.RBAC, in Surroundings) *Engine {
	if cfg == nil {
		return nil
	}
	e := &Engine{action: cfg.GetAction(), logs: cfg.GetAction() == rbacv3.RBAC_LOG}
	c := compiler{engine: e, layer: in.Layer, denies: e.action == rbacv3.RBAC_DENY}
	for _, name := range slices.Sorted(maps.Keys(cfg.GetPolicies())) {
		at, p := s.Field("policies").Key(name), cfg.GetPolicies()[name]
		e.policies = append(e.policies, policy{
			name:       name,
			permission: anyOf(compileEach(at.Field("permissions"), p.GetPermissions(), c.permission)),
			principal:  anyOf(compileEach(at.Field("principals"), p.GetPrincipals(), c.principal)),
			condition:  compileCondition(at, p, in.Node),
		})
	}
	return e
}

func compileCondition(s compile.Scope, cfg *rbacv3.Policy, node *corev3.Node) *cel.Expression {
	at, tree := s.Field("condition"), cfg.GetCondition()
	if checked := cfg.GetCheckedCondition(); checked != nil {
		if tree != nil {
			at.Fail("condition and checked_condition are both set", "keep one of them")
		}
		at, tree = s.Field("checked_condition"), checked.GetExpr()
	} else if tree == nil {
		return nil
	}
	condition := cel.CompileParsed(at, tree, cel.Options{Config: cfg.GetCelConfig(), Node: node})
	if condition != nil && condition.ReadsResponse() {
		at.Fail("there is no response yet when a policy is judged", "use attributes of the request or the connection")
	}
	return condition
}

// Logs reports whether any action is LOG.
func (e *Engine) Logs() bool { return e.logs }

// ReadsRuntime reports whether the runtime can change a verdict. e may be nil.
func (e *Engine) ReadsRuntime() bool {
	return e != nil && e.matcher != nil && e.matcher.Uses(unified.Runtime)
}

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
	if e.matcher != nil {
		return e.match(s)
	}
	for i := range e.policies {
		if p := &e.policies[i]; p.permission(s) && p.principal(s) && e.meets(p.condition, s) {
			v.Matched, v.Policy = true, p.name
			break
		}
	}
	v.Allowed, v.Logged = e.logs || v.Matched == (e.action == rbacv3.RBAC_ALLOW), e.logs && v.Matched
	return v
}

// meets lets nobody in by an evaluation error: under DENY, the policy then matches.
func (e *Engine) meets(condition *cel.Expression, s subject) bool {
	if condition == nil {
		return true
	}
	holds, err := condition.Match(cel.Input{Request: s.req, Conn: s.conn})
	return holds || err != nil && e.action == rbacv3.RBAC_DENY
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
