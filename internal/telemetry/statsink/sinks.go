// Package statsink pushes statistics to the bootstrap's stats_sinks. Each sink reads the
// store from a goroutine of its own, so a slow one holds up neither a request nor another sink.
package statsink

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"
	metricsv3 "github.com/envoyproxy/go-control-plane/envoy/config/metrics/v3"
	graphitev3 "github.com/envoyproxy/go-control-plane/envoy/extensions/stat_sinks/graphite_statsd/v3"
	otelv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/stat_sinks/open_telemetry/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/logging"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const (
	defaultInterval = 5 * time.Second
	// flushTimeout bounds one flush, and closeTimeout the last.
	flushTimeout = 10 * time.Second
	closeTimeout = time.Second
)

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	// Every histogram here is in milliseconds, so scaling has nothing to do.
	const scale = "scale_histogram_units_to_milliseconds"
	return []support.Table{
		support.Honour(&metricsv3.StatsSink{}, "name", "typed_config"),
		support.Honour(&metricsv3.StatsdSink{}, "address", "tcp_cluster_name", "prefix", scale),
		support.Honour(&metricsv3.DogStatsdSink{}, "address", "prefix", "max_bytes_per_datagram", scale),
		support.Honour(&graphitev3.GraphiteStatsdSink{}, "address", "prefix", "max_bytes_per_datagram", scale),
		support.Honour(&metricsv3.MetricsServiceConfig{},
			"grpc_service", "report_counters_as_deltas", "emit_tags_as_labels", "histogram_emit_mode", "batch_size").
			Only("transport_api_version", "AUTO", "V3"),
		support.Honour(&otelv3.SinkConfig{}, "grpc_service", "http_service", "resource_detectors", "report_counters_as_deltas",
			"report_histograms_as_deltas", "emit_tags_as_attributes", "use_tag_extracted_name", "prefix", "max_data_points_per_request").
			Refused("rename metrics in the collector, and drop them with stats_config.stats_matcher", "custom_metric_conversions"),
	}
}

// NeedSamples reports whether any of the sinks needs [stats.Rules.KeepSamples].
func NeedSamples(list []*metricsv3.StatsSink) bool {
	kinds := []proto.Message{&metricsv3.StatsdSink{}, &metricsv3.DogStatsdSink{}, &graphitev3.GraphiteStatsdSink{}}
	return slices.ContainsFunc(list, func(cfg *metricsv3.StatsSink) bool { return slices.ContainsFunc(kinds, cfg.GetTypedConfig().MessageIs) })
}

// sink exports statistics until its schedule stops, and then once more.
type sink interface {
	run(*schedule)
}

// schedule is when one sink flushes, and what it reads.
type schedule struct {
	reader
	// interval is zero if only the admin port asks for a flush.
	interval time.Duration
	asked    chan struct{}
	stop     <-chan struct{}
	// life ends shortly after stop.
	life     context.Context
	log      *slog.Logger
	failures *stats.Counter
	warned   logging.Throttle
}

// repeat calls flush at each turn.
func (s *schedule) repeat(flush func(context.Context, *snapshot) error) {
	var ticks <-chan time.Time
	if s.interval > 0 {
		ticks = time.Tick(s.interval)
	}
	for last := false; !last; {
		select {
		case <-ticks:
		case <-s.asked:
		case <-s.stop:
			last = true
		}
		ctx, cancel := context.WithTimeout(s.life, flushTimeout)
		s.report(flush(ctx, s.read()))
		cancel()
	}
}

// report takes the outcome of a flush.
func (s *schedule) report(err error) {
	if err == nil {
		return
	}
	if s.failures.Inc(); s.warned.Allow(10 * time.Minute) {
		s.log.Warn("cannot flush statistics", "error", err)
	}
}

// Set is the sinks of one proxy. A nil Set has none.
type Set struct {
	// onAdmin holds a channel for each sink, if reading the admin port flushes them.
	onAdmin []chan struct{}
	stop    chan struct{}
	endLife context.CancelFunc
	running sync.WaitGroup
}

// Compile compiles the sinks of the bootstrap at ctx, which begin when its resource is
// started. refresh is called before each reading of the store.
func Compile(ctx extension.Context, cfg *bootstrapv3.Bootstrap, store *stats.Store, refresh func()) *Set {
	interval := compile.Duration(cfg.GetStatsFlushInterval(), defaultInterval)
	switch {
	case !cfg.GetStatsFlushOnAdmin():
	case cfg.GetStatsFlushInterval() != nil:
		ctx.Field("stats_flush_on_admin").Warn("this is left out, since stats_flush_interval is set too; keep one of the two")
	default:
		interval = 0
	}
	if len(cfg.GetStatsSinks()) == 0 {
		return nil
	}
	life, endLife := context.WithCancel(context.Background())
	set := &Set{stop: make(chan struct{}), endLife: endLife}
	for i, sinkCfg := range cfg.GetStatsSinks() {
		at := ctx.Field("stats_sinks").Index(i)
		const lost = "nothing is exported to this sink"
		var k sink
		if !at.Tolerate(lost, func() { ctx.Checker.Check(at.Scope, sinkCfg) }) ||
			!at.Tolerate(lost, func() { k = compileSink(at.Field("typed_config"), sinkCfg.GetTypedConfig()) }) {
			continue
		}
		s := &schedule{
			reader: reader{store: store, refresh: refresh, last: time.Now()}, interval: interval, stop: set.stop, life: life,
			log: ctx.Log().With("component", "stats", "sink", at.Path()), failures: ctx.RootStats.Sub("stats_sinks").Counter("flush_failed"),
		}
		if interval == 0 {
			s.asked = make(chan struct{}, 1)
			set.onAdmin = append(set.onAdmin, s.asked)
		}
		ctx.OnStart(func() error {
			set.running.Go(func() { k.run(s) })
			return nil
		})
	}
	return set
}

// compileSink returns nil if it refuses the sink.
func compileSink(ctx extension.Context, packed *anypb.Any) sink {
	msg, _ := packed.UnmarshalNew() // The walk reports what cannot be read.
	switch cfg := msg.(type) {
	case *metricsv3.StatsdSink:
		return compileStatsd(ctx, cfg)
	case *metricsv3.DogStatsdSink:
		return newStatsd(dogTags, cfg.GetPrefix(), compileDatagrams(ctx.Scope, cfg.GetAddress(), cfg.GetMaxBytesPerDatagram()))
	case *graphitev3.GraphiteStatsdSink:
		return newStatsd(graphiteTags, cfg.GetPrefix(), compileDatagrams(ctx.Scope, cfg.GetAddress(), cfg.GetMaxBytesPerDatagram()))
	case *metricsv3.MetricsServiceConfig:
		return &metricsService{cfg: cfg, node: ctx.Node, server: ctx.Callouts.GRPC(ctx.Scope.Field("grpc_service"), cfg.GetGrpcService())}
	case *otelv3.SinkConfig:
		return compileOpenTelemetry(ctx, cfg)
	}
	ctx.Fail("this is not a statistics sink",
		`set "@type" to a StatsdSink, DogStatsdSink, GraphiteStatsdSink, MetricsServiceConfig or OpenTelemetry's SinkConfig`)
	return nil
}

// AdminRead tells the sinks that the admin port's statistics were asked for. It does not wait.
func (s *Set) AdminRead() {
	if s == nil {
		return
	}
	for _, asked := range s.onAdmin {
		select {
		case asked <- struct{}{}:
		default:
		}
	}
}

// Close flushes every sink once more, and gives up on any that is slow.
func (s *Set) Close() {
	if s == nil {
		return
	}
	close(s.stop)
	defer s.endLife()
	defer time.AfterFunc(closeTimeout, s.endLife).Stop()
	s.running.Wait()
}
