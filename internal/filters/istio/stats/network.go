package stats

import (
	"sync"
	"time"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

type networkFilter struct {
	describer
	connections, custom plan
	// interval is zero if a connection is reported only at its end.
	interval time.Duration
}

// Serve reports a connection at each interval while it is relayed, and at its end.
func (f *networkFilter) Serve(conn *message.Conn, next message.ConnHandler) {
	c, start := &connection{filter: f}, time.Now()
	if f.interval > 0 {
		conn.WatchUpstream(c.follow)
	}
	defer c.end(conn, start)
	next.Serve(conn)
}

type connection struct {
	filter *networkFilter

	mu    sync.Mutex
	timer *time.Timer
	ended bool
	// tally is nil until the first report, which settles the labels.
	tally          *tally
	received, sent int64
}

// follow reports from a copy, since the TCP proxy writes to info again when the relay ends.
func (c *connection) follow(info *message.Info, _ message.Header) {
	seen := info.Clone()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.timer = time.AfterFunc(c.filter.interval, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if !c.ended {
			seen.BytesReceived.Store(info.BytesReceived.Load())
			seen.BytesSent.Store(info.BytesSent.Load())
			c.report(&format.Input{Info: seen}, amounts{})
			c.timer.Reset(c.filter.interval)
		}
	})
}

// report adds to measured what has happened since the last report.
func (c *connection) report(in *format.Input, measured amounts) {
	info := in.Info
	if c.tally == nil {
		l := labels{flags: info.Flags}
		c.filter.describe(&l, info, nil)
		l.text[requestProtocol] = "tcp"
		c.tally, measured[begun] = c.filter.connections.open(&l, in), 1
	}
	nowReceived, nowSent := info.BytesReceived.Load(), info.BytesSent.Load()
	measured[received], measured[sent] = uint64(nowReceived-c.received), uint64(nowSent-c.sent)
	c.received, c.sent = nowReceived, nowSent
	c.tally.add(&measured)
}

func (c *connection) end(conn *message.Conn, start time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ended = true; c.timer != nil {
		c.timer.Stop()
	}
	info := conn.Outcome
	if info == nil || info.Conn == nil {
		// No TCP proxy ran.
		info = &message.Info{Start: start, Conn: conn, State: conn.State}
		if conn.Outcome != nil {
			info.Flags, info.Details = conn.Outcome.Flags, conn.Outcome.Details
		}
	}
	in := &format.Input{Info: info, End: time.Now()}
	c.report(in, amounts{ended: 1})
	c.tally.close()
	c.filter.custom.record(&labels{}, in, &amounts{})
}
