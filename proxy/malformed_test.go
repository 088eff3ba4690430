package proxy_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime/debug"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/config"
	"github.com/sendling/sendling/proxy"
)

// Compilers run even on what the checker has refused, so that one run shows every problem.
func TestMalformedBootstrapsDoNotPanic(t *testing.T) {
	template, err := os.ReadFile("../cmd/sendling/internal/demo/envoy.yaml")
	if err != nil {
		t.Fatal(err)
	}
	demo := regexp.MustCompile(`{{\.\w+}}`).ReplaceAllString(string(template), "1")
	demo = regexp.MustCompile(`{{printf .*?}}`).ReplaceAllString(demo, "text")
	m := newMutator(t)
	for _, text := range []string{demo, greeter} {
		bootstrap, err := config.Read(config.Source{YAML: text})
		if err != nil {
			t.Fatal(err)
		}
		if err := proxy.Validate(bootstrap); err != nil {
			t.Fatal(err)
		}
		m.run(bootstrap.Proto())
	}
	if m.refused == 0 {
		t.Error("no mutant was refused, so none was malformed")
	}
}

func TestCheckingStopsAfterTheProblemsThatAreShown(t *testing.T) {
	const (
		tlsTypes   = "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3."
		trustFromV = "{validation_context: {trusted_ca: {environment_variable: V}}}"
	)
	for list, entry := range map[string]string{
		"secrets":   "{name: a, generic_secret: {secret: {environment_variable: V}}},",
		"clusters":  "{name: '', transport_socket: {name: tls, typed_config: {'@type': " + tlsTypes + "UpstreamTlsContext, common_tls_context: " + trustFromV + "}}},",
		"listeners": "{filter_chains: [{transport_socket: {name: tls, typed_config: {'@type': " + tlsTypes + "DownstreamTlsContext, common_tls_context: " + trustFromV + "}}}]},",
	} {
		bootstrap, err := config.Read(config.Source{YAML: "static_resources: {" + list + ": [" + strings.Repeat(entry, 300) + "]}"})
		if err != nil {
			t.Fatal(err)
		}
		var compiled atomic.Int64
		err = proxy.Validate(bootstrap, proxy.WithEnvironment(func(string) (string, bool) { compiled.Add(1); return "", false }))
		if lines := strings.Split(fmt.Sprint(err), "\n"); len(lines) != 101 || !strings.Contains(lines[100], "more problems") {
			t.Errorf("%s: got %d lines, ending in %q", list, len(lines), lines[len(lines)-1])
		}
		if n := compiled.Load(); n == 0 || n >= 300 {
			t.Errorf("%s: the variable was read %d times", list, n)
		}
	}
}

// mutator removes and empties each field in turn, and adds those that are absent.
type mutator struct {
	t       *testing.T
	path    string
	seen    map[mutation]bool
	refused int
}

// mutation is made once, wherever else its field appears.
type mutation struct {
	parent, field protoreflect.FullName
	present       bool
}

func newMutator(t *testing.T) *mutator {
	return &mutator{t: t, path: filepath.Join(t.TempDir(), "mutant.pb"), seen: make(map[mutation]bool)}
}

func (m *mutator) run(root proto.Message) {
	const addedLevels = 2
	m.mutate(root.ProtoReflect(), "", addedLevels, func(field protoreflect.FullName) { m.validate(root, field) })
}

func (m *mutator) validate(root proto.Message, changed protoreflect.FullName) {
	defer func() {
		if cause := recover(); cause != nil {
			m.t.Errorf("changing %s: panic: %v\n%s", changed, cause, debug.Stack())
		}
	}()
	data, err := proto.Marshal(root)
	if err != nil {
		m.t.Fatal(err)
	}
	if err := os.WriteFile(m.path, data, 0o600); err != nil {
		m.t.Fatal(err)
	}
	if bootstrap, err := config.Read(config.Source{Path: m.path}); err != nil || proxy.Validate(bootstrap) != nil {
		m.refused++
	}
}

// mutate calls try after each change to msg, and leaves msg as it was.
func (m *mutator) mutate(msg protoreflect.Message, parent protoreflect.FullName, levels int, try func(protoreflect.FullName)) {
	if packed, ok := msg.Interface().(*anypb.Any); ok {
		m.mutatePacked(packed, parent, levels, try)
		return
	}
	original := proto.Clone(msg.Interface())
	restore := func() {
		proto.Reset(msg.Interface())
		proto.Merge(msg.Interface(), original)
	}
	fields := msg.Descriptor().Fields()
	for i := range fields.Len() {
		field := fields.Get(i)
		present := msg.Has(field)
		for _, child := range children(msg, field) {
			m.mutate(child, field.FullName(), levels, try)
		}
		key := mutation{parent, field.FullName(), present}
		if m.seen[key] || !present && levels == 0 {
			continue
		}
		m.seen[key] = true
		if present {
			msg.Clear(field)
			try(field.FullName())
		}
		if setEmpty(msg, field) {
			try(field.FullName())
			for _, child := range children(msg, field) {
				m.mutate(child, "", levels-1, try)
			}
		}
		restore()
	}
}

func (m *mutator) mutatePacked(packed *anypb.Any, parent protoreflect.FullName, levels int, try func(protoreflect.FullName)) {
	inner, err := packed.UnmarshalNew()
	if err != nil {
		return
	}
	original := packed.GetValue()
	m.mutate(inner.ProtoReflect(), parent, levels, func(field protoreflect.FullName) {
		if packed.Value, err = proto.Marshal(inner); err != nil {
			m.t.Fatal(err)
		}
		try(field)
	})
	packed.Value = original
}

// setEmpty gives field an empty value or one empty element, unless that is the same as leaving it out.
func setEmpty(msg protoreflect.Message, field protoreflect.FieldDescriptor) bool {
	value := msg.NewField(field)
	switch {
	case field.IsList():
		value.List().Append(value.List().NewElement())
	case field.IsMap():
		value.Map().Set(field.MapKey().Default().MapKey(), value.Map().NewValue())
	case !field.HasPresence():
		return false
	}
	msg.Set(field, value)
	return true
}

func children(msg protoreflect.Message, field protoreflect.FieldDescriptor) (list []protoreflect.Message) {
	switch value := msg.Get(field); {
	case !msg.Has(field) || field.Message() == nil || field.IsMap() && field.MapValue().Message() == nil:
	case field.IsList():
		for i := range value.List().Len() {
			list = append(list, value.List().Get(i).Message())
		}
	case field.IsMap():
		for _, entry := range value.Map().Range {
			list = append(list, entry.Message())
		}
	default:
		list = append(list, value.Message())
	}
	return list
}
