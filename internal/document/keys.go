package document

import (
	"path/filepath"
	"strings"

	"go.yaml.in/yaml/v3"
)

// TopLevelKeys returns the keys of a YAML or JSON document, by which its kind can be told. It
// returns none if the document is of another format, cannot be parsed, or is large.
func TopLevelKeys(name string, data []byte) (keys []string) {
	// Parsing a large bootstrap twice would slow its start.
	const largest = 1 << 20
	extension := strings.ToLower(filepath.Ext(name))
	text, failure := toUTF8(data)
	if failure != nil || len(data) > largest || extension == ".pb" || extension == ".pb_text" {
		return nil
	}
	root, failure := parse(text, extension == ".yaml" || extension == ".yml", maxWeight)
	if failure != nil || root.Kind != yaml.MappingNode {
		return nil
	}
	for _, e := range entries(root) {
		keys = append(keys, e.key)
	}
	return keys
}
