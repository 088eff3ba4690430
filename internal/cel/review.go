package cel

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"cel.dev/cel-go/common/operators"
	exprpb "google.golang.org/genproto/googleapis/api/expr/v1alpha1"
)

// review finds what would fail at every evaluation, so that it is refused instead. It may
// change the tree that it visits.
type review struct {
	Options
	// cause and fix are those of the first problem.
	cause, fix              string
	readsResponse, readsXDS bool
}

const listedFix = "docs/reference/matchers.md lists the attributes and functions"

func (r *review) refuse(fix, causeFormat string, args ...any) {
	if r.cause == "" {
		r.cause, r.fix = fmt.Sprintf(causeFormat, args...), fix
	}
}

func (r *review) visit(e *exprpb.Expr) {
	switch kind := e.GetExprKind().(type) {
	case *exprpb.Expr_ConstExpr:
		if kind.ConstExpr.GetConstantKind() == nil {
			r.refuse("check what produced it", "a constant of the CEL expression has no value")
		}
	case *exprpb.Expr_IdentExpr:
		r.name(kind.IdentExpr.GetName())
	case *exprpb.Expr_SelectExpr:
		r.member(kind.SelectExpr.GetOperand(), kind.SelectExpr.GetField())
		if kind.SelectExpr.GetTestOnly() && attributeNames(kind.SelectExpr.GetOperand().GetIdentExpr().GetName()) != nil {
			rewriteAsMembership(e)
		}
	case *exprpb.Expr_CallExpr:
		r.call(kind.CallExpr)
	case *exprpb.Expr_ListExpr:
		for _, element := range kind.ListExpr.GetElements() {
			r.visit(element)
		}
	case *exprpb.Expr_StructExpr:
		if kind.StructExpr.GetMessageName() != "" {
			r.refuse("use a map", "a CEL expression cannot build a message")
		}
		for _, entry := range kind.StructExpr.GetEntries() {
			r.visit(entry.GetMapKey())
			r.visit(entry.GetValue())
		}
	case *exprpb.Expr_ComprehensionExpr:
		r.refuse("use the in operator", "as in Envoy, a CEL expression cannot loop with all, exists, map or filter")
	default:
		r.refuse("check what produced it", "a part of the CEL expression is empty")
	}
}

// rewriteAsMembership turns has(request.host) into 'host' in request. The interpreter would
// take "request.host" for a variable, and return its value in place of true.
func rewriteAsMembership(has *exprpb.Expr) {
	field := &exprpb.Constant{ConstantKind: &exprpb.Constant_StringValue{StringValue: has.GetSelectExpr().GetField()}}
	has.ExprKind = &exprpb.Expr_CallExpr{CallExpr: &exprpb.Expr_Call{
		Function: operators.In,
		Args:     []*exprpb.Expr{{ExprKind: &exprpb.Expr_ConstExpr{ConstExpr: field}}, has.GetSelectExpr().GetOperand()},
	}}
}

func (r *review) member(operand *exprpb.Expr, field string) {
	if root := operand.GetIdentExpr().GetName(); attributeNames(root) != nil {
		r.name(root + "." + field)
	} else {
		r.visit(operand)
	}
}

// name takes an identifier, which a type checker may have left with dots.
func (r *review) name(name string) {
	root, attribute, qualified := strings.Cut(name, ".")
	r.readsResponse = r.readsResponse || root == "response"
	r.readsXDS = r.readsXDS || root == "xds"
	switch {
	case name == "xds.node" && r.Node == nil:
		r.refuse("write the value itself", "the CEL attribute xds.node is not available here")
	case qualified && slices.Contains(attributeNames(root), attribute):
	case !qualified && (attributeNames(root) != nil || root == "filter_state" || isTypeName(root)):
	default:
		r.refuse(listedFix, "the CEL attribute %q is not supported", name)
	}
}

func isTypeName(name string) bool {
	return slices.Contains([]string{"bool", "bytes", "double", "int", "list", "map", "null_type", "string", "type", "uint"}, name)
}

func (r *review) call(call *exprpb.Expr_Call) {
	function, target, args := call.GetFunction(), call.GetTarget(), call.GetArgs()
	if target.GetIdentExpr().GetName() == "re" {
		function, target = "re."+function, nil
	}
	r.function(function, args)
	if function == operators.Index && len(args) == 2 && isText(args[1]) {
		r.member(args[0], args[1].GetConstExpr().GetStringValue())
		return
	}
	if target != nil {
		r.visit(target)
	}
	for _, arg := range args {
		r.visit(arg)
	}
}

func (r *review) function(name string, args []*exprpb.Expr) {
	needs := func(option string, enabled bool) {
		if !enabled {
			r.refuse("set "+option+" in a cel_config, where the expression has one", "this CEL expression needs %s", option)
		}
	}
	operands := len(args)
	switch name {
	case "string":
		needs("enable_string_conversion", r.Config.GetEnableStringConversion())
	case "charAt", "indexOf", "join", "lastIndexOf", "lowerAscii", "replace", "split", "substring", "trim", "upperAscii":
		needs("enable_string_functions", r.Config.GetEnableStringFunctions())
	case operators.Add:
		needs("enable_string_concat", r.Config.GetEnableStringConcat() || !slices.ContainsFunc(args, isText))
		operands = 2
	case "re.extract", "re.capture", "re.captureN":
		if len(args) > 1 {
			if _, err := regexp.Compile(args[1].GetConstExpr().GetStringValue()); err != nil {
				r.refuse("use RE2 syntax", "the pattern of %s is not valid", name)
			}
		}
	case operators.Conditional:
		operands = 3
	case operators.LogicalAnd, operators.LogicalOr:
		operands = max(operands, 2)
	default:
		if arity := operators.Arity(name); arity > 0 {
			operands = arity
		}
	}
	switch {
	case !environment().HasFunction(name):
		r.refuse(listedFix, "the CEL function %q is not supported", name)
	case operands != len(args):
		r.refuse("check what produced it", "the CEL operator %q takes %d operands, not %d", name, operands, len(args))
	}
}

func isText(e *exprpb.Expr) bool {
	_, ok := e.GetConstExpr().GetConstantKind().(*exprpb.Constant_StringValue)
	return ok
}
