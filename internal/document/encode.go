package document

import (
	"bytes"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

// EncodeYAML writes msg as YAML that [Decode] reads back. It hides nothing.
func EncodeYAML(msg proto.Message) ([]byte, error) {
	encoded, err := protojson.MarshalOptions{UseProtoNames: true}.Marshal(msg)
	if err != nil {
		return nil, err
	}
	var root yaml.Node
	if err := yaml.Unmarshal(encoded, &root); err != nil {
		return nil, err
	}
	restyle(&root)
	var text bytes.Buffer
	encoder := yaml.NewEncoder(&text)
	encoder.SetIndent(2)
	if err := encoder.Encode(&root); err != nil {
		return nil, err
	}
	return text.Bytes(), encoder.Close()
}

// restyle drops JSON's brackets, and those quotes that change nothing.
func restyle(node *yaml.Node) {
	quoted := node.Kind == yaml.ScalarNode && node.Style == yaml.DoubleQuotedStyle
	node.Style = 0
	if bare, _ := classify(&yaml.Node{Kind: yaml.ScalarNode, Value: node.Value}); quoted && bare != textKind {
		node.Style = yaml.DoubleQuotedStyle
	}
	for _, child := range node.Content {
		restyle(child)
	}
}
