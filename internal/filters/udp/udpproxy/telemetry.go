package udpproxy

import (
	"time"

	datav3 "github.com/envoyproxy/go-control-plane/envoy/data/accesslog/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const (
	sessionEnd      = datav3.AccessLogType_UdpSessionEnd
	sessionPeriodic = datav3.AccessLogType_UdpPeriodic
)

// traffic counts one direction.
type traffic struct{ datagrams, bytes *stats.Counter }

func (t traffic) count(size int) {
	t.datagrams.Inc()
	t.bytes.Add(uint64(size))
}

type proxyStats struct {
	received, sent                       traffic
	sessions, noRoute, sendErrors, idled *stats.Counter
	active                               *stats.Gauge
}

func newProxyStats(scope stats.Scope) proxyStats {
	return proxyStats{
		received:   traffic{scope.Counter("downstream_sess_rx_datagrams"), scope.Counter("downstream_sess_rx_bytes")},
		sent:       traffic{scope.Counter("downstream_sess_tx_datagrams"), scope.Counter("downstream_sess_tx_bytes")},
		sessions:   scope.Counter("downstream_sess_total"),
		noRoute:    scope.Counter("downstream_sess_no_route"),
		sendErrors: scope.Counter("downstream_sess_tx_errors"),
		idled:      scope.Counter("idle_timeout"),
		active:     scope.Gauge("downstream_sess_active"),
	}
}

type clusterStats struct {
	received, sent                     traffic
	dropped, receiveErrors, sendErrors *stats.Counter
}

func newClusterStats(cluster stats.Scope) clusterStats {
	scope := cluster.Sub("udp")
	return clusterStats{
		received:      traffic{scope.Counter("sess_rx_datagrams"), cluster.Counter("upstream_cx_rx_bytes_total")},
		sent:          traffic{scope.Counter("sess_tx_datagrams"), cluster.Counter("upstream_cx_tx_bytes_total")},
		dropped:       scope.Counter("sess_rx_datagrams_dropped"),
		receiveErrors: scope.Counter("sess_rx_errors"),
		sendErrors:    scope.Counter("sess_tx_errors"),
	}
}

func setNumbers(info *message.Info, namespace string, numbers map[string]uint64) {
	for key, n := range numbers {
		info.SetMetadata(namespace, key, structpb.NewNumberValue(float64(n)))
	}
}

func (s *session) logAs(occasion datav3.AccessLogType) {
	if len(s.sessionLogs) == 0 {
		return
	}
	const namespace = "udp.proxy.session"
	s.info.SetMetadata(namespace, "cluster_name", structpb.NewStringValue(s.info.Upstream.Cluster))
	setNumbers(s.info, namespace, map[string]uint64{
		"bytes_sent": uint64(s.info.BytesSent.Load()), "bytes_received": uint64(s.info.BytesReceived.Load()),
		"datagrams_sent": s.sent.Load(), "datagrams_received": s.received.Load(), "errors_sent": s.sendErrors.Load(),
	})
	entry := format.Input{Info: s.info, LogType: occasion}
	if occasion == sessionEnd {
		entry.End = time.Now()
	}
	s.sessionLogs.Log(entry)
}

func (p *proxy) logTotals() {
	info, totals := &message.Info{Start: p.started}, p.stats
	setNumbers(info, "udp.proxy.proxy", map[string]uint64{
		"bytes_sent": totals.sent.bytes.Value(), "bytes_received": totals.received.bytes.Value(),
		"datagrams_sent": totals.sent.datagrams.Value(), "datagrams_received": totals.received.datagrams.Value(),
		"errors_sent": totals.sendErrors.Value(), "no_route": totals.noRoute.Value(),
		"session_total": totals.sessions.Value(), "idle_timeout": totals.idled.Value(),
	})
	p.proxyLogs.Log(format.Input{Info: info, End: time.Now()})
}
