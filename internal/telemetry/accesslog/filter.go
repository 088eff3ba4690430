package accesslog

import (
	"slices"

	accesslogv3 "github.com/envoyproxy/go-control-plane/envoy/config/accesslog/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// filter reports whether an entry is to be logged.
type filter func(in format.Input) bool

func filterTables() []support.Table {
	return []support.Table{
		support.Honour(&accesslogv3.AccessLogFilter{}, "status_code_filter", "duration_filter",
			"response_flag_filter", "header_filter", "not_health_check_filter", "and_filter", "or_filter"),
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
		comparison := f.StatusCodeFilter.GetComparison()
		return func(in format.Input) bool { return holds(comparison, int64(in.Status())) }
	case *accesslogv3.AccessLogFilter_DurationFilter:
		comparison := f.DurationFilter.GetComparison()
		return func(in format.Input) bool { return holds(comparison, in.Duration().Milliseconds()) }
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

func holds(comparison *accesslogv3.ComparisonFilter, n int64) bool {
	bound := int64(comparison.GetValue().GetDefaultValue())
	switch comparison.GetOp() {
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
