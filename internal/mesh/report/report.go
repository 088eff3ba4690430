// Package report counts a mesh's connections in Istio's standard metrics, and logs each one.
package report

import (
	"context"
	"log/slog"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/sendling/sendling/internal/relay"
	"github.com/sendling/sendling/internal/telemetry/series"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Reporter holds the series of one proxy. It is safe for concurrent use.
type Reporter struct {
	log       *slog.Logger
	stats     stats.Scope
	active    *stats.Gauge
	overflows *stats.Counter
	series    series.Table[Labels, counters]
}

// New returns a reporter whose own statistics go below scope. Its owner runs [Reporter.Expire].
func New(log *slog.Logger, scope stats.Scope) *Reporter {
	return &Reporter{
		log: log, stats: scope,
		active: scope.Gauge("connections_active"), overflows: scope.Counter("series_overflow"),
	}
}

// Connection is the record of one connection. Its fields are filled in as they become known,
// until Open or End.
type Connection struct {
	Labels
	// Target is what the client asked for, and NextHop what was dialled for it.
	Target, NextHop string
	// Trace is the CONNECT's traceparent.
	Trace string

	reporter *Reporter
	entrance string
	client   netip.AddrPort
	start    time.Time
	// counted is nil until the connection is open.
	counted        *series.Row[counters]
	received, sent atomic.Uint64
}

// Begin starts a record, on which End must be called once. entrance is how the client came in.
func (r *Reporter) Begin(entrance string, client netip.AddrPort) *Connection {
	return &Connection{reporter: r, entrance: entrance, client: client, start: time.Now()}
}

// Open counts the connection as established, and returns what counts its bytes as they pass.
func (c *Connection) Open() relay.Meters {
	c.counted = c.reporter.hold(c.Labels)
	c.counted.Stats.opened.Inc()
	c.reporter.active.Add(1)
	meter := func(own *atomic.Uint64, shared *stats.Counter) relay.Meter {
		return func(n int) {
			own.Add(uint64(n))
			shared.Add(uint64(n))
		}
	}
	return relay.Meters{Received: meter(&c.received, c.counted.Stats.received), Sent: meter(&c.sent, c.counted.Stats.sent)}
}

// End counts and logs the outcome. The flag is set if we refused or cut the connection.
// Without one, err may still say how either end broke it off.
func (c *Connection) End(flag Flag, err error) {
	r := c.reporter
	c.flag = flag
	final := r.hold(c.Labels)
	if c.counted == nil {
		final.Stats.opened.Inc()
	} else {
		r.active.Add(-1)
		c.counted.Release()
	}
	final.Stats.closed.Inc()
	if final.Stats.failed != nil {
		final.Stats.failed.Inc()
	}
	final.Release()
	c.write(err)
}

func (c *Connection) write(err error) {
	level, text := slog.LevelInfo, "connection complete"
	switch {
	case c.counted == nil:
		level, text = slog.LevelWarn, "connection failed"
	case c.flag != "":
		level, text = slog.LevelWarn, "connection cut"
	}
	ctx, log := context.Background(), c.reporter.log
	if !log.Enabled(ctx, level) {
		return
	}
	var attrs []slog.Attr
	add := func(key, value string) {
		// Some of the text is a client's.
		const limit = 1024
		if value != "" {
			attrs = append(attrs, slog.String(key, value[:min(len(value), limit)]))
		}
	}
	direction := "outbound"
	if c.Inbound {
		direction = "inbound"
	}
	add("direction", direction)
	add("entrance", c.entrance)
	if c.client.IsValid() {
		add("src.addr", c.client.String())
	}
	add("src.workload", c.Source.Workload)
	add("src.namespace", c.Source.Namespace)
	add("src.identity", c.Source.Principal)
	add("dst.target", c.Target)
	add("dst.addr", c.NextHop)
	add("dst.service", c.serviceHost)
	add("dst.workload", c.Destination.Workload)
	add("dst.namespace", c.Destination.Namespace)
	add("dst.identity", c.Destination.Principal)
	add("traceparent", c.Trace)
	attrs = append(attrs, slog.Uint64("bytes_received", c.received.Load()), slog.Uint64("bytes_sent", c.sent.Load()),
		slog.Duration("duration", time.Since(c.start).Round(time.Millisecond)))
	add("flags", string(c.flag))
	if err != nil {
		add("error", err.Error())
	}
	log.LogAttrs(ctx, level, text, attrs...)
}
