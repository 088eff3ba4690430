package proxy_test

import (
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"
	"go.uber.org/goleak"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/anypb"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
	"github.com/sendling/sendling/config"
	"github.com/sendling/sendling/internal/document"
	"github.com/sendling/sendling/internal/shortfile"
	"github.com/sendling/sendling/proxy"
)

// FuzzValidate decodes a bootstrap or a short file, edits its messages, and compiles the result.
// Validation starts nothing, and confine keeps what it reads within an empty folder.
func FuzzValidate(f *testing.F) {
	examples, _ := filepath.Glob("../examples/*.yaml")
	texts := []string{greeter}
	for _, name := range examples {
		text, err := os.ReadFile(name)
		if err != nil {
			f.Fatal(err)
		}
		texts = append(texts, string(text))
	}
	for i, text := range texts {
		// Without comments, more of the fuzzer's changes mean something.
		if root := decodeEither(text); root != nil {
			bare, _ := document.EncodeYAML(root)
			f.Add(string(bare), uint64(0), []byte{}, "")
			f.Add(string(bare), uint64(i+1)<<32, []byte{}, "a.test")
		}
	}
	known, empty := readCatalogue(f), f.TempDir()
	f.Fuzz(func(t *testing.T, text string, seed uint64, edits []byte, word string) {
		root := decodeEither(text)
		if root == nil {
			return
		}
		// Another seed leaps to a far-off configuration, and the edits then explore around it.
		leap := make([]byte, min(seed, 1)*1000)
		_, _ = rand.NewChaCha8(sha256.Sum256(fmt.Append(nil, seed))).Read(leap)
		for _, tape := range [][]byte{leap, edits[:min(len(edits), 1000)]} {
			(&editor{catalogue: known, tape: tape, word: strings.ToValidUTF8(word, "é")}).run(root.ProtoReflect())
		}
		confine(root.ProtoReflect())
		t.Chdir(empty)
		validateInEachForm(t, root)
	})
}

// decodeEither returns all that made sense of text, or nil.
func decodeEither(text string) (root proto.Message) {
	input := document.Peek("c.yaml", []byte(text))
	keys := input.TopLevelKeys()
	if root = new(bootstrapv3.Bootstrap); shortfile.Recognises(keys) {
		root = new(egressv1.File)
	}
	if len(keys) == 0 || slices.Contains(keys, "grants") {
		return nil
	}
	if _, err := input.Decode(root); err != nil {
		return nil
	}
	return root
}

func validateInEachForm(t *testing.T, root proto.Message) {
	running := goleak.IgnoreCurrent()
	forms := make(map[string][]byte)
	if text, err := protojson.Marshal(root); err == nil {
		forms["c.json"] = text
	}
	if _, isBootstrap := root.(*bootstrapv3.Bootstrap); isBootstrap {
		forms["c.pb"], _ = proto.Marshal(root)
	}
	verdicts := make(map[string]error)
	for name, data := range forms {
		if err := os.WriteFile(name, data, 0o600); err != nil {
			t.Fatal(err)
		}
		bootstrap, err := config.Read(config.Source{Path: name})
		if err == nil {
			err = proxy.Validate(bootstrap)
		}
		verdicts[name] = err
		_ = os.Remove(name)
		if text := fmt.Sprint(err); err != nil && (!strings.HasPrefix(text, name) || strings.Contains(text, "runtime error")) {
			t.Errorf("%v\nis refused with %q, which does not start with the file's name, or hides a panic", root, text)
		}
	}
	if len(forms) == 2 && proto.Size(root) > 0 && (verdicts["c.json"] == nil) != (verdicts["c.pb"] == nil) {
		t.Errorf("%v\nas JSON: %v\nin binary: %v", root, verdicts["c.json"], verdicts["c.pb"])
	}
	if left, _ := os.ReadDir("."); len(left) > 0 {
		t.Errorf("validating %v made %v", root, left)
	}
	goleak.VerifyNone(t, running)
}

// confine rewrites every text that would lead out of the working directory if it were taken for
// a file's name. It spares only the messages in which a path is a request's.
func confine(msg protoreflect.Message) {
	if packed, ok := msg.Interface().(*anypb.Any); ok {
		if inner, err := packed.UnmarshalNew(); err != nil {
			packed.Value = nil
		} else {
			confine(inner.ProtoReflect())
			packed.Value, _ = proto.Marshal(inner)
		}
		return
	}
	msg.SetUnknown(nil)
	confined := func(field protoreflect.FieldDescriptor, value protoreflect.Value) protoreflect.Value {
		switch {
		case field.Message() != nil:
			confine(value.Message())
		case field.Kind() == protoreflect.StringKind && !holdsRequestPaths(field):
			text := strings.ReplaceAll(value.String(), "..", "_")
			if bare := strings.TrimSpace(text); strings.HasPrefix(bare, "/") || filepath.IsAbs(bare) {
				text = "_" + bare
			}
			return protoreflect.ValueOfString(text)
		}
		return value
	}
	for field, value := range msg.Range {
		switch {
		case field.IsList():
			for i := range value.List().Len() {
				value.List().Set(i, confined(field, value.List().Get(i)))
			}
		case field.IsMap():
			for key, entry := range value.Map().Range {
				value.Map().Set(key, confined(field.MapValue(), entry))
			}
		default:
			msg.Set(field, confined(field, value))
		}
	}
}

func holdsRequestPaths(field protoreflect.FieldDescriptor) bool {
	switch field.ParentFile().Package() {
	case "envoy.config.route.v3", "envoy.type.matcher.v3", "xds.type.matcher.v3":
		return true
	case "sendling.egress.v1":
		return field.Name() == "allow" || field.Name() == "pattern"
	}
	return field.Name() == "path_template" || field.Name() == "path_template_rewrite"
}
