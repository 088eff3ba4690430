package matcher

import (
	"slices"

	matcherv3 "github.com/envoyproxy/go-control-plane/envoy/type/matcher/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile"
)

// Metadata reports whether metadata, by namespace, matches.
type Metadata func(metadata map[string]*structpb.Struct) bool

// CompileMetadata compiles a MetadataMatcher.
func CompileMetadata(s compile.Scope, cfg *matcherv3.MetadataMatcher) Metadata {
	matches := CompileValue(s.Field("value"), cfg.GetValue())
	return func(metadata map[string]*structpb.Struct) bool {
		var value *structpb.Value
		within := metadata[cfg.GetFilter()]
		for _, segment := range cfg.GetPath() {
			value = within.GetFields()[segment.GetKey()]
			within = value.GetStructValue()
		}
		return matches(value) != cfg.GetInvert()
	}
}

// Value reports whether a value of metadata matches. It is given nil for one that is missing.
type Value func(value *structpb.Value) bool

// CompileValue compiles a ValueMatcher.
func CompileValue(s compile.Scope, cfg *matcherv3.ValueMatcher) Value {
	switch m := cfg.GetMatchPattern().(type) {
	case *matcherv3.ValueMatcher_PresentMatch:
		return func(v *structpb.Value) bool { return m.PresentMatch && v.GetKind() != nil }
	case *matcherv3.ValueMatcher_NullMatch_:
		return ofKind(func(*structpb.Value_NullValue) bool { return true })
	case *matcherv3.ValueMatcher_BoolMatch:
		return ofKind(func(v *structpb.Value_BoolValue) bool { return v.BoolValue == m.BoolMatch })
	case *matcherv3.ValueMatcher_DoubleMatch:
		return ofKind(func(v *structpb.Value_NumberValue) bool { return matchesNumber(m.DoubleMatch, v.NumberValue) })
	case *matcherv3.ValueMatcher_StringMatch:
		matches := CompileString(s.Field("string_match"), m.StringMatch)
		return ofKind(func(v *structpb.Value_StringValue) bool { return matches(v.StringValue) })
	case *matcherv3.ValueMatcher_ListMatch:
		matches := CompileValue(s.Field("list_match").Field("one_of"), m.ListMatch.GetOneOf())
		return func(v *structpb.Value) bool { return slices.ContainsFunc(v.GetListValue().GetValues(), matches) }
	}
	var alternatives []Value
	for i, alternative := range cfg.GetOrMatch().GetValueMatchers() {
		alternatives = append(alternatives, CompileValue(s.Field("or_match").Field("value_matchers").Index(i), alternative))
	}
	return func(v *structpb.Value) bool {
		return slices.ContainsFunc(alternatives, func(matches Value) bool { return matches(v) })
	}
}

func ofKind[Kind any](matches func(Kind) bool) Value {
	return func(v *structpb.Value) bool {
		kind, ok := v.GetKind().(Kind)
		return ok && matches(kind)
	}
}

func matchesNumber(cfg *matcherv3.DoubleMatcher, n float64) bool {
	if within := cfg.GetRange(); within != nil {
		return within.GetStart() <= n && n < within.GetEnd()
	}
	return n == cfg.GetExact()
}
