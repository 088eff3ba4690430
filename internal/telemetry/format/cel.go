package format

import (
	"github.com/sendling/sendling/internal/cel"
)

// CEL returns the input as an expression takes it.
func (in Input) CEL() cel.Input {
	return cel.Input{Request: in.Request, Response: in.Response, Trailer: in.Trailer, Info: in.Info, End: in.End}
}

// compileCEL compiles CEL(EXPRESSION), which is text, and TYPED_CEL(EXPRESSION), which keeps its type in JSON.
func compileCEL(c call) reader {
	expression, typed := cel.CompileText(c.scope, c.argument, c.opts.CEL), c.name == "TYPED_CEL"
	if expression == nil {
		return nil
	}
	return func(in Input) (v value) {
		input, sawToken := in.CEL(), false
		// A log's tokens go before the expression can disguise them.
		input.Redact = func(header, field string) string {
			redacted := in.Tokens.Redact(header, field)
			if in.forLog {
				return redacted
			}
			sawToken = sawToken || redacted != field
			return field
		}
		result, err := expression.Eval(input)
		switch {
		case err != nil:
		case typed:
			v = fromProto(result.Proto())
		default:
			v = text(result.String())
		}
		if sawToken && v.kind != missingKind {
			v.secrecy = confidential
		}
		return v
	}
}
