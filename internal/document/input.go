package document

import (
	"path/filepath"
	"strings"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
)

// Input is a file whose kind is yet to be told.
type Input struct {
	name string
	data []byte
	// root and failure are both nil for a protobuf format.
	root    *yaml.Node
	failure *unreadable
}

// Peek parses a YAML or JSON document. Any fault waits for [Input.Decode].
func Peek(name string, data []byte) Input {
	in := Input{name: name, data: data}
	extension := strings.ToLower(filepath.Ext(name))
	if len(data) > compile.MaxFileSize || extension == ".pb" || extension == ".pb_text" {
		return in
	}
	var text []byte
	if text, in.failure = toUTF8(data); in.failure == nil {
		in.root, in.failure = parse(text, isNamedYAML(extension), maxWeight)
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
	if in.root == nil && in.failure == nil {
		return Decode(in.name, in.data, into, opts...)
	}
	proto.Reset(into)
	doc := newDocument(in.name, opts)
	if in.failure != nil {
		return nil, doc.refuse(in.failure)
	}
	doc.decodeRoot(in.root, into)
	return doc, nil
}
