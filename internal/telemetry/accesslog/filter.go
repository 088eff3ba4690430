package accesslog

import (
	"math/rand/v2"
	"slices"
	"strconv"

	accesslogv3 "github.com/envoyproxy/go-control-plane/envoy/config/accesslog/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// filter reports whether an entry is to be logged.
type filter func(in format.Input) bool

func filterTables() []support.Table {
	return []support.Table{
		support.Honour(&accesslogv3.AccessLogFilter{}, "status_code_filter", "duration_filter",
			"response_flag_filter", "header_filter", "not_health_check_filter", "runtime_filter", "and_filter", "or_filter"),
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

func compileFilter(s compile.Scope, cfg *accesslogv3.AccessLogFilter) filter {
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
		all := compileFilters(s.Field("and_filter"), f.AndFilter.GetFilters())
		return func(in format.Input) bool { return !slices.ContainsFunc(all, func(f filter) bool { return !f(in) }) }
	case *accesslogv3.AccessLogFilter_OrFilter:
		some := compileFilters(s.Field("or_filter"), f.OrFilter.GetFilters())
		return func(in format.Input) bool { return slices.ContainsFunc(some, func(f filter) bool { return f(in) }) }
	}
	// The walk leaves only not_health_check_filter. A request is a health check only if the
	// health_check HTTP filter marks it as one, and there is no such filter.
	return func(format.Input) bool { return true }
}

func compileFilters(s compile.Scope, list []*accesslogv3.AccessLogFilter) []filter {
	filters := make([]filter, len(list))
	for i, cfg := range list {
		filters[i] = compileFilter(s.Field("filters").Index(i), cfg)
	}
	return filters
}

// compileSample takes the key's value as a numerator over the configured denominator.
func compileSample(s compile.Scope, cfg *accesslogv3.RuntimeFilter) filter {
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

func compileHeaderFilter(s compile.Scope, cfg *routev3.HeaderMatcher) filter {
	headers := matcher.CompileHeaders(s, []*routev3.HeaderMatcher{cfg})
	withoutRequest := headers.MatchAll(new(message.Request))
	return func(in format.Input) bool {
		if in.Request == nil {
			return withoutRequest
		}
		return headers.MatchAll(in.Request)
	}
}
