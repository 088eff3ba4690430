package format

import (
	"slices"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	celv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/formatter/cel/v3"
	metadatav3 "github.com/envoyproxy/go-control-plane/envoy/extensions/formatter/metadata/v3"
	noqueryv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/formatter/req_without_query/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/support"
)

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return append(tagTables(),
		support.Honour(&corev3.SubstitutionFormatString{},
			"text_format", "text_format_source", "json_format", "omit_empty_values", "formatters", "content_type", "json_format_options"),
		// Keys are always sorted, as in Envoy.
		support.Honour(&corev3.JsonFormatOptions{}, "sort_properties"),
		support.Honour(&noqueryv3.ReqWithoutQuery{}),
		support.Honour(&metadatav3.Metadata{}),
		support.Honour(&celv3.Cel{}, "cel_config"),
	)
}

// CheckFormatters refuses any but the formatters whose commands are built in, and returns
// the options that they set. s is the list's position.
func CheckFormatters(s compile.Scope, list []*corev3.TypedExtensionConfig) (opts Options) {
	for i, formatter := range list {
		packed := formatter.GetTypedConfig()
		if cfg := new(celv3.Cel); packed.UnmarshalTo(cfg) == nil {
			opts.CEL.Config = cfg.GetCelConfig()
		} else if !slices.ContainsFunc([]proto.Message{&noqueryv3.ReqWithoutQuery{}, &metadatav3.Metadata{}}, packed.MessageIs) {
			s.Index(i).Field("typed_config").Failf("remove it and its commands", "type %s is not supported as a formatter", compile.TypeName(packed))
		}
	}
	return opts
}
