package secret

import (
	"time"

	"github.com/sendling/sendling/internal/due"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// SampleExpiries updates each secret's gauge of when it ends, which is 0 for never. Those of a
// [Supply] have their source's gauge.
func (st *Store) SampleExpiries() {
	st.mu.Lock()
	defer st.mu.Unlock()
	// Secrets of one name share a gauge, which shows the first to end.
	earliest := make(map[*stats.Gauge]time.Time)
	for id, held := range st.entries {
		if id.origin == supplied {
			continue
		}
		gauge, expires := held.entry.(interface {
			expiry() (*stats.Gauge, time.Time)
		}).expiry()
		earliest[gauge] = due.Earlier(earliest[gauge], expires)
	}
	for gauge, expires := range earliest {
		gauge.Set(max(expires.Unix(), 0))
	}
}

func (e *entry[T]) expiry() (*stats.Gauge, time.Time) {
	return e.stats.Gauge("expiry_timestamp_seconds"), e.overview().Expires
}
