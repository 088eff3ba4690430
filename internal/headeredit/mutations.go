package headeredit

import (
	"strings"

	mutationv3 "github.com/envoyproxy/go-control-plane/envoy/config/common/mutation_rules/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// Tables lists the fields that [CompileMutations] handles.
func Tables() []support.Table {
	return []support.Table{
		support.Honour(&mutationv3.HeaderMutation{}, "remove", "append", "remove_on_match"),
		support.Honour(&mutationv3.HeaderMutation_RemoveOnMatch{}, "key_matcher"),
	}
}

// Mutations are a list of HeaderMutations. Unlike [Edits], each sees the work of those before it.
type Mutations []func(header *message.Header, in format.Input)

// Apply makes the changes in order. For a response or its trailers in.Response must be set,
// which is what keeps a value made from a credential from the client.
func (m Mutations) Apply(header *message.Header, in format.Input) {
	for _, mutate := range m {
		mutate(header, in)
	}
}

// CompileMutations compiles changes to a request or its trailers. s is the list's position.
func CompileMutations(s compile.Scope, list []*mutationv3.HeaderMutation) (mutations Mutations) {
	advice := Advice{
		Reserved: "change the host and the path with the route's rewrites",
		Framing:  "remove this mutation",
	}
	for i, cfg := range list {
		switch action := cfg.GetAction().(type) {
		case *mutationv3.HeaderMutation_Remove:
			name := editableName(s.Index(i).Field("remove"), action.Remove, advice)
			mutations = append(mutations, func(header *message.Header, _ format.Input) { header.Del(name) })
		case *mutationv3.HeaderMutation_Append:
			a := compileAddition(s.Index(i).Field("append"), action.Append, advice)
			mutations = append(mutations, func(header *message.Header, in format.Input) {
				if field, ok := a.evaluate(header, in); ok {
					a.write(header, field)
				}
			})
		case *mutationv3.HeaderMutation_RemoveOnMatch_:
			matches := matcher.CompileString(s.Index(i).Field("remove_on_match").Field("key_matcher"), action.RemoveOnMatch.GetKeyMatcher())
			mutations = append(mutations, func(header *message.Header, _ format.Input) {
				header.DelFunc(func(f message.Field) bool { return matches(f.Name) })
			})
		}
	}
	return mutations
}

// CompileResponseMutations is [CompileMutations] for what a client will see.
func CompileResponseMutations(s compile.Scope, list []*mutationv3.HeaderMutation) Mutations {
	for i, cfg := range list {
		RefuseEnvironment(s.Index(i).Field("append").Field("header").Field("value"), cfg.GetAppend().GetHeader().GetValue(), "the client would see it")
	}
	return CompileMutations(s, list)
}

// RefuseEnvironment is for a format string whose result may hold no credential, which an
// environment variable counts as.
func RefuseEnvironment(s compile.Scope, text, exposure string) {
	if strings.Contains(text, "%ENVIRONMENT(") {
		s.Failf("write the value itself in the configuration", "an environment variable may hold a secret, and %s", exposure)
	}
}
