package e2e

import (
	"net/http"
	"testing"
)

func TestClusterCountsTheRepliesToItsFailures(t *testing.T) {
	t.Parallel()
	silent := startUpstream(t, func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
	p := startProxy(t, gateway(listener{routes: []string{
		"{match: {prefix: /down}, route: {cluster: down, retry_policy: {retry_on: connect-failure, num_retries: 2}}}",
		"{match: {prefix: /empty}, route: {cluster: empty}}",
		"{match: {prefix: /}, route: {cluster: up, timeout: 0.05s}}",
	}}, silent.cluster(h1), cluster{name: "down", endpoints: []string{closedAddress(t)}}, cluster{name: "empty"}))

	c := p.client(h1)
	for name, counter := range map[string]string{"down": "503", "empty": "503", "up": "504"} {
		c.get("/" + name)
		for _, suffix := range []string{counter, "5xx", "completed"} {
			stat := "cluster." + name + ".upstream_rq_" + suffix
			wantEqual(t, stat, p.stat(stat), 1)
		}
	}
}
