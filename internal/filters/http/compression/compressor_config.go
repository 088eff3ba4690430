package compression

import (
	"cmp"
	"slices"
	"strings"

	compressorv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/compressor/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const defaultMinLength = 30

var defaultTypes = []string{
	"application/ecmascript", "application/grpc-web", "application/grpc-web+proto", "application/javascript", "application/json",
	"application/x-javascript", "application/x-json", "application/xhtml+xml", "application/xml", "image/svg+xml", "text/css",
	"text/ecmascript", "text/html", "text/javascript", "text/js", "text/jscript", "text/plain", "text/x-javascript", "text/x-js", "text/xml",
}

// Compressor registers the compressor filter.
func Compressor() extension.Extension {
	all := new(compressors)
	return extension.Extension{
		Tables: append(encoderTables(),
			support.Honour(&compressorv3.Compressor{},
				"compressor_library", "request_direction_config", "response_direction_config", "choose_first",
				"content_length", "content_type", "disable_on_etag_header", "remove_accept_encoding_header", "runtime_enabled"),
			support.Honour(&compressorv3.Compressor_CommonDirectionConfig{}, "enabled", "min_content_length", "content_type", "content_type_matcher"),
			support.Honour(&compressorv3.Compressor_RequestDirectionConfig{}, "common_config"),
			support.Honour(&compressorv3.Compressor_ResponseDirectionConfig{},
				"common_config", "disable_on_etag_header", "weaken_etag_on_compress", "remove_accept_encoding_header",
				"uncompressible_response_codes", "status_header_enabled"),
			support.Honour(&compressorv3.CompressorPerRoute{}, "disabled", "overrides"),
			support.Honour(&compressorv3.CompressorOverrides{}, "response_direction_config", "compressor_library"),
			support.Honour(&compressorv3.ResponseDirectionOverrides{}, "remove_accept_encoding_header"),
		),
		HTTPFilter: extension.NewFactory(func(ctx extension.Context, cfg *compressorv3.Compressor) message.Filter {
			return compileCompressor(ctx, cfg, all)
		}),
		RouteConfig: extension.NewFactory(func(ctx extension.Context, cfg *compressorv3.CompressorPerRoute) message.FilterConfig {
			r := routeOverrides{CompressorPerRoute: cfg}
			if chosen := cfg.GetOverrides().GetCompressorLibrary(); chosen != nil {
				r.library = compileLibrary(ctx.Scope.Field("overrides").Field("compressor_library"), chosen)
			}
			return r
		}),
	}
}

type routeOverrides struct {
	*compressorv3.CompressorPerRoute
	library *library
}

func (routeOverrides) IsFilterConfig() {}

// direction says which requests, or which responses, are compressed.
type direction struct {
	enabled   runtimekeys.BoolValue
	minLength int64
	types     []matcher.String

	compressed, notCompressed, tooSmall *stats.Counter
	bytes                               byteCounters
}

func compileDirection(s compile.Scope, cfg *compressorv3.Compressor_CommonDirectionConfig, scope stats.Scope) *direction {
	d := &direction{
		enabled:    runtimekeys.Flag(s, cfg.GetEnabled()),
		minLength:  int64(cmp.Or(cfg.GetMinContentLength().GetValue(), defaultMinLength)),
		compressed: scope.Counter("compressed"), notCompressed: scope.Counter("not_compressed"), tooSmall: scope.Counter("content_length_too_small"),
		bytes: newByteCounters(scope),
	}
	for i, m := range cfg.GetContentTypeMatcher() {
		d.types = append(d.types, matcher.CompileString(s.Field("content_type_matcher").Index(i), m))
	}
	if len(d.types) == 0 {
		listed := cfg.GetContentType()
		if len(listed) == 0 {
			listed = defaultTypes
		}
		d.types = append(d.types, func(got string) bool {
			return slices.ContainsFunc(listed, func(want string) bool { return strings.EqualFold(want, got) })
		})
	}
	return d
}

func (d *direction) isLargeEnough(length int64) bool {
	small := length != message.UnknownLength && length < d.minLength
	if small {
		d.tooSmall.Inc()
	}
	return !small
}

func (d *direction) takesType(header *message.Header) bool {
	value, stated := header.Lookup("content-type")
	mediaType, _, _ := strings.Cut(value, ";")
	return !stated || slices.ContainsFunc(d.types, func(matches matcher.String) bool { return matches(strings.TrimSpace(mediaType)) })
}

func compileCompressor(ctx extension.Context, cfg *compressorv3.Compressor, all *compressors) message.Filter {
	f := &compressor{
		name:        ctx.FilterName,
		library:     compileLibrary(ctx.Scope.Field("compressor_library"), cfg.GetCompressorLibrary()),
		chooseFirst: cfg.GetChooseFirst(),
		cfg:         cfg.GetResponseDirectionConfig(),
		all:         all,
	}
	scope := ctx.Stats.Sub("compressor").Sub(cfg.GetCompressorLibrary().GetName()).Sub(f.library.statName)
	responseScope := scope.Sub("response")
	if f.cfg == nil {
		responseScope = scope
		f.cfg = &compressorv3.Compressor_ResponseDirectionConfig{
			CommonConfig: &compressorv3.Compressor_CommonDirectionConfig{
				Enabled: cfg.GetRuntimeEnabled(), MinContentLength: cfg.GetContentLength(), ContentType: cfg.GetContentType(),
			},
			DisableOnEtagHeader: cfg.GetDisableOnEtagHeader(), RemoveAcceptEncodingHeader: cfg.GetRemoveAcceptEncodingHeader(),
		}
	} else if cfg.GetRuntimeEnabled() != nil || cfg.GetContentLength() != nil || len(cfg.GetContentType()) > 0 ||
		cfg.GetDisableOnEtagHeader() || cfg.GetRemoveAcceptEncodingHeader() {
		ctx.Field("response_direction_config").Warn("as in Envoy, the older fields beside it have no effect; move their values into it")
	}
	f.response = compileDirection(ctx.Scope.Field("response_direction_config").Field("common_config"), f.cfg.GetCommonConfig(), responseScope)
	if request := cfg.GetRequestDirectionConfig(); request != nil {
		f.request = compileDirection(ctx.Scope.Field("request_direction_config").Field("common_config"), request.GetCommonConfig(), scope.Sub("request"))
	}
	f.keptForETag, f.noAccept = scope.Counter("not_compressed_etag"), scope.Counter("no_accept_header")
	f.overshadowed = scope.Counter("header_compressor_overshadowed")
	for reason, name := range reasonCounters {
		f.byReason[reason] = scope.Counter(name)
	}
	ctx.OnRelease(all.add(f))
	return f
}
