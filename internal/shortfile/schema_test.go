package shortfile

import (
	"bytes"
	"encoding/json"
	"flag"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/reflect/protoreflect"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
)

const schemaPath = "../../docs/short-file.schema.json"

var update = flag.Bool("update", false, "rewrite the JSON Schema")

// schema is the part of JSON Schema that we write.
type schema struct {
	Schema      string             `json:"$schema,omitempty"`
	Title       string             `json:"title,omitempty"`
	Description string             `json:"description,omitempty"`
	Ref         string             `json:"$ref,omitempty"`
	Type        []string           `json:"type,omitempty"`
	Pattern     string             `json:"pattern,omitempty"`
	AnyOf       []*schema          `json:"anyOf,omitempty"`
	Items       *schema            `json:"items,omitempty"`
	Required    []string           `json:"required,omitempty"`
	Properties  map[string]*schema `json:"properties,omitempty"`
	Others      json.RawMessage    `json:"additionalProperties,omitempty"`
	Defs        map[string]*schema `json:"$defs,omitempty"`
}

type schemaWriter struct {
	defs map[string]*schema
}

func (w schemaWriter) message(message protoreflect.MessageDescriptor) *schema {
	if message.FullName() == "google.protobuf.Duration" {
		return &schema{Type: []string{"string"}, Pattern: `^([0-9.]+(ms|s|m|h))+$`}
	}
	name := string(message.Name())
	if w.defs[name] == nil {
		comments := w.comments(message)
		def := &schema{Type: []string{"object"}, Description: comments[name], Properties: map[string]*schema{}, Others: json.RawMessage("false")}
		w.defs[name] = def
		for i := range message.Fields().Len() {
			field := message.Fields().Get(i)
			property := w.field(field)
			property.Description, def.Properties[string(field.Name())] = comments[string(field.Name())], property
		}
	}
	return &schema{Ref: "#/$defs/" + name}
}

func (w schemaWriter) field(field protoreflect.FieldDescriptor) *schema {
	switch {
	case field.IsMap():
		return &schema{Type: []string{"object"}, Others: must(json.Marshal(w.value(field.MapValue())))}
	case field.IsList():
		return &schema{AnyOf: []*schema{{Type: []string{"array"}, Items: w.value(field)}, w.value(field)}}
	}
	return w.value(field)
}

func (w schemaWriter) value(field protoreflect.FieldDescriptor) *schema {
	switch field.Kind() {
	case protoreflect.MessageKind:
		return w.message(field.Message())
	case protoreflect.BoolKind:
		return &schema{Type: []string{"boolean"}}
	case protoreflect.StringKind:
		// A port or an id needs no quotes.
		return &schema{Type: []string{"string", "integer"}}
	}
	return &schema{Type: []string{"integer"}}
}

// comments returns those of a message and its fields by name. Generated code does not keep them.
func (w schemaWriter) comments(message protoreflect.MessageDescriptor) map[string]string {
	text := must(os.ReadFile(filepath.Join("../../api", strings.TrimPrefix(message.ParentFile().Path(), "sendling/"))))
	definition := regexp.MustCompile(`(?m)(^//.*\n)*^message ` + string(message.Name()) + ` \{\n(.*\n)*?\}`).Find(text)
	comments := make(map[string]string)
	for _, found := range regexp.MustCompile(`(?m)((?:^ *//.*\n)+).* (\w+) (?:= \d+;|\{)`).FindAllStringSubmatch(string(definition), -1) {
		comments[found[2]] = strings.Join(strings.Fields(regexp.MustCompile(`(?m)^ *//`).ReplaceAllString(found[1], "")), " ")
	}
	return comments
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestTheSchemaIsCurrent(t *testing.T) {
	w := schemaWriter{defs: make(map[string]*schema)}
	root := w.message(new(egressv1.File).ProtoReflect().Descriptor())
	root.Schema, root.Title, root.Defs = "https://json-schema.org/draft/2020-12/schema", "Sendling's short file", w.defs
	w.defs["Upstream"].Required = []string{"host"}
	want := append(must(json.MarshalIndent(root, "", " ")), '\n')
	if *update {
		if err := os.WriteFile(schemaPath, want, 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if !bytes.Equal(must(os.ReadFile(schemaPath)), want) {
		t.Error("the schema is out of date; run make generate")
	}
}

func TestAValidatorAgreesWithTheSchema(t *testing.T) {
	validator := must(jsonschema.NewCompiler().Compile(schemaPath))
	for text, valid := range map[string]bool{
		string(must(os.ReadFile("../../examples/egress.yaml"))):                                     true,
		"{listen: 3128, upstreams: [{host: a.test, allow: GET /**, header: {name: x, secret: s}}]}": true,
		"secrets: {a: {oauth2: {client: {secret: {file: f}}}, refresh: 5m}}":                        true,
		"upstreams: [{host: a.test, baerer: s}]":                                                    false,
		"upstreams: [{bearer: s}]":                                                                  false,
		"secrets: {a: token}":                                                                       false,
	} {
		var document map[string]any
		if err := yaml.Unmarshal([]byte(text), &document); err != nil {
			t.Fatal(err)
		}
		if err := validator.Validate(document); (err == nil) != valid {
			t.Errorf("%s: %v", text, err)
		}
	}
}
