package tcpproxy

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"time"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/relay"
	"github.com/sendling/sendling/internal/telemetry/accesslog"
	"github.com/sendling/sendling/internal/telemetry/format"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const attemptsExceeded extension.RouterEvent = "upstream_cx_connect_attempts_exceeded"

type filter struct {
	clusters    extension.Clusters
	choices     []choice
	totalWeight uint64

	// A zero duration means no limit.
	idleTimeout, maxDuration time.Duration
	maxAttempts              uint32

	loggers accesslog.Loggers
	stats   filterStats
}

type choice struct {
	cluster string
	weight  uint64
}

type filterStats struct {
	connections, noRoute *stats.Counter
	received, sent       *stats.Counter
	idled, expired       *stats.Counter
}

// Serve relays conn until both sides have finished, either aborts, or a limit passes.
func (f *filter) Serve(conn *message.Conn, _ message.ConnHandler) {
	f.stats.connections.Inc()
	info := &message.Info{Start: time.Now(), Conn: conn}
	if peer, ok := conn.RemoteAddr().(*net.TCPAddr); ok {
		info.ClientIP = peer.AddrPort().Addr().Unmap()
	}

	life := new(message.Lifetime)
	defer life.Cancel(message.ErrExchangeOver)
	defer context.AfterFunc(conn.Closing, func() { life.Cancel(context.Cause(conn.Closing)) })()
	life.SetIdleTimeout(f.idleTimeout, info.Start)
	if f.maxDuration > 0 {
		life.SetDeadline(message.MaxDurationTimeout, info.Start.Add(f.maxDuration))
	}

	if upstream, ok := f.connect(life.Context(), info); ok {
		life.Touch()
		relay.Conns(life, conn.Conn, upstream, f.meters(info))
		_ = upstream.Close()
	}

	switch cause := life.Err(); {
	case errors.Is(cause, message.IdleTimeout):
		f.stats.idled.Inc()
	case errors.Is(cause, message.MaxDurationTimeout):
		f.stats.expired.Inc()
		info.Flags |= message.DurationTimeout
	default:
		// The upstream's refusal of our certificate can come after the handshake.
		if failure, ok := errors.AsType[*message.UpstreamError](cause); ok {
			info.Flags |= failure.Reason.Flag()
			info.Upstream.TransportFailure = failure.Transport
		}
	}
	f.loggers.Log(format.Input{Info: info, End: time.Now()})
}

func (f *filter) meters(info *message.Info) relay.Meters {
	return relay.Meters{
		Received: func(n int) {
			info.BytesReceived.Add(int64(n))
			f.stats.received.Add(uint64(n))
		},
		Sent: func(n int) {
			info.BytesSent.Add(int64(n))
			f.stats.sent.Add(uint64(n))
		},
	}
}

// connect records in info why it failed, unless that was because ctx ended.
func (f *filter) connect(ctx context.Context, info *message.Info) (net.Conn, bool) {
	cluster, ok := f.clusters.Get(f.pickCluster())
	if !ok {
		f.stats.noRoute.Inc()
		info.Flags |= message.NoClusterFound
		return nil, false
	}
	for range f.maxAttempts {
		upstream, err := cluster.Dial(ctx, info)
		if err == nil {
			return upstream, true
		}
		if errors.Is(err, message.ErrNoHealthyUpstream) {
			info.Flags |= message.NoHealthyUpstream
		}
		failure, ok := errors.AsType[*message.UpstreamError](err)
		if !ok {
			return nil, false
		}
		info.Flags |= failure.Reason.Flag()
		if failure.Reason == message.Overflow {
			return nil, false
		}
	}
	cluster.Count(attemptsExceeded)
	info.Flags |= message.UpstreamRetryLimitExceeded
	return nil, false
}

func (f *filter) pickCluster() string {
	point, i := rand.N(f.totalWeight), 0
	for ; point >= f.choices[i].weight; i++ {
		point -= f.choices[i].weight
	}
	return f.choices[i].cluster
}
