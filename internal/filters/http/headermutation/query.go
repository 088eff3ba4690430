package headermutation

import (
	"net/url"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/headeredit"
	"github.com/sendling/sendling/internal/lookup"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// queryMutation returns the request's new path.
type queryMutation func(in format.Input) string

func compileQueryMutation(s compile.Scope, cfg *corev3.KeyValueMutation) queryMutation {
	if (cfg.GetAppend() == nil) == (cfg.GetRemove() == "") {
		s.Fail("it needs just one of append and remove", "set the one, and remove the other")
	}
	if cfg.GetAppend() == nil {
		return func(in format.Input) string { return lookup.WithoutQuery(in.Request.Path, cfg.GetRemove()) }
	}
	record, action, at := cfg.GetAppend().GetRecord(), cfg.GetAppend().GetAction(), s.Field("append").Field("record")
	if _, isText := record.GetValue().GetKind().(*structpb.Value_StringValue); !isText {
		at.Fail("its value is not a string", "set key, and value in quotes")
	}
	headeredit.RefuseEnvironment(at.Field("value"), record.GetValue().GetStringValue(), "paths are logged")
	name, template := record.GetKey(), format.Compile(at.Field("value"), record.GetValue().GetStringValue())
	return func(in format.Input) string {
		path := in.Request.Path
		value, credential := template.Header(in)
		switch _, present := lookup.DecodedQuery(path, name); {
		case present && action == corev3.KeyValueAppend_ADD_IF_ABSENT, !present && action == corev3.KeyValueAppend_OVERWRITE_IF_EXISTS:
			return path
		case action != corev3.KeyValueAppend_APPEND_IF_EXISTS_OR_ADD:
			path = lookup.WithoutQuery(path, name)
		}
		if credential {
			return path // Not even then does a client's value stand in for the one that was to replace it.
		}
		separator := "?"
		if path = strings.TrimSuffix(path, "?"); strings.Contains(path, "?") {
			separator = "&"
		}
		return path + separator + escape(name) + "=" + escape(value)
	}
}

// escape keeps a client's text from adding a parameter of its own.
func escape(text string) string { return strings.ReplaceAll(url.QueryEscape(text), "+", "%20") }
