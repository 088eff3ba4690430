// Package cel compiles expressions of the Common Expression Language, and evaluates them
// over Envoy's attributes. Nothing is built until the first expression is compiled.
package cel

import (
	"errors"
	"fmt"
	"time"

	celgo "cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	xdstypev3 "github.com/cncf/xds/go/xds/type/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	exprpb "google.golang.org/genproto/googleapis/api/expr/v1alpha1"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
)

// Input is what an expression sees. Any part may be missing, and its attributes then are.
type Input struct {
	Request  *message.Request
	Response *message.Response
	// Trailer is the response's.
	Trailer *message.Header
	// Info defaults to the request's, and Conn to Info's.
	Info *message.Info
	Conn *message.Conn
	// End is zero while the exchange is under way.
	End time.Time
	// Redact, if not nil, replaces each header before [Expression.Eval] sees it. The path and
	// the query come from the header ":path", and filter state is passed with no name.
	Redact func(header, value string) string
}

// Options are the surroundings of an expression.
type Options struct {
	// Config turns on the string functions that Envoy leaves off. It may be nil.
	Config *corev3.CelExpressionConfig
	// Node is xds.node, which is refused if this is nil.
	Node *corev3.Node
}

// Expression is safe for concurrent use. The compilers return nil for one that they refuse.
type Expression struct {
	program celgo.Program
	node    ref.Val
	// readsResponse is true if any response.* attribute is named.
	readsResponse bool
}

// CompileText compiles an expression's source.
func CompileText(s compile.Scope, text string, opts Options) *Expression {
	ast, issues := environment().Parse(text)
	if issues.Err() != nil {
		// The parser's own message quotes the expression, which may be there to match a credential.
		at := issues.Errors()[0].Location
		s.Fail(fmt.Sprintf("this is not a CEL expression: it goes wrong at line %d, column %d", at.Line(), at.Column()+1),
			`write it as in request.headers['x-id'] == '7'`)
		return nil
	}
	parsed, err := celgo.AstToParsedExpr(ast)
	if err != nil {
		s.Fail("this expression cannot be represented", "simplify it")
		return nil
	}
	return CompileParsed(s, parsed.GetExpr(), opts)
}

// CompileParsed compiles a syntax tree. Like Envoy, it takes a checked expression's tree
// without the types, which are tested as the expression runs.
func CompileParsed(s compile.Scope, tree *exprpb.Expr, opts Options) *Expression {
	tree = proto.CloneOf(tree)
	review := review{Options: opts}
	if review.visit(tree); review.cause != "" {
		s.Fail(review.cause, review.fix)
		return nil
	}
	program, err := environment().Program(celgo.ParsedExprToAst(&exprpb.ParsedExpr{Expr: tree}), celgo.EvalOptions(celgo.OptOptimize))
	if err != nil {
		s.Fail("a constant or a regular expression in this CEL expression is not valid",
			"check its conversions, and use RE2 syntax in matches()")
		return nil
	}
	e := &Expression{program: program, readsResponse: review.readsResponse}
	if review.readsXDS && opts.Node != nil {
		e.node = messageValue(opts.Node)
	}
	return e
}

// CompileXDS compiles whichever form a CelExpression holds.
func CompileXDS(s compile.Scope, cfg *xdstypev3.CelExpression, opts Options) *Expression {
	switch {
	case cfg.GetCelExprChecked() != nil:
		return compileCanonical(s.Field("cel_expr_checked"), cfg.GetCelExprChecked().GetExpr(), opts)
	case cfg.GetCelExprParsed() != nil:
		return compileCanonical(s.Field("cel_expr_parsed"), cfg.GetCelExprParsed().GetExpr(), opts)
	case cfg.GetCheckedExpr() != nil:
		return CompileParsed(s.Field("checked_expr"), cfg.GetCheckedExpr().GetExpr(), opts)
	case cfg.GetParsedExpr() != nil:
		return CompileParsed(s.Field("parsed_expr"), cfg.GetParsedExpr().GetExpr(), opts)
	case cfg.GetCelExprString() != "":
		return CompileText(s.Field("cel_expr_string"), cfg.GetCelExprString(), opts)
	}
	s.Fail("there is no expression", "set cel_expr_string, cel_expr_parsed or cel_expr_checked")
	return nil
}

// compileCanonical takes a cel.expr.Expr, which has the same encoding as its forerunner.
func compileCanonical(s compile.Scope, canonical proto.Message, opts Options) *Expression {
	var tree exprpb.Expr
	encoded, err := proto.Marshal(canonical)
	if err != nil || proto.Unmarshal(encoded, &tree) != nil {
		s.Fail("this is not a valid syntax tree", "check what produced it")
		return nil
	}
	return CompileParsed(s, &tree, opts)
}

// ReadsResponse reports whether the expression names an attribute of the response.
func (e *Expression) ReadsResponse() bool { return e.readsResponse }

// The library's own errors may quote a value, so they are not passed on.
var (
	errEvaluation = errors.New("the CEL expression names a missing attribute or key, or mixes types")
	errNotBool    = errors.New("the CEL expression is neither true nor false")
)

// Match evaluates a condition, and is false with any error. Only the verdict leaves it, so
// it sees headers and filter state as they are.
func (e *Expression) Match(in Input) (bool, error) {
	result, err := e.run(&attributes{Input: in})
	if err != nil {
		return false, err
	}
	verdict, ok := result.(types.Bool)
	if !ok {
		return false, errNotBool
	}
	return bool(verdict), nil
}

// Eval returns a value that may be logged or sent on: injected credentials and secret filter
// state read as [message.Redacted]. The value is valid as long as the input is.
func (e *Expression) Eval(in Input) (Value, error) {
	result, err := e.run(&attributes{Input: in, discreet: true})
	return Value{result}, err
}

func (e *Expression) run(a *attributes) (ref.Val, error) {
	if a.Info == nil && a.Request != nil {
		a.Info = a.Request.Info
	}
	if a.Conn == nil && a.Info != nil {
		a.Conn = a.Info.Conn
	}
	a.node = e.node
	result, _, err := e.program.Eval(a)
	if err != nil || types.IsUnknownOrError(result) {
		return nil, errEvaluation
	}
	return result, nil
}
