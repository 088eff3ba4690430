package document

import (
	"path/filepath"
	"strings"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/proto"
)

// Input is a file whose kind is yet to be told.
type Input struct {
	name string
	data []byte
	// root is nil unless data has been parsed without a fault.
	root *yaml.Node
}

// Peek parses a YAML or JSON document, unless it is large. Any fault waits for [Input.Decode].
func Peek(name string, data []byte) Input {
	// Finding the line of a syntax error takes many parses, and Decode will do it again.
	const largest = 1 << 20
	in := Input{name: name, data: data}
	extension := strings.ToLower(filepath.Ext(name))
	if len(data) > largest || extension == ".pb" || extension == ".pb_text" {
		return in
	}
	if text, failure := toUTF8(data); failure == nil {
		in.root, _ = parse(text, isNamedYAML(extension), maxWeight)
	}
	return in
}

// TopLevelKeys returns the keys by which a document's kind can be told, or none if it was not parsed.
func (in Input) TopLevelKeys() (keys []string) {
	if in.root == nil {
		return nil
	}
	for _, e := range entries(in.root) {
		keys = append(keys, e.key)
	}
	return keys
}

// Decode is [Decode], without parsing again what [Peek] has.
func (in Input) Decode(into proto.Message, opts ...Option) (*Document, error) {
	if in.root == nil {
		return Decode(in.name, in.data, into, opts...)
	}
	proto.Reset(into)
	doc := newDocument(in.name, opts)
	doc.decodeRoot(in.root, into)
	return doc, nil
}
