package document

import (
	"fmt"
	"slices"

	"go.yaml.in/yaml/v3"
)

// inspection refuses what would make decoding pointless or endless, so that decoding can
// follow aliases freely.
type inspection struct {
	// allowance is the weight that is left.
	allowance int
}

func (in *inspection) inspect(node *yaml.Node, depth int) *unreadable {
	if depth > maxDepth {
		return tooDeep(node.Line)
	}
	node = resolve(node)
	if in.allowance -= nodeWeight + len(node.Value); in.allowance < 0 {
		return &unreadable{node.Line, "there are too many values, counting those that aliases repeat", "use fewer, above all aliases of aliases"}
	}
	if node.Kind == yaml.ScalarNode && node.Style == 0 {
		return findLookalike(node.Value, node.Line)
	}
	for i, child := range node.Content {
		if node.Kind == yaml.MappingNode && i%2 == 0 {
			if failure := inspectKey(resolve(child), resolve(node.Content[i+1])); failure != nil {
				return failure
			}
		}
		if failure := in.inspect(child, depth+1); failure != nil {
			return failure
		}
	}
	return nil
}

func inspectKey(key, value *yaml.Node) *unreadable {
	switch {
	case key.Kind != yaml.ScalarNode:
		return &unreadable{key.Line, "a key is " + describe(key), `write a name; if this is a template's "{{ }}", render the template first`}
	case len(key.Value) > maxKeyLength:
		return &unreadable{key.Line, fmt.Sprintf("a key is longer than %d bytes", maxKeyLength), "shorten it"}
	case key.Tag == mergeTag:
		for _, merged := range elements(value) {
			if resolve(merged).Kind != yaml.MappingNode {
				return &unreadable{key.Line, `"<<" merges ` + describe(resolve(merged)), "give it a mapping, or a list of mappings"}
			}
		}
	}
	return nil
}

// warnOfRepeatedKeys need not follow aliases, since it sees each anchor where that is written.
func (d *Document) warnOfRepeatedKeys(node *yaml.Node) {
	if node.Kind == yaml.MappingNode {
		lines := make(map[string]int)
		for pair := range slices.Chunk(node.Content, 2) {
			key := resolve(pair[0])
			if key.Tag == mergeTag || key.Tag == ignoreTag {
				continue
			}
			if earlier, ok := lines[key.Value]; ok {
				d.warnings = append(d.warnings, fmt.Sprintf(
					"%s: a key comes again on line %d, so its value here is ignored; merge the two", d.place(earlier), pair[0].Line))
			}
			lines[key.Value] = pair[0].Line
		}
	}
	for _, child := range node.Content {
		d.warnOfRepeatedKeys(child)
	}
}
