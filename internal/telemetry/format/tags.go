package format

import (
	"iter"
	"strings"

	tracingv3 "github.com/envoyproxy/go-control-plane/envoy/type/tracing/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/lookup"
	"github.com/sendling/sendling/internal/protopart"
	"github.com/sendling/sendling/internal/support"
)

func tagTables() []support.Table {
	return []support.Table{
		support.Honour(&tracingv3.CustomTag{}, "tag", "literal", "environment", "request_header", "metadata", "value").
			Harmless("a tag's value is always text", "value_type"),
		support.Honour(&tracingv3.CustomTag_Literal{}, "value"),
		support.Honour(&tracingv3.CustomTag_Environment{}, "name", "default_value"),
		support.Honour(&tracingv3.CustomTag_Header{}, "name", "default_value"),
		support.Honour(&tracingv3.CustomTag_Metadata{}, "kind", "metadata_key", "default_value"),
	}
}

// Tags are the custom tags of a span or of a log's entry.
type Tags []tag

type tag struct {
	key      string
	template *Template
	fallback string
}

// CompileTags compiles a list of custom tags. s is the list's position.
func CompileTags(s compile.Scope, list []*tracingv3.CustomTag) (tags Tags) {
	for i, cfg := range list {
		t := tag{key: cfg.GetTag(), template: new(Template)}
		switch kind := cfg.GetType().(type) {
		case *tracingv3.CustomTag_Literal_:
			t.fallback = kind.Literal.GetValue()
		case *tracingv3.CustomTag_Environment_:
			var isSet bool
			if t.fallback, isSet = s.LookupEnv(kind.Environment.GetName()); !isSet {
				t.fallback = kind.Environment.GetDefaultValue()
			}
		case *tracingv3.CustomTag_RequestHeader:
			t.template = templateOf(firstOf(requestHeader, strings.ToLower(kind.RequestHeader.GetName())))
			t.fallback = kind.RequestHeader.GetDefaultValue()
		case *tracingv3.CustomTag_Metadata_:
			t.template, t.fallback = templateOf(metadataTag(kind.Metadata)), kind.Metadata.GetDefaultValue()
		case *tracingv3.CustomTag_Value:
			t.template = CompileText(s.Index(i).Field("value"), kind.Value, Options{OmitEmpty: true, ForLog: true})
		}
		tags = append(tags, t)
	}
	return tags
}

func templateOf(read reader) *Template { return &Template{parts: []part{{read: read, limit: noLimit}}} }

func metadataTag(cfg *tracingv3.CustomTag_Metadata) reader {
	source := func(in Input) namespaces { return in.Info.Metadata }
	switch kind := cfg.GetKind(); {
	case kind.GetRoute() != nil:
		source = routeMetadata
	case kind.GetCluster() != nil:
		source = clusterMetadata
	case kind.GetHost() != nil:
		source = hostMetadata
	}
	return func(in Input) value { return fromProto(lookup.Metadata(source(in), cfg.GetMetadataKey())) }
}

// All yields the tags that have a value, with secrets redacted.
func (tags Tags) All(in Input) iter.Seq2[string, string] {
	return func(yield func(key, value string) bool) {
		for _, t := range tags {
			text := t.template.Text(in)
			if text == "" {
				text = protopart.Text(t.fallback)
			}
			if text != "" && !yield(t.key, text) {
				return
			}
		}
	}
}

// Text returns the text for a field of a protobuf: valid UTF-8, redacted but not escaped.
func (t *Template) Text(in Input) string {
	var room [128]byte
	return protopart.Text(string(t.appendEscaped(room[:0], in, forPlainBody)))
}
