package e2e

import (
	"crypto/rand"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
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

func TestUpstreamThatKeepsGoingAwayFailsNoPost(t *testing.T) {
	t.Parallel()
	const clients, each = 6, 20
	var handled atomic.Int64
	up := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		if handled.Add(1)%5 == 0 {
			w.Header().Set("Connection", "close") // net/http sends GOAWAY for this.
		}
		_, _ = w.Write(body)
	})
	p := startProxy(t, gateway(listener{}, up.cluster(h2)))

	var running sync.WaitGroup
	for i := range clients {
		c := p.client([]protocol{h1, h2}[i%2])
		running.Go(func() {
			for range each {
				sent := strings.Repeat(rand.Text(), 2000)
				if got, err := c.try(c.request("POST", "/", strings.NewReader(sent))); err != nil || got.body != sent {
					t.Errorf("got %.100q, %v; want the body back", got.body, err)
					return
				}
			}
		})
	}
	running.Wait()
	wantEqual(t, "requests handled", handled.Load(), clients*each)
}
