// Package config reads an Envoy v3 bootstrap, or a short file that compiles to one, and tells
// where in it each problem lies.
package config

import (
	"errors"
	"fmt"
	"slices"

	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"
	"google.golang.org/protobuf/proto"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
	"github.com/sendling/sendling/internal/blame"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/document"
	"github.com/sendling/sendling/internal/shortfile"
)

// inlineName stands for the file's name where a problem is in [Source.YAML].
const inlineName = "--config-yaml"

// Source says where a bootstrap comes from. Path, YAML or both must be set.
type Source struct {
	// Path names a file of YAML or JSON, or of protobuf if it ends in .pb or .pb_text. A short
	// file is known by its fields. It is read once, so it may be a named pipe.
	Path string
	// YAML is a bootstrap in YAML or JSON. It is merged over the file: its scalars
	// replace the file's, and its lists are appended. Without a Path, it may be a short file.
	YAML string
	// AllowUnknownFields makes an unknown field a warning, as --allow-unknown-static-fields
	// does. One inside a TLS, RBAC or authentication message stays an error.
	AllowUnknownFields bool
	// EditShortFile, if set, is shown a short file before that is compiled, and may change it.
	// It is not called for a bootstrap.
	EditShortFile func(*egressv1.File)
}

// Bootstrap is a parsed configuration, which remembers where each field was written.
// Only [Read] makes one.
type Bootstrap struct {
	reporter
	message *bootstrapv3.Bootstrap
	layers  []layer
	options []document.Option
	// short is nil unless the one layer is a short file.
	short *shortFile
}

// reporter keeps the embedded field's name unexported.
type reporter = blame.Reporter

// Read returns an error only if src cannot be read or parsed at all. Mistakes in single fields
// wait for proxy.Validate or proxy.Start, so that one run shows them along with all others.
func Read(src Source) (*Bootstrap, error) {
	if src.Path == "" && src.YAML == "" {
		return nil, errors.New("no configuration is given; name a file with -c, or pass one with --config-yaml")
	}
	b := &Bootstrap{message: &bootstrapv3.Bootstrap{}}
	b.reporter = blame.NewReporter(b.report)
	if src.AllowUnknownFields {
		b.options = append(b.options, document.AllowUnknownFields)
	}
	var fileErr, inlineErr error
	if src.Path != "" {
		fileErr = b.mergeFile(src)
	}
	if src.YAML != "" {
		inlineErr = b.merge(src, inlineName, []byte(src.YAML))
	}
	if err := errors.Join(fileErr, inlineErr); err != nil {
		return nil, err
	}
	return b, nil
}

// Proto returns the message itself, not a copy. It lacks whatever could not be decoded,
// so it is fit to serve with only if [Bootstrap.Err] returns nil.
func (b *Bootstrap) Proto() *bootstrapv3.Bootstrap { return b.message }

// Warnings returns what is accepted but probably a slip, such as a key that is written twice.
func (b *Bootstrap) Warnings() []string {
	if b.short != nil {
		return b.short.warnings()
	}
	var all []string
	for _, l := range b.layers {
		all = append(all, l.doc.Warnings()...)
	}
	return all
}

func (b *Bootstrap) mergeFile(src Source) error {
	data, err := compile.ReadFile(src.Path)
	if err != nil {
		return fmt.Errorf("cannot read the configuration: %w; name a readable bootstrap file", err)
	}
	return b.merge(src, src.Path, data)
}

func (b *Bootstrap) merge(src Source, name string, data []byte) error {
	if b.short != nil {
		return errors.New("--config-yaml cannot be merged over a short file; put it all in the file")
	}
	input := document.Peek(name, data)
	if keys := input.TopLevelKeys(); len(b.layers) == 0 && slices.Contains(keys, "grants") {
		return fmt.Errorf("%s: it has grants, so it is a token server's file; run it with sendling sds -c", name)
	} else if len(b.layers) == 0 && shortfile.Recognises(keys) {
		return b.readShortFile(src, input)
	}
	message := &bootstrapv3.Bootstrap{}
	doc, err := input.Decode(message, b.options...)
	if err != nil {
		return err
	}
	b.layers = append(b.layers, newLayer(doc, b.message))
	if len(b.layers) == 1 {
		b.message = message
	} else {
		proto.Merge(b.message, message)
	}
	return nil
}
