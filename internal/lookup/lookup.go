// Package lookup finds one value in a query, in cookies or in metadata, as Envoy does.
package lookup

import (
	"net/url"
	"slices"
	"strings"

	metadatav3 "github.com/envoyproxy/go-control-plane/envoy/type/metadata/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/message"
)

// Metadata returns the value that key leads to, or nil.
func Metadata(metadata map[string]*structpb.Struct, key *metadatav3.MetadataKey) *structpb.Value {
	within, found := metadata[key.GetKey()]
	if !found {
		return nil
	}
	value := structpb.NewStructValue(within)
	for _, segment := range key.GetPath() {
		list := value.GetListValue().GetValues()
		switch step, isIndex := segment.GetSegment().(*metadatav3.MetadataKey_PathSegment_Index); {
		case !isIndex:
			value = value.GetStructValue().GetFields()[segment.GetKey()]
		case int(step.Index) < len(list):
			value = list[step.Index]
		default:
			return nil
		}
	}
	return value
}

// Query returns the first value of a parameter in path's query, still percent-encoded.
func Query(path, name string) (string, bool) {
	_, query, _ := strings.Cut(path, "?")
	for pair := range strings.SplitSeq(query, "&") {
		if key, value, _ := strings.Cut(pair, "="); key == name {
			return value, true
		}
	}
	return "", false
}

// DecodedQuery is [Query] with names and values decoded. A plus sign stays one.
func DecodedQuery(path, name string) (string, bool) {
	_, query, _ := strings.Cut(path, "?")
	for pair := range strings.SplitSeq(query, "&") {
		if key, value, _ := strings.Cut(pair, "="); decode(key) == name {
			return decode(value), true
		}
	}
	return "", false
}

// WithoutQuery returns path without the named parameter, however that is encoded.
func WithoutQuery(path, name string) string {
	before, query, found := strings.Cut(path, "?")
	if !found {
		return path
	}
	kept := slices.DeleteFunc(strings.Split(query, "&"), func(pair string) bool {
		key, _, _ := strings.Cut(pair, "=")
		return key == name || decode(key) == name
	})
	if len(kept) == 0 {
		return before
	}
	return before + "?" + strings.Join(kept, "&")
}

// decode goes escape by escape, so that a broken one hides no other from a rule.
func decode(text string) string {
	pieces := strings.Split(text, "%")
	for i, piece := range pieces[1:] {
		pieces[i+1] = "%" + piece
		if decoded, err := url.PathUnescape(pieces[i+1]); err == nil {
			pieces[i+1] = decoded
		}
	}
	return strings.Join(pieces, "")
}

// Cookie returns the first value of a request's cookie, without its quotes.
func Cookie(header *message.Header, name string) (string, bool) {
	for line := range header.Values("cookie") {
		for pair := range strings.SplitSeq(line, ";") {
			if key, value, ok := strings.Cut(strings.TrimLeft(pair, " \t"), "="); ok && key == name {
				if len(value) >= 2 && value[0] == '"' && value[len(value)-1] == '"' {
					value = value[1 : len(value)-1]
				}
				return value, true
			}
		}
	}
	return "", false
}

// DropCookies removes from a request the cookies whose names drop picks.
func DropCookies(header *message.Header, drop func(name string) bool) {
	fields := header.Fields()
	for i, field := range fields {
		if field.Name != "cookie" {
			continue
		}
		kept := slices.DeleteFunc(strings.Split(field.Value, ";"), func(pair string) bool {
			name, _, _ := strings.Cut(strings.TrimLeft(pair, " \t"), "=")
			return drop(name)
		})
		fields[i].Value = strings.Trim(strings.Join(kept, ";"), " \t")
	}
	header.DelFunc(func(f message.Field) bool { return f.Name == "cookie" && f.Value == "" })
}
