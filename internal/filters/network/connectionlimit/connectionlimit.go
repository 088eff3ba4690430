// Package connectionlimit is the network filter that limits how many connections a filter chain has.
package connectionlimit

import (
	"sync/atomic"
	"time"

	limitv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/connection_limit/v3"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/overload"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// maxDelayed bounds the connections that wait out the delay. Any more are closed at once.
const maxDelayed = 1024

// Extension registers envoy.filters.network.connection_limit.
func Extension() extension.Extension {
	return extension.Extension{
		Tables:        []support.Table{support.Honour(&limitv3.ConnectionLimit{}, "stat_prefix", "max_connections", "delay", "runtime_enabled")},
		NetworkFilter: extension.NewFactory(build),
	}
}

type filter struct {
	enabled runtimekeys.BoolValue
	most    uint64
	delay   time.Duration

	served, delayed atomic.Uint64
	active          *stats.Gauge
	limited         *stats.Counter
}

func build(ctx extension.Context, cfg *limitv3.ConnectionLimit) message.NetworkFilter {
	if cfg.GetMaxConnections() == nil {
		ctx.Fail("there is no limit", "set max_connections")
	}
	scope := ctx.HoldStats(ctx.RootStats.Sub("connection_limit").Labelled("envoy_connection_limit_prefix", cfg.GetStatPrefix()))
	return &filter{
		enabled: runtimekeys.Flag(ctx.Scope, cfg.GetRuntimeEnabled()),
		most:    cfg.GetMaxConnections().GetValue(),
		delay:   cfg.GetDelay().AsDuration(),
		active:  scope.Gauge("active_connections"),
		limited: scope.Counter("limited_connections"),
	}
}

func (f *filter) Serve(conn *message.Conn, next message.ConnHandler) {
	if !f.enabled.Load() {
		next.Serve(conn)
		return
	}
	f.active.Add(1)
	defer f.active.Add(-1)
	if overload.Take(&f.served, f.most) {
		defer overload.Return(&f.served)
		next.Serve(conn)
		return
	}
	f.limited.Inc()
	if f.delay > 0 && overload.Take(&f.delayed, maxDelayed) {
		defer overload.Return(&f.delayed)
		_ = backoff.Sleep(conn.Draining, f.delay)
	}
}
