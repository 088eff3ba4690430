package explain

import (
	xdscorev3 "github.com/cncf/xds/go/xds/core/v3"
	xdsmatcherv3 "github.com/cncf/xds/go/xds/type/matcher/v3"
	rbacv3 "github.com/envoyproxy/go-control-plane/envoy/config/rbac/v3"
	environmentv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/matching/common_inputs/environment_variable/v3"
	networkv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/matching/common_inputs/network/v3"
	fractionv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/matching/input_matchers/runtime_fraction/v3"
	exprpb "google.golang.org/genproto/googleapis/api/expr/v1alpha1"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
)

// settleCondition makes a constant of a policy's CEL, which may read what the question does not say.
func settleCondition(matches bool, policy *rbacv3.Policy) {
	if policy.GetCondition() != nil || policy.GetCheckedCondition() != nil {
		constant := &exprpb.Constant{ConstantKind: &exprpb.Constant_BoolValue{BoolValue: matches}}
		policy.Condition, policy.CheckedCondition = &exprpb.Expr{ExprKind: &exprpb.Expr_ConstExpr{ConstExpr: constant}}, nil
	}
}

// settleMatcher makes a constant of an RBAC matcher that reads what the question does not say.
func (r *rehearsal) settleMatcher(matcher *xdsmatcherv3.Matcher) {
	if matcher == nil || !r.readsUnknown(matcher) {
		return
	}
	verdict := &rbacv3.Action{Action: rbacv3.RBAC_DENY}
	if r.lucky {
		verdict.Action = rbacv3.RBAC_ALLOW
	}
	action := &xdsmatcherv3.Matcher_OnMatch_Action{Action: &xdscorev3.TypedExtensionConfig{TypedConfig: compile.Pack(verdict)}}
	matcher.MatcherType, matcher.OnNoMatch = nil, &xdsmatcherv3.Matcher_OnMatch{OnMatch: action}
}

func (r *rehearsal) readsUnknown(matcher *xdsmatcherv3.Matcher) (unknown bool) {
	visit(matcher, func(msg proto.Message) {
		switch msg.(type) {
		case *networkv3.SourceIPInput, *networkv3.SourcePortInput, *networkv3.DirectSourceIPInput, *networkv3.SourceTypeInput,
			*networkv3.DestinationIPInput, *environmentv3.Config, *fractionv3.RuntimeFraction, *xdsmatcherv3.CelMatcher:
			unknown = true
		case *networkv3.DynamicMetadataInput:
			unknown = unknown || r.unfetchedKeys
		}
	})
	return unknown
}
