// Package setmetadata is the filter that gives every request some dynamic metadata.
package setmetadata

import (
	"maps"
	"slices"

	setv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/set_metadata/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Extension registers the filter.
func Extension() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&setv3.Config{}, "metadata", "metadata_namespace", "value"),
			support.Honour(&setv3.Metadata{}, "metadata_namespace", "allow_overwrite", "value").
				Refused("use value: no filter here reads typed metadata", "typed_value"),
		},
		HTTPFilter: extension.NewFactory(func(ctx extension.Context, cfg *setv3.Config) message.Filter {
			f := filter{entries: cfg.GetMetadata(), denied: ctx.Stats.Sub("set_metadata").Counter("overwrite_denied")}
			if cfg.GetValue() != nil {
				older := &setv3.Metadata{MetadataNamespace: cfg.GetMetadataNamespace(), Value: cfg.GetValue(), AllowOverwrite: true}
				f.entries = append([]*setv3.Metadata{older}, f.entries...)
			}
			return f
		}),
	}
}

type filter struct {
	entries []*setv3.Metadata
	denied  *stats.Counter
}

// RoundTrip sets each namespace, or merges into one that may be overwritten.
func (f filter) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	for _, entry := range f.entries {
		old, taken := req.Info.Metadata[entry.GetMetadataNamespace()]
		if taken && !entry.GetAllowOverwrite() {
			f.denied.Inc()
			continue
		}
		for key, value := range entry.GetValue().GetFields() {
			req.Info.SetMetadata(entry.GetMetadataNamespace(), key, merge(old.GetFields()[key], value))
		}
	}
	return next.RoundTrip(req)
}

// merge joins two lists or two structs, and changes neither. Of other values the newer wins.
func merge(older, newer *structpb.Value) *structpb.Value {
	switch {
	case older.GetListValue() != nil && newer.GetListValue() != nil:
		return structpb.NewListValue(&structpb.ListValue{Values: slices.Concat(older.GetListValue().GetValues(), newer.GetListValue().GetValues())})
	case older.GetStructValue() != nil && newer.GetStructValue() != nil:
		fields := make(map[string]*structpb.Value)
		maps.Copy(fields, older.GetStructValue().GetFields())
		for key, value := range newer.GetStructValue().GetFields() {
			fields[key] = merge(fields[key], value)
		}
		return structpb.NewStructValue(&structpb.Struct{Fields: fields})
	}
	return newer
}
