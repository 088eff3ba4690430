package document

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"sort"
	"strings"

	"go.yaml.in/yaml/v3"
)

// parse returns the one mapping that text holds.
//
// Valid JSON has its own parser, as YAML's lacks some escapes. Whatever else Envoy takes in
// a JSON file (trailing commas, single quotes, bare keys) is also YAML.
func parse(text []byte, namedYAML bool, allowance int) (root *yaml.Node, failure *unreadable) {
	if failure := checkTextValues(text, allowance); failure != nil {
		return nil, failure
	}
	looksLikeJSON := bytes.HasPrefix(bytes.TrimSpace(text), []byte("{"))
	if looksLikeJSON && json.Valid(text) {
		root, failure = parseJSON(text, namedYAML)
	} else if documents, err := parseYAML(text); err == nil {
		root, failure = onlyDocument(documents)
	} else {
		if strings.Contains(err.Error(), "exceeded max depth") {
			return nil, tooDeep(0)
		}
		if looksLikeJSON && !namedYAML {
			return nil, blameForeignText(text, explainJSONError(text))
		}
		return nil, blameForeignText(text, explainYAMLError(text, err))
	}
	if failure != nil {
		return nil, failure
	}
	if failure := (&inspection{allowance}).inspect(root, 0); failure != nil {
		return nil, failure
	}
	if root.Kind != yaml.MappingNode {
		return nil, &unreadable{root.Line, "it holds " + describe(root) + ", not a mapping", `write the configuration as "name: value" fields`}
	}
	return root, nil
}

// parseYAML returns the documents that are not empty.
func parseYAML(text []byte) (documents []*yaml.Node, err error) {
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	for {
		document := new(yaml.Node)
		if err := decoder.Decode(document); errors.Is(err, io.EOF) {
			return documents, nil
		} else if err != nil {
			return nil, err
		}
		if len(document.Content) > 0 && !isNull(document.Content[0]) {
			documents = append(documents, document)
		}
	}
}

func onlyDocument(documents []*yaml.Node) (*yaml.Node, *unreadable) {
	switch len(documents) {
	case 0:
		return nil, emptyFile()
	case 1:
		return documents[0].Content[0], nil
	}
	return nil, &unreadable{documents[1].Line, "a second YAML document starts here", `remove the "---" line, or move what follows it to another file`}
}

func explainYAMLError(text []byte, err error) *unreadable {
	var (
		line    int
		content []byte
	)
	reason := strings.TrimPrefix(err.Error(), "yaml: ")
	if _, scanErr := fmt.Sscanf(reason, "line %d:", &line); scanErr == nil {
		_, reason, _ = strings.Cut(reason, ": ")
	}
	fix := "check the indentation, quotes and brackets in the block that starts here"
	if len(text) <= largestSearched {
		line, content = failingLine(text, err)
		fix = "check the indentation, quotes and brackets on this line and the one before"
	}
	switch {
	case strings.Contains(reason, "anchor '"):
		// Of the library's messages only this one quotes the input, here perhaps a password.
		reason, fix = "an alias names no anchor", `define the anchor first, or put quotes around a value that begins with "*"`
	case strings.Contains(reason, "alphabetic or numeric"):
		reason, fix = "an alias or anchor has no valid name", `put quotes around a value that begins with "*" or "&"`
	case bytes.HasPrefix(bytes.TrimLeft(content, " "), []byte("\t")):
		fix = "indent with spaces, not tabs"
	case strings.Contains(reason, "cannot start any token"):
		fix = `put quotes around a key or value that begins with "@" or "%", as in "@type"`
	case strings.Contains(reason, "mapping values are not allowed"):
		fix = `check the indentation, and put quotes around a value that holds ": "`
	case strings.Contains(reason, "escape"):
		fix = "use single quotes around text with backslashes"
	}
	return &unreadable{line, "invalid YAML: " + reason, fix}
}

// failingLine finds the first line with which the text fails in the same way. The library
// names only the start of the enclosing block, which can be hundreds of lines earlier.
func failingLine(text []byte, want error) (number int, content []byte) {
	offsets := []int{0}
	for line := range bytes.Lines(text) {
		offsets = append(offsets, offsets[len(offsets)-1]+len(line))
	}
	index := sort.Search(len(offsets)-2, func(i int) bool {
		_, err := parseYAML(text[:offsets[i+1]])
		return err != nil && err.Error() == want.Error()
	})
	return index + 1, text[offsets[index]:offsets[index+1]]
}

// blameForeignText returns the likelier cause of a syntax error, if there is one close by
// or on the first line, which the parser may take for the start of a long key.
func blameForeignText(text []byte, failure *unreadable) *unreadable {
	number := 0
	for line := range bytes.Lines(text) {
		if number++; number != failure.line && number != failure.line-1 && number != 1 {
			continue
		}
		code, _, _ := strings.Cut(strings.Trim(string(line), " \t\n"), "#")
		if cause := cmp.Or(findLookalike(code, number), findMarkup(code, number)); cause != nil {
			return cause
		}
	}
	return failure
}

// findMarkup looks for what was meant for another program to take out.
func findMarkup(code string, line int) *unreadable {
	switch {
	case strings.HasPrefix(code, "```"):
		return &unreadable{line, "this line is a Markdown code fence", "remove the fences around the configuration"}
	case strings.HasPrefix(code, "//"), strings.HasPrefix(code, "/*"):
		return &unreadable{line, "neither YAML nor JSON has this kind of comment", `remove it, or in YAML begin it with "#"`}
	case strings.Contains(code, ": ${"):
		return &unreadable{line, "variables are not expanded", "fill them in first, as envsubst does"}
	}
	return nil
}
