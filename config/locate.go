package config

import (
	"fmt"
	"strings"

	"github.com/sendling/sendling/internal/compile"
)

// Locate says where a field stands, given a path such as static_resources.listeners[0].address:
//
//	envoy.yaml:42: listener "egress": address
func (b *Bootstrap) Locate(path string) string {
	if b.short != nil {
		return b.short.locate(b.short.compiled.Origin(compile.Path(path)))
	}
	return b.describe(b.origin(compile.Path(path)), compile.Path(path))
}

// origin is where something was written.
type origin struct {
	layer int
	// path is as that layer's document knows it.
	path compile.Path
}

// origin picks the layer that comes closest to having path, and among equals the last.
func (b *Bootstrap) origin(path compile.Path) origin {
	var best origin
	closest := -1
	for i, l := range b.layers {
		own, ok := l.toOwn(path)
		if !ok {
			continue
		}
		// A layer that has no part of the path is no better than the file.
		if length := len(l.toMerged(l.doc.Enclosing(own))); length >= closest && (length > 0 || i == 0) {
			best, closest = origin{i, own}, length
		}
	}
	return best
}

// enclosing returns the nearest position at or around path that the user wrote.
func (b *Bootstrap) enclosing(path compile.Path) compile.Path {
	o := b.origin(path)
	l := b.layers[o.layer]
	return l.toMerged(l.doc.Enclosing(o.path))
}

func (b *Bootstrap) line(o origin) int { return b.layers[o.layer].doc.Line(o.path) }

func (b *Bootstrap) describe(o origin, path compile.Path) string {
	text := b.layers[o.layer].doc.Place(o.path)
	if list, index, rest, ok := cutIndex(path); ok {
		if kind, name := b.resource(list, index); name != "" {
			text += fmt.Sprintf(": %s %q", kind, name)
			path = compile.Path(strings.TrimPrefix(string(rest), "."))
		}
	}
	if path != "" {
		text += ": " + string(path)
	}
	return text
}

func (b *Bootstrap) resource(list compile.Path, index int) (kind, name string) {
	static := b.message.GetStaticResources()
	switch list {
	case "static_resources.listeners":
		return "listener", nameAt(static.GetListeners(), index)
	case "static_resources.clusters":
		return "cluster", nameAt(static.GetClusters(), index)
	case "static_resources.secrets":
		return "secret", nameAt(static.GetSecrets(), index)
	}
	return "", ""
}

func nameAt[Resource interface{ GetName() string }](resources []Resource, index int) string {
	if index < 0 || index >= len(resources) {
		return ""
	}
	return resources[index].GetName()
}
