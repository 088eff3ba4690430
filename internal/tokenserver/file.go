// Package tokenserver hands secrets to the callers that are allowed to have them.
//
// This package reads the configuration and owns the server's life. Package access decides who
// gets what, and packages discovery and metadata speak SDS and HTTP.
package tokenserver

import (
	"errors"
	"fmt"
	"path/filepath"

	"google.golang.org/protobuf/reflect/protoregistry"

	sdsv1 "github.com/sendling/sendling/api/sds/v1"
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
	path, err := filepath.Abs(name)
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
	if err := f.doc.Err(); err != nil {
		return nil, err
	}
	return f, nil
}

// explain gives each problem its line.
func (f *File) explain(problems []*compile.Problem) (err error) {
	for _, problem := range problems {
		err = errors.Join(err, fmt.Errorf("%s: %w", f.doc.Place(problem.Path), problem))
	}
	return err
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
