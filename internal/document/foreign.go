package document

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// Unmarshal reads a mapping in another program's format, such as a kubeconfig, by the rules and
// within the limits of our own files. An empty text leaves into as it is. An error starts
// with its line.
func Unmarshal[T any](data []byte, into *T) error {
	_, root, err := parseForeign(data)
	if root == nil {
		return err
	}
	return explainMismatch(root.Decode(into))
}

// UnmarshalStrict is [Unmarshal] into a struct, and refuses a field that the struct lacks.
func UnmarshalStrict[T any](data []byte, into *T) error {
	text, root, err := parseForeign(data)
	if root == nil {
		return err
	}
	// Only a decoder can be strict. The documents around the one are empty, and change no struct.
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	decoder.KnownFields(true)
	for err == nil {
		err = decoder.Decode(into)
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return explainMismatch(err)
}

// IsBlank reports whether data has nothing but white space and comments.
func IsBlank(data []byte) bool {
	_, root, err := parseForeign(data)
	return root == nil && err == nil
}

func parseForeign(data []byte) (text []byte, root *yaml.Node, err error) {
	text, failure := toUTF8(data)
	if failure == nil {
		root, failure = parse(text, true, maxWeight)
	}
	if failure == nil {
		failure = checkKeys(root)
	}
	switch {
	case failure == nil:
		return text, root, nil
	case *failure == *emptyFile():
		return nil, nil, nil
	}
	return nil, nil, fmt.Errorf("line %d: %s; %s", max(failure.line, 1), failure.cause, failure.fix)
}

// checkKeys goes before the library, which compares each key of a mapping with every other.
func checkKeys(node *yaml.Node) *unreadable {
	if node.Kind == yaml.MappingNode {
		if len(node.Content) > 2*maxForeignKeys {
			return &unreadable{node.Line, fmt.Sprintf("a mapping has more than %d keys", maxForeignKeys), "check that it is the right file"}
		}
		lines := make(map[string]int)
		for pair := range slices.Chunk(node.Content, 2) {
			if earlier, ok := lines[pair[0].Value]; ok {
				return &unreadable{pair[0].Line, fmt.Sprintf("the key of line %d comes again", earlier), "merge the two"}
			}
			lines[pair[0].Value] = pair[0].Line
		}
	}
	for _, child := range node.Content {
		if failure := checkKeys(child); failure != nil {
			return failure
		}
	}
	return nil
}

// explainMismatch rewords the library's errors, which quote values and name our types.
func explainMismatch(err error) error {
	mismatch, ok := errors.AsType[*yaml.TypeError](err)
	switch {
	case err == nil:
		return nil
	case !ok || len(mismatch.Errors) == 0:
		return errors.New("line 1 or later: a value does not fit its tag, or aliases repeat too many values")
	}
	first := mismatch.Errors[0]
	if known := regexp.MustCompile(`^line \d+: field [\w.-]{1,64} not found`).FindString(first); known != "" {
		return errors.New(known)
	}
	line, _, _ := strings.Cut(first, ":")
	return errors.New(line + ": a key or a value is not of the expected form")
}
