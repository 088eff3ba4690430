package tcpproxy

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"time"

	datav3 "github.com/envoyproxy/go-control-plane/envoy/data/accesslog/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/backoff"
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
	// hash is nil without a hash_policy.
	hash func(*message.Info) (uint64, bool)

	// A zero duration means no limit.
	idleTimeout, maxDuration time.Duration
	// jitter is the most that is added to maxDuration.
	jitter      time.Duration
	maxAttempts uint32
	// backOff is zero if attempts follow each other at once.
	backOff backoff.Policy

	// tunneling is nil if the bytes go to the endpoint as they are.
	tunneling *tunneling

	loggers  accesslog.Loggers
	progress progress
	stats    filterStats
}

type choice struct {
	cluster string
	weight  uint64
	subset  *structpb.Struct
}

type filterStats struct {
	connections, noRoute *stats.Counter
	received, sent       *stats.Counter
	idled, expired       *stats.Counter
}

// Serve relays conn until both sides have finished, either aborts, or a limit passes.
func (f *filter) Serve(conn *message.Conn, _ message.ConnHandler) {
	f.stats.connections.Inc()
	info := &message.Info{Start: time.Now(), Conn: conn, State: conn.State}
	conn.Outcome = info
	if peer, ok := conn.RemoteAddr().(*net.TCPAddr); ok {
		info.ClientIP = peer.AddrPort().Addr().Unmap()
	}

	life := new(message.Lifetime)
	defer life.Cancel(message.ErrExchangeOver)
	defer context.AfterFunc(conn.Closing, func() { life.Cancel(context.Cause(conn.Closing)) })()
	life.SetIdleTimeout(f.idleTimeout, info.Start)
	if f.maxDuration > 0 {
		life.SetDeadline(message.MaxDurationTimeout, info.Start.Add(f.maxDuration+rand.N(max(f.jitter, 1))))
	}
	if f.progress.atStart {
		f.loggers.Log(format.Input{Info: info, LogType: datav3.AccessLogType_TcpConnectionStart})
	}

	if f.tunneling != nil {
		f.relayInTunnel(life, info)
	} else {
		f.relayDirectly(life, info)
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

func (f *filter) relayDirectly(life *message.Lifetime, info *message.Info) {
	var upstream net.Conn
	dial := func(cluster extension.Cluster, sel extension.Selection) (err error) {
		// A context of life's own would be kept for as long as the connection.
		var dialling message.Lifetime
		if err := life.Watch(&dialling); err != nil {
			return err
		}
		defer func() { _ = life.Unwatch(&dialling) }()
		upstream, err = cluster.Dial(dialling.Context(), info, sel)
		return err
	}
	if f.connect(life, info, dial) {
		defer upstream.Close()
		announceUpstream(info, message.Header{})
		defer f.logWhileRelaying(info)()
		life.Touch()
		relay.Conns(life, info.Conn.Conn, upstream, f.meters(info))
	}
}

func announceUpstream(info *message.Info, answer message.Header) {
	if watch := info.Conn.OnUpstream; watch != nil {
		watch(info, answer)
	}
}

// connect makes attempts until one succeeds. It records in info why none did, unless
// that was because the connection's life ended.
func (f *filter) connect(life *message.Lifetime, info *message.Info, attempt func(extension.Cluster, extension.Selection) error) bool {
	chosen := f.pickCluster()
	name, overridden := info.State.Lookup(message.TCPProxyClusterKey)
	if !overridden {
		name = chosen.cluster
	}
	cluster, ok := f.clusters.Get(name)
	if !ok {
		f.stats.noRoute.Inc()
		info.Flags |= message.NoClusterFound
		return false
	}
	sel := extension.Selection{Subset: chosen.subset}
	if f.hash != nil {
		sel.Hash, sel.Hashed = f.hash(info)
	}
	for n := range f.maxAttempts {
		if n > 0 && f.backOff.Base > 0 && backoff.Sleep(life.Context(), f.backOff.Delay(int(n))) != nil {
			return false
		}
		err := attempt(cluster, sel)
		if err == nil {
			return true
		}
		if errors.Is(err, message.ErrNoHealthyUpstream) {
			info.Flags |= message.NoHealthyUpstream
		}
		failure, ok := errors.AsType[*message.UpstreamError](err)
		if !ok {
			return false
		}
		info.Flags |= failure.Reason.Flag()
		if failure.Reason == message.Overflow {
			return false
		}
	}
	cluster.Count(attemptsExceeded)
	info.Flags |= message.UpstreamRetryLimitExceeded
	return false
}

func (f *filter) pickCluster() choice {
	point, i := rand.N(f.totalWeight), 0
	for ; point >= f.choices[i].weight; i++ {
		point -= f.choices[i].weight
	}
	return f.choices[i]
}
