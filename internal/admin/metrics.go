package admin

import (
	"bufio"
	"net/http"

	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Metrics serves a store's numbers to Prometheus, for a program that has none of the other pages.
func Metrics(store *stats.Store) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=UTF-8")
		out := bufio.NewWriter(w)
		defer out.Flush()
		selection{counters: store.Counters(), gauges: store.Gauges(), histograms: store.Histograms()}.writePrometheus(out, nil)
	})
}
