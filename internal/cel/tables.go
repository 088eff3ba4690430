package cel

import (
	"cel.dev/expr"
	xdstypev3 "github.com/cncf/xds/go/xds/type/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	exprpb "google.golang.org/genproto/googleapis/api/expr/v1alpha1"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/support"
)

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	tables := []support.Table{
		support.Honour(&corev3.CelExpressionConfig{}, "enable_string_conversion", "enable_string_concat", "enable_string_functions"),
		support.Honour(&xdstypev3.CelExpression{}, "parsed_expr", "checked_expr", "cel_expr_parsed", "cel_expr_checked", "cel_expr_string"),
	}
	// The syntax tree has two packages that are alike.
	both := func(older, newer proto.Message, fields ...string) {
		tables = append(tables, support.Honour(older, fields...), support.Honour(newer, fields...))
	}
	both(&exprpb.Expr{}, &expr.Expr{}, "id", "const_expr", "ident_expr", "select_expr", "call_expr", "list_expr", "struct_expr")
	both(&exprpb.Constant{}, &expr.Constant{},
		"null_value", "bool_value", "int64_value", "uint64_value", "double_value", "string_value", "bytes_value")
	both(&exprpb.Expr_Ident{}, &expr.Expr_Ident{}, "name")
	both(&exprpb.Expr_Select{}, &expr.Expr_Select{}, "operand", "field", "test_only")
	both(&exprpb.Expr_Call{}, &expr.Expr_Call{}, "target", "function", "args")
	both(&exprpb.Expr_CreateList{}, &expr.Expr_CreateList{}, "elements")
	both(&exprpb.Expr_CreateStruct{}, &expr.Expr_CreateStruct{}, "entries")
	both(&exprpb.Expr_CreateStruct_Entry{}, &expr.Expr_CreateStruct_Entry{}, "id", "map_key", "value")

	const positions, checked = "it only relates the tree to its source", "as in Envoy, types are tested as the expression runs"
	for _, parsed := range []proto.Message{&exprpb.ParsedExpr{}, &expr.ParsedExpr{}} {
		tables = append(tables, support.Honour(parsed, "expr").Harmless(positions, "source_info"))
	}
	for _, typed := range []proto.Message{&exprpb.CheckedExpr{}, &expr.CheckedExpr{}} {
		tables = append(tables, support.Honour(typed, "expr").
			Harmless(positions, "source_info", "expr_version").Harmless(checked, "reference_map", "type_map"))
	}
	return tables
}
