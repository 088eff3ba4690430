package config

import (
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/document"
)

// layer is one of the documents that were merged into a bootstrap.
type layer struct {
	doc *document.Document
	// offsets holds, for each list, how many elements come before this layer's own.
	offsets map[compile.Path]int
}

func newLayer(doc *document.Document, beneath proto.Message) layer {
	l := layer{doc: doc, offsets: make(map[compile.Path]int)}
	l.measureLists("", beneath.ProtoReflect())
	return l
}

// measureLists need not look inside lists and maps: merging takes their elements whole.
func (l layer) measureLists(path compile.Path, msg protoreflect.Message) {
	for field, value := range msg.Range {
		switch at := path.Field(string(field.Name())); {
		case field.IsList():
			l.offsets[at] = value.List().Len()
		case field.Message() != nil && !field.IsMap():
			l.measureLists(at, value.Message())
		}
	}
}

// toMerged returns what a path of this layer became in the bootstrap.
func (l layer) toMerged(path compile.Path) compile.Path {
	if list, index, rest, ok := cutIndex(path); ok {
		return list.Index(index+l.offsets[list]) + rest
	}
	return path
}

// toOwn undoes toMerged. It reports false for an element that an earlier layer gave.
func (l layer) toOwn(path compile.Path) (compile.Path, bool) {
	if list, index, rest, ok := cutIndex(path); ok {
		return list.Index(index-l.offsets[list]) + rest, index >= l.offsets[list]
	}
	return path, true
}

// cutIndex splits path around its first subscript, if that is an index.
func cutIndex(path compile.Path) (list compile.Path, index int, rest compile.Path, ok bool) {
	before, after, _ := strings.Cut(string(path), "[")
	digits, after, _ := strings.Cut(after, "]")
	index, err := strconv.Atoi(digits)
	return compile.Path(before), index, compile.Path(after), err == nil
}
