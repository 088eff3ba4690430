package admin

import (
	"fmt"
	"net/http"
)

// NewReadinessHandler returns the handler of a port that has only /healthz/ready.
func NewReadinessHandler(source Source) http.Handler {
	return onlyAt(func(w http.ResponseWriter) {
		state := source.State()
		if state == Live {
			fmt.Fprintln(w, "ready")
			return
		}
		w.WriteHeader(http.StatusInternalServerError)
		fmt.Fprintln(w, "not ready:", state)
		for _, reason := range source.Waiting() {
			writeLines(w, "pending: ", []string{redactProse(reason)})
		}
	}, "/healthz/ready")
}

// NewMetricsHandler returns the handler of a port that has only the statistics for Prometheus.
// It takes no parameters, as anyone may call it.
func NewMetricsHandler(source Source) http.Handler {
	h := &handler{source: source}
	return onlyAt(func(w http.ResponseWriter) { h.servePrometheus(w, query{}) }, "/metrics", "/stats/prometheus")
}

func onlyAt(serve func(http.ResponseWriter), paths ...string) http.Handler {
	mux := http.NewServeMux()
	for _, path := range paths {
		mux.HandleFunc("GET "+path, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "text/plain; charset=UTF-8")
			w.Header().Set("X-Content-Type-Options", "nosniff")
			serve(w)
		})
	}
	return mux
}
