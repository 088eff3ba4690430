package balancer

import (
	"iter"
	"maps"
	"strings"

	overridev3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/override_host/v3"
	metadatav3 "github.com/envoyproxy/go-control-plane/envoy/type/metadata/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/lookup"
	"github.com/sendling/sendling/internal/message"
)

// Override is the override_host policy, by which a request names the hosts of its attempts.
type Override struct {
	sources []overrideSource
	// selected is nil unless the host that was picked is to be noted in dynamic metadata.
	selected *metadatav3.MetadataKey
}

// overrideSource has one of its fields.
type overrideSource struct {
	header   string
	metadata *metadatav3.MetadataKey
}

func compileOverride(s compile.Scope, cfg *overridev3.OverrideHost) *Override {
	o := &Override{selected: cfg.GetSelectedHostKey()}
	for i, source := range cfg.GetOverrideHostSources() {
		switch at := s.Field("override_host_sources").Index(i); {
		case (source.GetHeader() == "") == (source.GetMetadata() == nil):
			at.Fail("a source is either a header or metadata", "set one of the two")
		case source.GetMetadata() != nil:
			o.sources = append(o.sources, overrideSource{metadata: source.GetMetadata()})
		default:
			o.sources = append(o.sources, overrideSource{header: compile.HeaderName(at.Field("header"), source.GetHeader())})
		}
	}
	for i, segment := range o.selected.GetPath() {
		if segment.GetKey() == "" {
			s.Field("selected_host_key").Field("path").Index(i).Fail("the address cannot be written into a list", "write a key")
		}
	}
	return o
}

// Addresses yields those that a request names, in order. req is nil for a proxied connection.
func (o *Override) Addresses(info *message.Info, req *message.Request) iter.Seq[string] {
	return func(yield func(string) bool) {
		for _, source := range o.sources {
			var list string
			if source.metadata != nil {
				list = lookup.Metadata(info.Metadata, source.metadata).GetStringValue()
			} else if req != nil {
				list = req.Header.Get(source.header)
			}
			for address := range strings.SplitSeq(list, ",") {
				if address = strings.TrimSpace(address); address != "" && !yield(address) {
					return
				}
			}
		}
	}
}

// Note records the host that was picked, whether or not the request named it.
func (o *Override) Note(info *message.Info, address string) {
	if path := o.selected.GetPath(); len(path) > 0 {
		namespace, first := o.selected.GetKey(), path[0].GetKey()
		info.SetMetadata(namespace, first, withText(info.Metadata[namespace].GetFields()[first], path[1:], address))
	}
}

// withText copies what it changes, since requests may share their metadata's values.
func withText(old *structpb.Value, path []*metadatav3.MetadataKey_PathSegment, text string) *structpb.Value {
	if len(path) == 0 {
		return structpb.NewStringValue(text)
	}
	fields, key := make(map[string]*structpb.Value), path[0].GetKey()
	maps.Copy(fields, old.GetStructValue().GetFields())
	fields[key] = withText(fields[key], path[1:], text)
	return structpb.NewStructValue(&structpb.Struct{Fields: fields})
}
