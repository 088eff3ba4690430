package compression

import (
	"slices"
	"strconv"
	"strings"

	brotliv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/compression/brotli/decompressor/v3"
	gzipv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/compression/gzip/decompressor/v3"
	zstdv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/compression/zstd/decompressor/v3"
	decompressorv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/decompressor/v3"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/coding"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const (
	defaultMaxRatio = 100
	// smallBody is what any input may grow to, whatever the ratio.
	smallBody = 64 << 10
)

// Decompressor registers the decompressor filter.
func Decompressor() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&decompressorv3.Decompressor{}, "decompressor_library", "request_direction_config", "response_direction_config"),
			support.Honour(&decompressorv3.Decompressor_CommonDirectionConfig{}, "enabled", "ignore_no_transform_header"),
			support.Honour(&decompressorv3.Decompressor_RequestDirectionConfig{}, "common_config", "advertise_accept_encoding"),
			support.Honour(&decompressorv3.Decompressor_ResponseDirectionConfig{}, "common_config"),
			support.Honour(&gzipv3.Gzip{}, "max_inflate_ratio").Harmless("every window can be read", "window_bits").Harmless(tuning, "chunk_size"),
			support.Honour(&brotliv3.Brotli{}).Harmless(tuning, "disable_ring_buffer_reallocation", "chunk_size"),
			support.Honour(&zstdv3.Zstd{}, "dictionaries").Harmless(tuning, "chunk_size"),
		},
		HTTPFilter: extension.NewFactory(compileDecompressor),
	}
}

type decompressor struct {
	coding, trailerPrefix string
	decoder               coding.Decoder
	maxRatio              uint64
	advertises            bool
	request, response     *inflow
}

// inflow says which requests, or which responses, are decompressed.
type inflow struct {
	enabled     runtimekeys.BoolValue
	evenIfAsked bool
	// damaged ends a body that cannot be decoded.
	damaged                       func() error
	decompressed, notDecompressed *stats.Counter
	bytes                         byteCounters
}

func compileDecompressor(ctx extension.Context, cfg *decompressorv3.Decompressor) message.Filter {
	chosen, at := cfg.GetDecompressorLibrary(), ctx.Scope.Field("decompressor_library")
	f := &decompressor{
		trailerPrefix: compile.HeaderName(at.Field("name"), "x-envoy-decompressor-"+chosen.GetName()),
		maxRatio:      defaultMaxRatio,
		advertises:    compile.Bool(cfg.GetRequestDirectionConfig().GetAdvertiseAcceptEncoding(), true),
	}
	var statName string
	unpacked, _ := chosen.GetTypedConfig().UnmarshalNew()
	switch library := unpacked.(type) {
	case *gzipv3.Gzip:
		f.coding, statName, f.decoder = "gzip", "gzip", coding.DecoderFor("gzip")
		f.maxRatio = uint64(compile.Uint32(library.GetMaxInflateRatio(), defaultMaxRatio))
	case *brotliv3.Brotli:
		f.coding, statName, f.decoder = "br", "brotli", coding.DecoderFor("br")
	case *zstdv3.Zstd:
		var dictionaries [][]byte
		for i, source := range library.GetDictionaries() {
			dictionaries = append(dictionaries, readDictionary(at.Field("typed_config").Field("dictionaries").Index(i), source))
		}
		f.coding, statName, f.decoder = "zstd", "zstd", coding.Zstd(dictionaries...)
	default:
		at.Field("typed_config").Failf("use the decompressor of gzip, brotli or zstd", "type %s is not a decompressor library", compile.TypeName(chosen.GetTypedConfig()))
	}
	scope := ctx.Stats.Sub("decompressor").Sub(chosen.GetName()).Sub(statName)
	f.request = compileInflow(ctx.Scope, cfg.GetRequestDirectionConfig().GetCommonConfig(), scope.Sub("request"), func() error {
		return &codec.BadRequest{Status: 400, Body: "the request's compressed body is damaged, or grows too much", Details: "request_decompression_failed"}
	})
	f.response = compileInflow(ctx.Scope, cfg.GetResponseDirectionConfig().GetCommonConfig(), scope.Sub("response"), func() error {
		return &message.UpstreamError{Reason: message.ProtocolError, Sent: true, Err: coding.ErrUndecodable}
	})
	return f
}

func compileInflow(s compile.Scope, cfg *decompressorv3.Decompressor_CommonDirectionConfig, scope stats.Scope, damaged func() error) *inflow {
	return &inflow{
		enabled: runtimekeys.Flag(s, cfg.GetEnabled()), evenIfAsked: cfg.GetIgnoreNoTransformHeader(), damaged: damaged,
		decompressed: scope.Counter("decompressed"), notDecompressed: scope.Counter("not_decompressed"), bytes: newByteCounters(scope),
	}
}

// RoundTrip takes the library's coding off both bodies.
func (f *decompressor) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	if req.IsTunnel() {
		return next.RoundTrip(req)
	}
	// A range of a compressed body could not be decoded.
	if f.advertises && f.response.enabled.Load() && !req.Header.Has("range") {
		others := slices.DeleteFunc(slices.Collect(req.Header.Tokens("accept-encoding")), func(member string) bool {
			name, _ := weigh(member)
			return name == f.coding
		})
		req.Header.Set("accept-encoding", strings.Join(append(others, f.coding), ","))
	}
	if req.Body != nil {
		req.Body = f.decompress(f.request, &req.Header, &req.ContentLength, req.Body)
	}
	resp, err := next.RoundTrip(req)
	if err == nil && resp.Body != nil && resp.Status != 206 {
		resp.Body = f.decompress(f.response, &resp.Header, &resp.ContentLength, resp.Body)
	}
	return resp, err
}

func (f *decompressor) decompress(flow *inflow, header *message.Header, length *int64, body message.Body) message.Body {
	// The last coding that is listed was applied last (RFC 9110, section 8.4).
	codings := slices.Collect(header.Tokens("content-encoding"))
	last := len(codings) - 1
	if last < 0 || !strings.EqualFold(codings[last], f.coding) || !flow.enabled.Load() || forbidsChange(header) && !flow.evenIfAsked {
		flow.notDecompressed.Inc()
		return body
	}
	flow.decompressed.Inc()
	if header.Del("content-encoding"); last > 0 {
		header.Add("content-encoding", strings.Join(codings[:last], ", "))
	}
	bodyedit.SetLength(length, header, message.UnknownLength)

	var coded, plain uint64
	body = bodyedit.Watch(body, func(chunk []byte) {
		coded += uint64(len(chunk))
		flow.bytes.coded.Add(uint64(len(chunk)))
	})
	body = bodyedit.Transform(coding.Decode(body, f.decoder, flow.damaged), func(dst, chunk []byte, _ bool) ([]byte, error) {
		if plain += uint64(len(chunk)); plain > max(smallBody, coded*f.maxRatio) {
			return nil, flow.damaged()
		}
		flow.bytes.plain.Add(uint64(len(chunk)))
		return append(dst, chunk...), nil
	})
	return bodyedit.EditTrailer(body, func(trailer *message.Header) {
		trailer.Set(f.trailerPrefix+"-compressed-bytes", strconv.FormatUint(coded, 10))
		trailer.Set(f.trailerPrefix+"-uncompressed-bytes", strconv.FormatUint(plain, 10))
	})
}
