package document

import (
	"math"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

const (
	mergeTag  = "!!merge"
	ignoreTag = "!ignore"
)

// kind is what Envoy makes of a node when it turns YAML into JSON, which it does without
// regard to the field that the node is for.
type kind uint8

const (
	nullKind kind = iota
	boolKind
	numberKind
	textKind
	listKind
	mappingKind
)

// classify returns a node's kind and, for a scalar, its value as JSON would spell it.
func classify(node *yaml.Node) (kind, string) {
	const quoted = yaml.SingleQuotedStyle | yaml.DoubleQuotedStyle | yaml.LiteralStyle | yaml.FoldedStyle
	switch {
	case node.Kind == yaml.MappingNode:
		return mappingKind, ""
	case node.Kind == yaml.SequenceNode:
		return listKind, ""
	case node.Tag == jsonNumberTag:
		return numberKind, node.Value
	case node.Style&quoted != 0, node.Style&yaml.TaggedStyle != 0 && node.Tag == "!!str":
		return textKind, node.Value
	}
	switch node.Value {
	case "", "~", "null", "Null", "NULL":
		return nullKind, ""
	case "true", "True", "TRUE", "yes", "Yes", "YES", "y", "Y", "on", "On", "ON":
		return boolKind, "true"
	case "false", "False", "FALSE", "no", "No", "NO", "n", "N", "off", "Off", "OFF":
		return boolKind, "false"
	}
	n, ok := parseCInteger(node.Value)
	switch {
	case !ok:
		return textKind, node.Value
	case n < math.MinInt32 || n > math.MaxInt32:
		return textKind, strconv.FormatInt(n, 10)
	}
	return numberKind, strconv.FormatInt(n, 10)
}

// parseCInteger takes decimal, 0x1f and 0644, but none of Go's further spellings.
func parseCInteger(text string) (int64, bool) {
	digits := strings.ToLower(strings.TrimLeft(text, "+-"))
	if digits == "" || digits[0] < '0' || digits[0] > '9' {
		// A failed parse allocates, so ordinary words are told apart first.
		return 0, false
	}
	if strings.Contains(digits, "_") || strings.HasPrefix(digits, "0b") || strings.HasPrefix(digits, "0o") {
		return 0, false
	}
	n, err := strconv.ParseInt(text, 0, 64)
	return n, err == nil
}

func textNode(text string) *yaml.Node {
	return &yaml.Node{Kind: yaml.ScalarNode, Style: yaml.DoubleQuotedStyle, Value: text}
}

func describe(node *yaml.Node) string {
	k, _ := classify(node)
	return [...]string{"nothing", "a boolean", "a number", "text", "a list", "a mapping"}[k]
}

func isNull(node *yaml.Node) bool {
	k, _ := classify(resolve(node))
	return k == nullKind
}

func resolve(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

// elements returns the members of a list. Any other node stands for a list of one.
func elements(node *yaml.Node) []*yaml.Node {
	if list := resolve(node); list.Kind == yaml.SequenceNode {
		return list.Content
	}
	return []*yaml.Node{node}
}

// entry is one "key: value" of a mapping.
type entry struct {
	key   string
	line  int
	value *yaml.Node
}

// entries returns the entries of a mapping, with those of "<<" merged in.
func entries(mapping *yaml.Node) []entry {
	var merged []entry
	own := make([]entry, 0, len(mapping.Content)/2)
	for pair := range slices.Chunk(mapping.Content, 2) {
		switch key := resolve(pair[0]); key.Tag {
		case ignoreTag:
		case mergeTag:
			for _, source := range slices.Backward(elements(pair[1])) {
				merged = append(merged, entries(resolve(source))...)
			}
		default:
			own = append(own, entry{key.Value, pair[0].Line, resolve(pair[1])})
		}
	}
	if merged != nil {
		own = slices.Concat(merged, own)
	}
	return keepLast(own)
}

// keepLast drops each entry whose key comes again later.
func keepLast(list []entry) []entry {
	last := make(map[string]int, len(list))
	for i, e := range list {
		last[e.key] = i
	}
	kept := list[:0]
	for i, e := range list {
		if last[e.key] == i {
			kept = append(kept, e)
		}
	}
	return kept
}
