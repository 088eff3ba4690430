// Package document reads configuration files into protobuf messages, as leniently as Envoy
// does. It remembers the line of every field, and carries on after a mistake so that one
// run shows them all. No error quotes a value, since any value may be a secret.
package document

import (
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/blame"
	"github.com/sendling/sendling/internal/compile"
)

// Document is what decoding learned besides the message.
type Document struct {
	name     string
	lines    lineTable
	problems []*compile.Problem
	warnings []string

	allowUnknown, fromServer bool
	// guarded is true while decoding at or below a TLS, RBAC or authentication message.
	guarded bool
	// sparse leaves in lines only the places with problems. latestLine then stands in for the rest.
	sparse     bool
	latestLine int
}

// Option changes how a document is decoded.
type Option uint8

const (
	// AllowUnknownFields makes an unknown field a warning, except inside a TLS, RBAC or
	// authentication message.
	AllowUnknownFields Option = iota + 1
	// FromServer is for a discovery response, whether it was fetched or read from a file.
	// It may be as large as [MaxResponseSize]. Outside a TLS, RBAC or authentication message,
	// an unknown field stays in its message as it would on the wire, for support.Checker to
	// judge with the resource that it is in.
	FromServer
)

// MaxResponseSize bounds a document that is decoded with [FromServer].
const MaxResponseSize = 100 << 20

// largeResponse is the size above which remembering every line costs more than it is worth.
const largeResponse = 1 << 20

// Decode replaces the contents of into with data. A name ending in .pb or .pb_text selects
// that protobuf format, and anything else is YAML or JSON.
//
// It returns an error only if nothing could be parsed. Otherwise into holds all that made
// sense, and must not be put to use unless the document has no problems.
func Decode(name string, data []byte, into proto.Message, opts ...Option) (*Document, error) {
	proto.Reset(into)
	doc := newDocument(name, opts)
	if failure := doc.decode(data, into); failure != nil {
		return nil, doc.refuse(failure)
	}
	return doc, nil
}

func newDocument(name string, opts []Option) *Document {
	return &Document{
		name: name, lines: newLineTable(),
		allowUnknown: slices.Contains(opts, AllowUnknownFields), fromServer: slices.Contains(opts, FromServer),
	}
}

// unreadable is why a whole file cannot be parsed.
type unreadable struct {
	line       int // 0 if no one line is at fault
	cause, fix string
}

func (d *Document) refuse(failure *unreadable) error {
	return fmt.Errorf("%s: %s; %s", d.place(failure.line), failure.cause, failure.fix)
}

func emptyFile() *unreadable {
	return &unreadable{cause: "it is empty", fix: "put the configuration in it"}
}

func (d *Document) decode(data []byte, into proto.Message) *unreadable {
	extension := strings.ToLower(filepath.Ext(d.name))
	maxSize := compile.MaxFileSize
	if d.fromServer {
		maxSize = MaxResponseSize
	}
	switch {
	case len(data) == 0:
		return emptyFile()
	case len(data) > maxSize:
		return &unreadable{cause: fmt.Sprintf("it is larger than %d MiB", maxSize>>20), fix: "check that it is the right file"}
	case extension == ".pb":
		return d.settleIfRead(into, decodeBinary(data, into, d.allowance(data)))
	}
	namedYAML := isNamedYAML(extension)
	d.sparse = d.fromServer && len(data) > largeResponse
	if d.sparse && !namedYAML && checkTextValues(data, d.allowance(data)) == nil && decodeCanonicalJSON(data, into) {
		return d.settleIfRead(into, nil)
	}
	text, failure := toUTF8(data)
	if failure != nil {
		return failure
	}
	if extension == ".pb_text" {
		return d.settleIfRead(into, decodeProtoText(text, into, d.allowance(text)))
	}
	return d.decodeText(text, namedYAML, into)
}

func isNamedYAML(extension string) bool { return extension == ".yaml" || extension == ".yml" }

func (d *Document) settleIfRead(msg proto.Message, failure *unreadable) *unreadable {
	if failure == nil {
		d.settleRoot(msg)
	}
	return failure
}

// allowance returns the weight that a document may have.
func (d *Document) allowance(data []byte) int {
	if d.fromServer {
		return maxWeight + responseWeight*len(data)
	}
	return maxWeight
}

func (d *Document) decodeText(text []byte, namedYAML bool, into proto.Message) *unreadable {
	root, failure := parse(text, namedYAML, d.allowance(text))
	if failure != nil {
		return failure
	}
	d.decodeRoot(root, into)
	return nil
}

func (d *Document) decodeRoot(root *yaml.Node, into proto.Message) {
	d.warnOfRepeatedKeys(root)
	d.lines.set("", root.Line)
	d.decodeMessage("", root, into.ProtoReflect())
}

// mark records the line on which path is written.
func (d *Document) mark(path compile.Path, line int) {
	if d.latestLine = line; !d.sparse {
		d.lines.set(path, line)
	}
}

// Problems returns what could not be decoded.
func (d *Document) Problems() []*compile.Problem { return d.problems }

// Warnings returns what Envoy accepts too but is probably a slip, each with its file and line.
func (d *Document) Warnings() []string { return d.warnings }

// Locate puts a problem's file and line before it.
func (d *Document) Locate(problem *compile.Problem) error {
	return fmt.Errorf("%s: %w", d.Place(problem.Path), problem)
}

// Err joins the first problems, each with its file and line. It is nil if there are none.
func (d *Document) Err() error {
	var errs []error
	for _, problem := range d.problems[:min(len(d.problems), blame.MostShown+1)] {
		errs = append(errs, d.Locate(problem))
	}
	return blame.JoinFirst(errs)
}

// Enclosing returns path if the document has it, and else the nearest position around it.
func (d *Document) Enclosing(path compile.Path) compile.Path {
	for ; path != ""; path = Parent(path) {
		if _, ok := d.lines.get(path); ok {
			break
		}
	}
	return path
}

// Line returns the line of the position that encloses path, or 0 in a protobuf format.
func (d *Document) Line(path compile.Path) int {
	line, _ := d.lines.get(d.Enclosing(path))
	return line
}

// Place returns the file and line of path, as in "envoy.yaml:42".
func (d *Document) Place(path compile.Path) string { return d.place(d.Line(path)) }

func (d *Document) place(line int) string {
	if line == 0 {
		return d.name
	}
	return d.name + ":" + strconv.Itoa(line)
}

func (d *Document) fail(path compile.Path, cause, fix string) {
	if d.sparse {
		d.lines.set(path, d.latestLine)
	}
	d.problems = append(d.problems, &compile.Problem{Path: path, Cause: cause, Fix: fix})
}

// Parent returns path without its last field, index or key.
func Parent(path compile.Path) compile.Path {
	last, quoted := 0, false
	for i := 0; i < len(path); i++ {
		switch c := path[i]; {
		case c == '\\':
			i++
		case c == '"':
			quoted = !quoted
		case !quoted && (c == '.' || c == '['):
			last = i
		}
	}
	return path[:last]
}
