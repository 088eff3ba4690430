package grpc

import (
	"strings"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	statsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/grpc_stats/v3"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
)

// Stats registers the grpc_stats filter.
func Stats() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&statsv3.FilterConfig{},
				"individual_method_stats_allowlist", "stats_for_all_methods", "enable_upstream_stats",
				"replace_dots_in_grpc_service_name").
				Harmless("messages are counted in statistics, and not for each call's log entry", "emit_filter_state"),
			support.Honour(&corev3.GrpcMethodList{}, "services"),
			support.Honour(&corev3.GrpcMethodList_Service{}, "name", "method_names"),
		},
		HTTPFilter: extension.NewFactory(func(ctx extension.Context, cfg *statsv3.FilterConfig) message.Filter {
			f := &statsFilter{cfg: cfg, clusters: ctx.Clusters, listed: make(map[method]bool)}
			for _, service := range cfg.GetIndividualMethodStatsAllowlist().GetServices() {
				for _, name := range service.GetMethodNames() {
					f.listed[method{service.GetName(), name}] = true
				}
			}
			return f
		}),
	}
}

type statsFilter struct {
	cfg      *statsv3.FilterConfig
	clusters extension.Clusters
	listed   map[method]bool
	seen     methodSet
}

// RoundTrip counts a call, and the messages in it.
func (f *statsFilter) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	m, named := methodOf(req)
	if !named || !req.IsGRPC() {
		return next.RoundTrip(req)
	}
	byMethod := f.listed[m]
	if f.cfg.GetStatsForAllMethods().GetValue() {
		if f.cfg.GetReplaceDotsInGrpcServiceName() {
			m.service = strings.ReplaceAll(m.service, ".", "_")
		}
		byMethod = f.seen.admit(m)
	}
	scope, found := callScope(f.clusters, req, "grpc", m, byMethod)
	if !found {
		return next.RoundTrip(req)
	}
	req.Body = bodyedit.CountGRPCMessages(req.Body, scope.Counter("request_message_count").Add)
	start := time.Now()
	resp, err := next.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	countOutcome(scope, resp)
	if strings.HasPrefix(resp.Header.Get("content-type"), "application/grpc") {
		resp.Body = bodyedit.CountGRPCMessages(resp.Body, scope.Counter("response_message_count").Add)
	}
	if !f.cfg.GetEnableUpstreamStats() || req.Info.Upstream.Answered.IsZero() {
		return resp, nil
	}
	ended := func() { scope.Histogram("upstream_rq_time").Observe(time.Since(start)) }
	if resp.Body == nil {
		ended()
	} else {
		resp.Body = message.OnEnd(resp.Body, ended)
	}
	return resp, nil
}
