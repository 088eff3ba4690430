package otlp

import (
	"maps"
	"net/url"
	"slices"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	detectorsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/tracers/opentelemetry/resource_detectors/v3"
	commonpb "go.opentelemetry.io/proto/otlp/common/v1"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/protopart"
	"github.com/sendling/sendling/internal/support"
)

// Tables lists the fields that this package handles, and the OTLP values that configuration holds.
func Tables() []support.Table {
	return []support.Table{
		support.Honour(&corev3.HttpService{}, "http_uri", "request_headers_to_add", "formatters"),
		support.Honour(&detectorsv3.EnvironmentResourceDetectorConfig{}),
		support.Honour(&detectorsv3.StaticConfigResourceDetectorConfig{}, "attributes"),
		support.Honour(&detectorsv3.DynatraceResourceDetectorConfig{}),
		support.Honour(&commonpb.KeyValueList{}, "values"),
		support.Honour(&commonpb.KeyValue{}, "key", "value"),
		support.Honour(&commonpb.ArrayValue{}, "values"),
		support.Honour(&commonpb.AnyValue{},
			"string_value", "bool_value", "int_value", "double_value", "array_value", "kvlist_value", "bytes_value"),
	}
}

// Text returns an attribute whose value is text. What is not UTF-8 in it is replaced.
func Text(key, value string) *commonpb.KeyValue {
	return &commonpb.KeyValue{
		Key:   protopart.Text(key),
		Value: &commonpb.AnyValue{Value: &commonpb.AnyValue_StringValue{StringValue: protopart.Text(value)}},
	}
}

// Merge joins lists of attributes. Of two with one key, the later stands.
func Merge(lists ...[]*commonpb.KeyValue) (merged []*commonpb.KeyValue) {
	for _, attribute := range slices.Concat(lists...) {
		merged = slices.DeleteFunc(merged, func(old *commonpb.KeyValue) bool { return old.GetKey() == attribute.GetKey() })
		merged = append(merged, attribute)
	}
	return merged
}

// Detect returns the attributes that a list of resource detectors finds. s is the list's position.
func Detect(s compile.Scope, list []*corev3.TypedExtensionConfig) (found []*commonpb.KeyValue) {
	for i, cfg := range list {
		var static detectorsv3.StaticConfigResourceDetectorConfig
		switch at, packed := s.Index(i).Field("typed_config"), cfg.GetTypedConfig(); {
		case packed.MessageIs(&detectorsv3.EnvironmentResourceDetectorConfig{}):
			found = append(found, fromEnvironment(at)...)
		case packed.MessageIs(&detectorsv3.DynatraceResourceDetectorConfig{}):
			at.Harmless("the files of Dynatrace's agent are not read, so the resource lacks their attributes")
		case compile.Unpack(at, packed, &static):
			for _, key := range slices.Sorted(maps.Keys(static.GetAttributes())) {
				found = append(found, Text(key, static.GetAttributes()[key]))
			}
		}
	}
	return Merge(found)
}

func fromEnvironment(s compile.Scope) (found []*commonpb.KeyValue) {
	const variable = "OTEL_RESOURCE_ATTRIBUTES"
	setting, _ := s.LookupEnv(variable)
	for pair := range strings.FieldsFuncSeq(setting, func(r rune) bool { return r == ',' }) {
		key, value, ok := strings.Cut(pair, "=")
		if !ok {
			s.Warn(variable + " has a part that is not key=value, which is left out")
			continue
		}
		if decoded, err := url.PathUnescape(value); err == nil {
			value = decoded
		}
		found = append(found, Text(strings.TrimSpace(key), strings.TrimSpace(value)))
	}
	return found
}
