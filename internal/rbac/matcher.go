package rbac

import (
	xdsmatcherv3 "github.com/cncf/xds/go/xds/type/matcher/v3"
	rbacv3 "github.com/envoyproxy/go-control-plane/envoy/config/rbac/v3"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/matcher/unified"
)

// CompileMatcher is [Compile] for the matcher API. What matches nothing is denied.
func CompileMatcher(s compile.Scope, cfg *xdsmatcherv3.Matcher, in Surroundings) *Engine {
	if cfg == nil {
		return nil
	}
	e, inputs := new(Engine), unified.RequestInputs
	if in.Layer == Connections {
		inputs = unified.ConnectionInputs
	}
	e.matcher = unified.Compile(s, cfg, unified.Place[*rbacv3.Action]{
		Inputs: inputs, Stats: in.Stats, Node: in.Node,
		Action: func(s compile.Scope, packed *anypb.Any) *rbacv3.Action {
			action := new(rbacv3.Action)
			compile.Unpack(s, packed, action)
			e.logs = e.logs || isLog(action)
			return action
		},
		Keepable: isLog,
		Cautious: isDenial,
	})
	return e
}

func isLog(action *rbacv3.Action) bool    { return action.GetAction() == rbacv3.RBAC_LOG }
func isDenial(action *rbacv3.Action) bool { return action.GetAction() == rbacv3.RBAC_DENY }

func (e *Engine) match(s subject) Verdict {
	var kept func(*rbacv3.Action)
	var logged *bool
	if e.logs {
		noted := false
		logged, kept = &noted, func(*rbacv3.Action) { noted = true }
	}
	action, result := e.matcher.Evaluate(unified.Data{Conn: s.conn, Request: s.req}, kept)
	v := Verdict{Logged: e.logs && *logged}
	if result == unified.Matched {
		v.Allowed, v.Matched, v.Policy, v.Logged = !isDenial(action), true, action.GetName(), v.Logged || isLog(action)
	}
	return v
}
