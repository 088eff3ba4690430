package e2e

import (
	"io"
	"net/http"
	"sync/atomic"
	"testing"
)

const (
	outlierStats = "cluster.up.outlier_detection.ejections_"
	// ejectForGood keeps an endpoint out for longer than any test runs.
	ejectForGood = "max_ejection_percent: 50, base_ejection_time: 3600s, "
)

func TestOutlierIsEjected(t *testing.T) {
	t.Parallel()
	serve := func(handler http.HandlerFunc) func(*testing.T) string {
		return func(t *testing.T) string { return startUpstream(t, handler).address() }
	}
	const split = "split_external_local_origin_errors: true, consecutive_local_origin_failure: 2"
	for name, c := range map[string]struct {
		start                     func(*testing.T) string
		config, contentType, rule string
	}{
		"for errors": {
			start:  serve(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(500) }),
			config: "consecutive_5xx: 2", rule: "consecutive_5xx",
		},
		"for gRPC statuses": {
			start:  serve(func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Grpc-Status", "14") }),
			config: "consecutive_gateway_failure: 2, enforcing_consecutive_gateway_failure: 100", rule: "consecutive_gateway_failure",
			contentType: "application/grpc",
		},
		"for refused connections": {start: closedAddress, config: "consecutive_5xx: 2", rule: "consecutive_5xx"},
		"for resets": {
			start:  serve(func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }),
			config: split, rule: "consecutive_local_origin_failure",
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			bad := c.start(t)
			p := startProxy(t, gateway(listener{}, cluster{
				endpoints: []string{startUpstream(t, nil).address(), bad},
				fields:    "outlier_detection: {" + ejectForGood + c.config + "}",
			}))
			client := p.client(h2)
			for range 4 {
				client.get("/", "Content-Type", c.contentType)
			}
			p.waitStat("cluster.up.membership_healthy", 1)
			p.waitLog("ejected as an outlier", bad, c.rule)
			wantEqual(t, "endpoints in use", answerers(client), "ok")
			wantEqual(t, "ejections", p.stat(outlierStats+"enforced_"+c.rule), 1)
			wantContains(t, "/clusters", p.admin("/clusters").body, bad+"::health_flags::/failed_outlier_check")
		})
	}
}

func TestTimeoutsMakeAnOutlier(t *testing.T) {
	t.Parallel()
	silent := startUpstream(t, func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
	for name, route := range map[string]string{"route": "timeout: 0.2s", "per try": "retry_policy: {per_try_timeout: 0.2s}"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			up := silent.cluster(h1)
			up.fields = "outlier_detection: {" + ejectForGood + "always_eject_one_host: true, consecutive_5xx: 2}"
			p := startProxy(t, gateway(listener{routes: []string{"{match: {prefix: /}, route: {cluster: up, " + route + "}}"}}, up))
			for ejected := range 2 {
				wantEqual(t, "status", p.client(h1).get("/").status, 504)
				wantEqual(t, "ejected", p.stat(outlierStats+"active"), ejected)
			}
		})
	}
}

func TestTCPProxyEjectsAnEndpointThatRefusesConnections(t *testing.T) {
	t.Parallel()
	p := startProxy(t, gateway(
		listener{network: extension("tcp", "filters.network.tcp_proxy.v3.TcpProxy", "stat_prefix: in, cluster: up")},
		cluster{endpoints: []string{startUpstream(t, nil).address(), closedAddress(t)}, fields: "outlier_detection: {" + ejectForGood + "consecutive_5xx: 1}"}))
	c := p.client(h1)
	for range 2 {
		_, _ = c.try(c.request("GET", "/", nil, "Connection", "close")) // one of the two fails
	}
	p.waitStat("cluster.up.membership_healthy", 1)
	for range 4 {
		c.get("/", "Connection", "close").want(t, 200, "ok")
	}
}

func TestOutlierReturns(t *testing.T) {
	t.Parallel()
	for reason, fields := range map[string]string{
		"its time is up":           "outlier_detection: {max_ejection_percent: 50, consecutive_5xx: 1, base_ejection_time: 0.1s, interval: 0.02s}",
		"it passed a health check": "outlier_detection: {" + ejectForGood + "consecutive_5xx: 1}, " + healthChecks("tcp_health_check: {}"),
	} {
		t.Run(reason, func(t *testing.T) {
			t.Parallel()
			var failed atomic.Bool
			flaky := startUpstream(t, func(w http.ResponseWriter, _ *http.Request) {
				if !failed.Swap(true) {
					w.WriteHeader(500)
				}
				_, _ = io.WriteString(w, "flaky")
			})
			p := startProxy(t, gateway(listener{}, cluster{endpoints: []string{startUpstream(t, nil).address(), flaky.address()}, fields: fields}))
			c := p.client(h1)
			answerers(c)
			wantEqual(t, "ejections", p.stat(outlierStats+"enforced_total"), 1)
			p.waitLog("ejected endpoint is back", flaky.address(), reason)
			eventually(t, "both endpoints are in use", func() bool { return answerers(c) == "flaky ok" })
			wantEqual(t, "ejections in force", p.stat(outlierStats+"active"), 0)
		})
	}
}
