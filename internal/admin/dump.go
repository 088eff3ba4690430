package admin

import (
	"cmp"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/anypb"
)

func (h *handler) serveConfigDump(w http.ResponseWriter, q query) *refusal {
	names, refused := q.pattern("name_regex")
	if refused = cmp.Or(q.allowOnly("resource", "mask", "name_regex", "include_eds"), refused); refused != nil {
		return refused
	}
	var parts []proto.Message
	for _, part := range h.source.ConfigDump(q.has("include_eds")) {
		part = redactedCopy(part)
		if q["name_regex"] != "" {
			keepNamed(part.ProtoReflect(), names)
		}
		parts = append(parts, part)
	}
	if q["resource"] != "" {
		if parts, refused = selectResource(parts, q["resource"]); refused != nil {
			return refused
		}
	}
	if q["mask"] != "" && len(parts) > 0 {
		paths := strings.Split(q["mask"], ",")
		// A mask also chooses among the parts, since it fits only those that have its fields.
		if parts = slices.DeleteFunc(parts, func(part proto.Message) bool { return !applyMask(part.ProtoReflect(), paths) }); len(parts) == 0 {
			return badRequest("mask %q fits nothing in the dump; name fields of one section, such as bootstrap.node, or of the resource", q["mask"])
		}
	}
	dump := &adminv3.ConfigDump{}
	for _, part := range parts {
		packed, err := anypb.New(part)
		if err != nil {
			return unwritable(err)
		}
		dump.Configs = append(dump.Configs, packed)
	}
	return writeJSON(w, dump)
}

// selectResource returns the elements of the list with that name, such as static_clusters.
func selectResource(parts []proto.Message, name string) (elements []proto.Message, refused *refusal) {
	for _, part := range parts {
		field := part.ProtoReflect().Descriptor().Fields().ByName(protoreflect.Name(name))
		if field == nil {
			continue
		}
		if !field.IsList() || field.Message() == nil {
			return nil, badRequest("%s is not a repeated field; name a list such as static_clusters", name)
		}
		list := part.ProtoReflect().Get(field).List()
		for i := range list.Len() {
			elements = append(elements, list.Get(i).Message().Interface())
		}
		return elements, nil
	}
	return nil, &refusal{http.StatusNotFound, fmt.Sprintf("%q not found in config dump", name)}
}

// keepNamed drops from part's lists the resources whose whole name does not match.
func keepNamed(part protoreflect.Message, names *regexp.Regexp) {
	names.Longest()
	for field, value := range part.Range {
		if !field.IsList() || field.Message() == nil {
			continue
		}
		list, kept := value.List(), 0
		for i := range list.Len() {
			name := resourceName(list.Get(i).Message())
			if match := names.FindStringIndex(name); match != nil && match[1]-match[0] == len(name) {
				list.Set(kept, list.Get(i))
				kept++
			}
		}
		list.Truncate(kept)
	}
}

// resourceName returns the name of a dump's entry, or else of the resource packed in it.
func resourceName(entry protoreflect.Message) string {
	if name := stringField(entry, "name"); name != "" {
		return name
	}
	for field, value := range entry.Range {
		if field.Message() == nil || field.Cardinality() == protoreflect.Repeated {
			continue
		}
		if packed, ok := value.Message().Interface().(*anypb.Any); ok {
			if resource, err := packed.UnmarshalNew(); err == nil {
				return cmp.Or(stringField(resource.ProtoReflect(), "name"), stringField(resource.ProtoReflect(), "cluster_name"))
			}
		}
	}
	return ""
}
