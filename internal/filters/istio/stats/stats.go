// Package stats is Istio's stats filter, which counts requests and connections in the standard istio_* metrics.
package stats

import (
	"time"

	statspb "istio.io/api/envoy/extensions/stats"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
)

const defaultReportInterval = 5 * time.Second

// Extension registers the filter for HTTP and for connections.
func Extension() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&statspb.PluginConfig{}, "reporter", "disable_host_header_fallback", "tcp_reporting_duration",
				"metrics", "definitions", "rotation_interval", "graceful_deletion_interval").
				Harmless("Istio's proxy no longer reads it", "debug", "max_peer_cache_size", "stat_prefix", "field_separator", "value_separator"),
			support.Honour(&statspb.MetricConfig{}, "name", "dimensions", "tags_to_remove", "drop").
				Harmless("as in Istio's proxy, an override always applies", "match"),
			support.Honour(&statspb.MetricDefinition{}, "name", "value", "type"),
		},
		// A connection that an earlier filter refuses is counted too.
		OutermostOnConnections: true,
		HTTPFilter:             extension.NewFactory(compileHTTP),
		NetworkFilter:          extension.NewFactory(compileNetwork),
	}
}

func compileHTTP(ctx extension.Context, cfg *statspb.PluginConfig) message.Filter {
	p := compilePlans(ctx, cfg)
	f := &httpFilter{describer: newDescriber(ctx, cfg), requests: p.plan(perRequest), messages: p.plan(perMessage), custom: p.plan(perEnd)}
	f.alone = []message.Observer{f}
	f.watchRefusals(ctx.Witness)
	return f
}

func compileNetwork(ctx extension.Context, cfg *statspb.PluginConfig) message.NetworkFilter {
	p := compilePlans(ctx, cfg)
	return &networkFilter{
		describer: newDescriber(ctx, cfg), connections: p.plan(perConnection), custom: p.plan(perEnd),
		interval: compile.Duration(cfg.GetTcpReportingDuration(), defaultReportInterval),
	}
}
