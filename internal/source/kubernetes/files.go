package kubernetes

import (
	"bytes"
	"fmt"
	"slices"
	"sync"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/secret/tokentext"
	"github.com/sendling/sendling/internal/source"
)

func tokenFile(path string) func() (string, error) {
	return func() (string, error) {
		data, err := compile.ReadFile(path)
		if err != nil {
			return "", fmt.Errorf("no token for the API server: %w", err)
		}
		token := tokentext.Trim(data)
		if token == "" {
			return "", fmt.Errorf("no token for the API server: %s is empty", path)
		}
		return token, nil
	}
}

// material is PEM text, or else the path of some.
type material struct {
	data []byte
	path string
}

func (m material) given() bool { return len(m.data) > 0 || m.path != "" }

// rereader is a [connection.Supplier] that parses its parts again when one has changed.
type rereader struct {
	what  string
	parts []material
	parse func(texts [][]byte) (*source.Value, error)

	mu    sync.Mutex
	texts [][]byte
	value *source.Value
}

func bundleFrom(ca material) *rereader {
	return &rereader{what: "CA bundle", parts: []material{ca}, parse: func(texts [][]byte) (*source.Value, error) {
		return source.ParseBundle(texts[0])
	}}
}

func certificateFrom(chain, key material) *rereader {
	return &rereader{what: "client certificate", parts: []material{chain, key}, parse: func(texts [][]byte) (*source.Value, error) {
		return source.ParseCertificate(texts[0], texts[1])
	}}
}

func (r *rereader) Need() (*source.Value, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.reread(); err != nil {
		return nil, fmt.Errorf("no %s for the API server: %w", r.what, err)
	}
	return r.value, nil
}

func (r *rereader) reread() (err error) {
	texts := make([][]byte, len(r.parts))
	for i, part := range r.parts {
		if texts[i] = part.data; len(part.data) == 0 {
			if texts[i], err = compile.ReadFile(part.path); err != nil {
				return err
			}
		}
	}
	if slices.EqualFunc(texts, r.texts, bytes.Equal) {
		return nil
	}
	value, err := r.parse(texts)
	if err == nil {
		r.texts, r.value = texts, value
	}
	return err
}
