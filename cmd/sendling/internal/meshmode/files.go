package meshmode

import (
	"errors"
	"io/fs"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/document"
	"github.com/sendling/sendling/internal/textfile"
)

const meshConfigFile = "./etc/istio/config/mesh"

// optionalFile returns the text of a file that a Pod may have mounted, which is empty if it has not.
func (e *environment) optionalFile(path string) setting {
	data, err := compile.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		e.fail(path, err.Error(), "make it readable, or remove it")
	}
	return setting{path, string(textfile.Text(data))}
}

// readYAML lays a mapping in YAML or JSON over into.
func readYAML[T any](e *environment, given setting, into *T, fix string) {
	if err := document.Unmarshal([]byte(given.Value), into); err != nil {
		e.fail(given.Name, err.Error(), fix)
	}
}
