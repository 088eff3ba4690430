package format

import (
	"maps"
	"slices"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile"
)

// JSON is a compiled JSON object whose strings are templates. It is safe for concurrent use.
type JSON struct {
	root jsonNode
	opts Options
}

// jsonNode is a template, an object or list with members, or else a constant.
type jsonNode struct {
	// key is quoted and ends in a colon. It is empty in a list.
	key      string
	template *Template
	// brackets is "{}" or "[]".
	brackets string
	members  []jsonNode
	constant value
}

// CompileJSON compiles an object. A string that is one command alone keeps that command's
// type, and is null if the value is missing.
func CompileJSON(s compile.Scope, object *structpb.Struct, opts Options) *JSON {
	j := &JSON{opts: opts}
	j.root = j.compile(s, structpb.NewStructValue(object))
	return j
}

func (j *JSON) compile(s compile.Scope, v *structpb.Value) (node jsonNode) {
	switch kind := v.GetKind().(type) {
	case *structpb.Value_StringValue:
		node.template = CompileText(s, kind.StringValue, j.opts)
	case *structpb.Value_StructValue:
		node.brackets = "{}"
		fields := kind.StructValue.GetFields()
		for _, key := range slices.Sorted(maps.Keys(fields)) {
			member := j.compile(s.Key(key), fields[key])
			member.key = `"` + string(forJSON.appendLiteral(nil, key)) + `":`
			node.members = append(node.members, member)
		}
	case *structpb.Value_ListValue:
		node.brackets = "[]"
		for i, element := range kind.ListValue.GetValues() {
			node.members = append(node.members, j.compile(s.Index(i), element))
		}
	default:
		node.constant = fromProto(v)
	}
	return node
}

// Append appends the object and a newline, with secrets redacted.
func (j *JSON) Append(dst []byte, in Input) []byte {
	dst, _ = j.appendMembers(dst, &j.root, in)
	return append(dst, '\n')
}

// appendNode also reports whether there was anything to say.
func (j *JSON) appendNode(dst []byte, node *jsonNode, in Input) (_ []byte, present bool) {
	t := node.template
	switch {
	case node.brackets != "":
		return j.appendMembers(dst, node, in)
	case t == nil:
		return appendTyped(dst, node.constant)
	case len(t.parts) == 1 && t.parts[0].read != nil:
		return appendTyped(dst, t.parts[0].logged(in))
	}
	return append(t.appendEscaped(append(dst, '"'), in, forJSON), '"'), true
}

func (j *JSON) appendMembers(dst []byte, node *jsonNode, in Input) (_ []byte, present bool) {
	dst = append(dst, node.brackets[0])
	for i := range node.members {
		member, before := &node.members[i], len(dst)
		if present {
			dst = append(dst, ',')
		}
		var said bool
		if dst, said = j.appendNode(append(dst, member.key...), member, in); said || !j.opts.OmitEmpty {
			present = true
		} else {
			dst = dst[:before]
		}
	}
	return append(dst, node.brackets[1]), present
}

func appendTyped(dst []byte, v value) (_ []byte, present bool) {
	switch v.kind {
	case missingKind:
		return append(dst, "null"...), false
	case numberKind, jsonKind:
		return v.appendRaw(dst), true
	}
	return append(forJSON.appendValue(append(dst, '"'), v), '"'), true
}
