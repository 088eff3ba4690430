package document

import (
	"bytes"
	"encoding/json"
	"errors"
	"strconv"

	"go.yaml.in/yaml/v3"
)

// jsonNumberTag marks a number that stays one, where YAML's rules could make it text.
const jsonNumberTag = "!json-number"

// jsonParser turns JSON into the nodes that the same text would give as YAML.
type jsonParser struct {
	text      []byte
	tokens    *json.Decoder
	numberTag string
	// line is the line at offset.
	line, offset int
}

func parseJSON(text []byte, namedYAML bool) (*yaml.Node, *unreadable) {
	p := jsonParser{text: text, tokens: json.NewDecoder(bytes.NewReader(text)), line: 1}
	p.tokens.UseNumber()
	if !namedYAML {
		p.numberTag = jsonNumberTag
	}
	root, err := p.value()
	if err != nil {
		return nil, explainJSONError(text)
	}
	return root, nil
}

func (p *jsonParser) value() (*yaml.Node, error) {
	token, err := p.tokens.Token()
	if err != nil {
		return nil, err
	}
	end := int(p.tokens.InputOffset())
	p.line += bytes.Count(p.text[p.offset:end], []byte("\n"))
	p.offset = end

	node := &yaml.Node{Kind: yaml.ScalarNode, Line: p.line}
	switch token := token.(type) {
	case string:
		node.Value, node.Style = token, yaml.DoubleQuotedStyle
	case json.Number:
		node.Value, node.Tag = token.String(), p.numberTag
	case bool:
		node.Value = strconv.FormatBool(token)
	case json.Delim:
		node.Kind = yaml.SequenceNode
		if token == '{' {
			node.Kind = yaml.MappingNode
		}
		err = p.children(node)
	}
	return node, err
}

func (p *jsonParser) children(parent *yaml.Node) error {
	for p.tokens.More() {
		child, err := p.value()
		if err != nil {
			return err
		}
		parent.Content = append(parent.Content, child)
	}
	_, err := p.tokens.Token() // the closing bracket
	return err
}

// explainJSONError leaves out the library's message, which quotes a character of the input.
func explainJSONError(text []byte) *unreadable {
	text = bytes.TrimRight(text, " \t\n")
	offset := len(text)
	if syntax, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(text, new(json.RawMessage))); ok {
		offset = int(syntax.Offset)
	}
	failure := &unreadable{
		line:  1 + bytes.Count(text[:max(offset-1, 0)], []byte("\n")),
		cause: "invalid JSON",
		fix:   "check the commas, quotes and brackets on this line and the one before; JSON has no comments",
	}
	if offset == len(text) {
		failure.fix = "close every quote and bracket, and check that the file is complete"
	}
	return failure
}
