// Package tokenserver hands secrets to the callers that are allowed to have them.
//
// This package reads the configuration and owns the server's life. Package access decides who
// gets what, and packages discovery and metadata speak SDS and HTTP.
package tokenserver

import (
	"errors"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	sdsv1 "github.com/sendling/sendling/api/sds/v1"
	"github.com/sendling/sendling/internal/blame"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/document"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/support"
)

// File is a configuration file as it was read at one time.
type File struct {
	// name is as the user gave it, and path is absolute.
	name, path string
	seen       *filewatch.Snapshot
	config     *sdsv1.Config
	doc        *document.Document
}

// Read decodes a file. The rest of its mistakes show when it is compiled.
func Read(name string) (*File, error) {
	path, err := compile.Absolute(name)
	if err != nil {
		return nil, err
	}
	return read(name, path, new(filewatch.Snapshot))
}

func read(name, path string, files *filewatch.Snapshot) (*File, error) {
	data, err := files.Read(path)
	if err != nil {
		return nil, err
	}
	f := &File{name: name, path: path, seen: files, config: new(sdsv1.Config)}
	if f.doc, err = document.Decode(name, data, f.config); err != nil {
		return nil, err
	}
	var errs []error
	for _, problem := range f.doc.Problems() {
		errs = append(errs, f.doc.Locate(problem))
	}
	// Of a key that comes twice, the half that is lost may be a condition.
	for _, warning := range f.doc.Warnings() {
		errs = append(errs, errors.New(warning))
	}
	return f, blame.JoinFirst(errs)
}

// refuseBlanks reports the fields that are written without a value, as a template with a missing
// variable leaves them. Read as absent, they would drop a condition or loosen a default.
func (f *File) refuseBlanks(s compile.Scope, msg protoreflect.Message) {
	fields := msg.Descriptor().Fields()
	for i := range fields.Len() {
		field := fields.Get(i)
		at := s.Field(string(field.Name()))
		switch value := msg.Get(field); {
		case !msg.Has(field), field.Kind() == protoreflect.StringKind && !field.IsList() && value.String() == "":
			// Taking out the last grant or secret is a withdrawal, and must work.
			mayBeEmpty := field.Name() == "secrets" || s.Path() == "" && (field.IsList() || field.IsMap())
			if f.doc.Enclosing(at.Path()) == at.Path() && !mayBeEmpty {
				at.Fail(blankness(field), "give it a value, or remove it")
			}
		case field.IsMap():
			if isOurs(field.MapValue()) {
				value.Map().Range(func(key protoreflect.MapKey, value protoreflect.Value) bool {
					f.refuseBlanks(at.Key(key.String()), value.Message())
					return true
				})
			}
		case !isOurs(field):
		case field.IsList():
			for j := range value.List().Len() {
				f.refuseBlanks(at.Index(j), value.List().Get(j).Message())
			}
		default:
			f.refuseBlanks(at, value.Message())
		}
	}
}

func blankness(field protoreflect.FieldDescriptor) string {
	if field.Kind() == protoreflect.Uint32Kind && !field.HasPresence() {
		return "it is blank or 0"
	}
	return "it is blank"
}

// isOurs leaves sources to their drivers, so that they mean here what they mean in the proxy.
// The API's settings count, since its namespace is that of grants.
func isOurs(field protoreflect.FieldDescriptor) bool {
	return field.Message() != nil && (field.Message().ParentFile() == sdsv1.File_sendling_sds_v1_config_proto || field.Name() == "api")
}

// explain gives the first problem of each field, with its line.
func (f *File) explain(problems []*compile.Problem) error {
	var errs []error
	said := make(map[compile.Path]bool)
	for _, problem := range problems {
		if !said[problem.Path] {
			errs = append(errs, f.doc.Locate(problem))
		}
		said[problem.Path] = true
	}
	return blame.JoinFirst(errs)
}

// newChecker covers the file's messages. Being ours, they have no field that is not honoured.
func newChecker() (*support.Checker, error) {
	var tables []support.Table
	messages := sdsv1.File_sendling_sds_v1_config_proto.Messages()
	for i := range messages.Len() {
		fields := make([]string, messages.Get(i).Fields().Len())
		for j := range fields {
			fields[j] = string(messages.Get(i).Fields().Get(j).Name())
		}
		found, err := protoregistry.GlobalTypes.FindMessageByName(messages.Get(i).FullName())
		if err != nil {
			return nil, err
		}
		tables = append(tables, support.Honour(found.New().Interface(), fields...))
	}
	return support.NewChecker(tables, source.Tables())
}
