package accesslog

import (
	"math/rand/v2"
	"slices"
	"strconv"

	accesslogv3 "github.com/envoyproxy/go-control-plane/envoy/config/accesslog/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	celv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/access_loggers/filters/cel/v3"
	matcherv3 "github.com/envoyproxy/go-control-plane/envoy/type/matcher/v3"

	"github.com/sendling/sendling/internal/cel"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// Filter reports whether an entry is to be logged.
type Filter func(in format.Input) bool

func filterTables() []support.Table {
	return []support.Table{
		support.Honour(&accesslogv3.AccessLogFilter{}, "status_code_filter", "duration_filter",
			"response_flag_filter", "header_filter", "not_health_check_filter", "runtime_filter", "and_filter", "or_filter",
			"traceable_filter", "grpc_status_filter", "metadata_filter", "log_type_filter", "extension_filter"),
		support.Honour(&accesslogv3.ExtensionFilter{}, "name", "typed_config"),
		support.Honour(&celv3.ExpressionFilter{}, "expression", "cel_config"),
		support.Honour(&accesslogv3.TraceableFilter{}),
		support.Honour(&accesslogv3.GrpcStatusFilter{}, "statuses", "exclude"),
		support.Honour(&accesslogv3.MetadataFilter{}, "matcher", "match_if_key_not_found"),
		support.Honour(&accesslogv3.LogTypeFilter{}, "types", "exclude"),
		support.Honour(&accesslogv3.RuntimeFilter{}, "runtime_key", "percent_sampled", "use_independent_randomness"),
		support.Honour(&accesslogv3.StatusCodeFilter{}, "comparison"),
		support.Honour(&accesslogv3.DurationFilter{}, "comparison"),
		support.Honour(&accesslogv3.ComparisonFilter{}, "op", "value"),
		support.Honour(&accesslogv3.ResponseFlagFilter{}, "flags"),
		support.Honour(&accesslogv3.HeaderFilter{}, "header"),
		support.Honour(&accesslogv3.NotHealthCheckFilter{}),
		support.Honour(&accesslogv3.AndFilter{}, "filters"),
		support.Honour(&accesslogv3.OrFilter{}, "filters"),
	}
}

// CompileFilter compiles cfg, which stands at s.
func CompileFilter(s compile.Scope, cfg *accesslogv3.AccessLogFilter) Filter {
	return compileFilter(s, cfg, nil)
}

// compileFilter refuses an expression that reads xds.node if node is nil.
func compileFilter(s compile.Scope, cfg *accesslogv3.AccessLogFilter, node *corev3.Node) Filter {
	switch f := cfg.GetFilterSpecifier().(type) {
	case *accesslogv3.AccessLogFilter_StatusCodeFilter:
		c := compileComparison(s, f.StatusCodeFilter.GetComparison())
		return func(in format.Input) bool { return c.holds(uint64(in.Status())) }
	case *accesslogv3.AccessLogFilter_DurationFilter:
		c := compileComparison(s, f.DurationFilter.GetComparison())
		return func(in format.Input) bool { return c.holds(uint64(in.Duration().Milliseconds())) }
	case *accesslogv3.AccessLogFilter_RuntimeFilter:
		return compileSample(s, f.RuntimeFilter)
	case *accesslogv3.AccessLogFilter_ResponseFlagFilter:
		wanted := flagsNamed(f.ResponseFlagFilter.GetFlags())
		return func(in format.Input) bool { return in.Info.Flags&wanted != 0 }
	case *accesslogv3.AccessLogFilter_HeaderFilter:
		return compileHeaderFilter(s.Field("header_filter").Field("header"), f.HeaderFilter.GetHeader())
	case *accesslogv3.AccessLogFilter_AndFilter:
		all := compileFilters(s.Field("and_filter"), f.AndFilter.GetFilters(), node)
		return func(in format.Input) bool { return !slices.ContainsFunc(all, func(f Filter) bool { return !f(in) }) }
	case *accesslogv3.AccessLogFilter_OrFilter:
		some := compileFilters(s.Field("or_filter"), f.OrFilter.GetFilters(), node)
		return func(in format.Input) bool { return slices.ContainsFunc(some, func(f Filter) bool { return f(in) }) }
	case *accesslogv3.AccessLogFilter_NotHealthCheckFilter:
		return func(in format.Input) bool { return !in.Info.HealthCheck }
	case *accesslogv3.AccessLogFilter_TraceableFilter:
		return func(in format.Input) bool { return in.Info.Trace != nil && in.Info.Trace.Sampled() }
	case *accesslogv3.AccessLogFilter_GrpcStatusFilter:
		return compileGRPCStatusFilter(f.GrpcStatusFilter)
	case *accesslogv3.AccessLogFilter_MetadataFilter:
		return compileMetadataFilter(s.Field("metadata_filter"), f.MetadataFilter)
	case *accesslogv3.AccessLogFilter_ExtensionFilter:
		return compileExpression(s.Field("extension_filter").Field("typed_config"), f.ExtensionFilter, node)
	case *accesslogv3.AccessLogFilter_LogTypeFilter:
		types, exclude := f.LogTypeFilter.GetTypes(), f.LogTypeFilter.GetExclude()
		return func(in format.Input) bool { return slices.Contains(types, in.Occasion()) != exclude }
	}
	return func(format.Input) bool { return false } // The walk has refused it.
}

// compileExpression takes an expression that cannot be evaluated for false, as Envoy does.
func compileExpression(s compile.Scope, extension *accesslogv3.ExtensionFilter, node *corev3.Node) Filter {
	var cfg celv3.ExpressionFilter
	if !compile.Unpack(s, extension.GetTypedConfig(), &cfg) {
		return nil
	}
	expression := cel.CompileText(s.Field("expression"), cfg.GetExpression(), cel.Options{Config: cfg.GetCelConfig(), Node: node})
	return func(in format.Input) bool {
		holds, _ := expression.Match(in.CEL())
		return holds
	}
}

func compileGRPCStatusFilter(cfg *accesslogv3.GrpcStatusFilter) Filter {
	return func(in format.Input) bool {
		status := accesslogv3.GrpcStatusFilter_UNKNOWN
		if number, known := in.GRPCStatus(); known {
			status = accesslogv3.GrpcStatusFilter_Status(number)
		}
		return slices.Contains(cfg.GetStatuses(), status) != cfg.GetExclude()
	}
}

func compileMetadataFilter(s compile.Scope, cfg *accesslogv3.MetadataFilter) Filter {
	ifMissing := compile.Bool(cfg.GetMatchIfKeyNotFound(), true)
	if cfg.GetMatcher() == nil {
		return func(format.Input) bool { return ifMissing }
	}
	s = s.Field("matcher")
	matches := matcher.CompileMetadata(s, cfg.GetMatcher())
	isPresent := matcher.CompileMetadata(s, &matcherv3.MetadataMatcher{
		Filter: cfg.GetMatcher().GetFilter(), Path: cfg.GetMatcher().GetPath(),
		Value: &matcherv3.ValueMatcher{MatchPattern: &matcherv3.ValueMatcher_PresentMatch{PresentMatch: true}},
	})
	return func(in format.Input) bool {
		switch conn := in.Info.Conn; {
		case isPresent(in.Info.Metadata):
			return matches(in.Info.Metadata)
		case conn != nil && isPresent(conn.Metadata):
			return matches(conn.Metadata)
		}
		return ifMissing
	}
}

func compileFilters(s compile.Scope, list []*accesslogv3.AccessLogFilter, node *corev3.Node) []Filter {
	filters := make([]Filter, len(list))
	for i, cfg := range list {
		filters[i] = compileFilter(s.Field("filters").Index(i), cfg, node)
	}
	return filters
}

// compileSample takes the key's value as a numerator over the configured denominator.
func compileSample(s compile.Scope, cfg *accesslogv3.RuntimeFilter) Filter {
	numerator := runtimekeys.Uint(s, cfg.GetRuntimeKey(), uint64(cfg.GetPercentSampled().GetNumerator()))
	denominator, draw := runtimekeys.Denominator(cfg.GetPercentSampled()), drawByRequestID
	if cfg.GetUseIndependentRandomness() {
		draw = func(format.Input) uint64 { return rand.Uint64() }
	}
	return func(in format.Input) bool { return draw(in)%denominator < numerator.Load() }
}

// drawByRequestID lets every proxy on a request's way make the same choice.
func drawByRequestID(in format.Input) uint64 {
	const digits = 8
	if in.Request != nil {
		if id := in.Request.Header.Get("x-request-id"); len(id) >= digits {
			if n, err := strconv.ParseUint(id[:digits], 16, 64); err == nil {
				return n
			}
		}
	}
	return rand.Uint64()
}

type comparison struct {
	op    accesslogv3.ComparisonFilter_Op
	bound runtimekeys.UintValue
}

func compileComparison(s compile.Scope, cfg *accesslogv3.ComparisonFilter) comparison {
	value := cfg.GetValue()
	return comparison{cfg.GetOp(), runtimekeys.Uint(s, value.GetRuntimeKey(), uint64(value.GetDefaultValue()))}
}

func (c comparison) holds(n uint64) bool {
	bound := c.bound.Load()
	switch c.op {
	case accesslogv3.ComparisonFilter_GE:
		return n >= bound
	case accesslogv3.ComparisonFilter_LE:
		return n <= bound
	case accesslogv3.ComparisonFilter_NE:
		return n != bound
	}
	return n == bound
}

// flagsNamed returns every flag for an empty list. A flag that the proxy never sets adds nothing.
func flagsNamed(names []string) (flags message.Flags) {
	for flag := message.Flags(1); flag != 0; flag <<= 1 {
		if len(names) == 0 || slices.Contains(names, flag.String()) {
			flags |= flag
		}
	}
	return flags
}

func compileHeaderFilter(s compile.Scope, cfg *routev3.HeaderMatcher) Filter {
	headers := matcher.CompileHeaders(s, []*routev3.HeaderMatcher{cfg})
	withoutRequest := headers.MatchAll(new(message.Request))
	return func(in format.Input) bool {
		if in.Request == nil {
			return withoutRequest
		}
		return headers.MatchAll(in.Request)
	}
}
