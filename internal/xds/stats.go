package xds

import (
	"hash/fnv"
	"time"

	"github.com/sendling/sendling/internal/telemetry/stats"
)

// watchStats are Envoy's statistics of one subscription.
type watchStats struct {
	attempts, successes, rejections, failures, timeouts *stats.Counter
	updateTime, versionHash                             *stats.Gauge
	versionText                                         *stats.Text
}

func newWatchStats(scope stats.Scope) watchStats {
	return watchStats{
		attempts:    scope.Counter("update_attempt"),
		successes:   scope.Counter("update_success"),
		rejections:  scope.Counter("update_rejected"),
		failures:    scope.Counter("update_failure"),
		timeouts:    scope.Counter("init_fetch_timeout"),
		updateTime:  scope.Gauge("update_time"),
		versionHash: scope.Gauge("version"),
		versionText: scope.Text("version_text"),
	}
}

func (w watchStats) showVersion(version string) {
	w.updateTime.Set(time.Now().UnixMilli())
	hash := fnv.New64a()
	hash.Write([]byte(version))
	// Gauges are signed here, and those who read them expect no minus.
	w.versionHash.Set(int64(hash.Sum64() >> 1))
	w.versionText.Set(version)
}

// countOutcome counts how an attempt ended. On a stream, that is also where the next begins.
func (sub *Subscription) countOutcome(outcome *stats.Counter) {
	outcome.Inc()
	if _, streams := sub.source.transport.(*grpcTransport); streams {
		sub.stats.attempts.Inc()
	}
}
