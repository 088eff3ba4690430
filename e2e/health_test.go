package e2e

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
)

// healthChecks are frequent, and never time out unless fields say so.
func healthChecks(fields string) string {
	if !strings.Contains(fields, "timeout:") {
		fields += ", timeout: 600s"
	}
	return "health_checks: [{interval: 0.02s, no_traffic_interval: 0.02s, healthy_threshold: 2, unhealthy_threshold: 2, " + fields + "}]"
}

// patient is an upstream that answers with its name, and can be checked in all three ways.
type patient struct {
	*upstream
	ill atomic.Bool
	// pingPort answers "ping" with "pong".
	pingPort int
	grpc     *health.Server
}

func startPatient(t *testing.T, name string) *patient {
	p, rpc := &patient{grpc: health.NewServer()}, grpc.NewServer()
	grpc_health_v1.RegisterHealthServer(rpc, p.grpc)
	p.upstream = startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.URL.Path == grpc_health_v1.Health_Check_FullMethodName:
			rpc.ServeHTTP(w, r)
		case r.URL.Path == "/health" && p.ill.Load():
			w.WriteHeader(http.StatusServiceUnavailable)
		default:
			_, _ = io.WriteString(w, name)
		}
	})
	pings := must(net.Listen("tcp", "127.0.0.1:0"))(t)
	t.Cleanup(func() { _ = pings.Close() })
	p.pingPort = pings.Addr().(*net.TCPAddr).Port
	go func() {
		for conn, err := pings.Accept(); err == nil; conn, err = pings.Accept() {
			go p.answerPings(conn)
		}
	}()
	return p
}

func (p *patient) answerPings(conn net.Conn) {
	defer conn.Close()
	for ping := make([]byte, 4); ; {
		if _, err := io.ReadFull(conn, ping); err != nil || string(ping) != "ping" || p.ill.Load() {
			return
		}
		_, _ = io.WriteString(conn, "pong")
	}
}

func (p *patient) setIll(ill bool) {
	p.ill.Store(ill)
	if ill {
		p.grpc.Shutdown()
	} else {
		p.grpc.Resume()
	}
}

// answerers returns the distinct bodies of a few replies, which are enough to go round a cluster.
func answerers(c *client) string {
	bodies := make(map[string]bool)
	for range 8 {
		bodies[c.get("/").body] = true
	}
	return strings.Join(slices.Sorted(maps.Keys(bodies)), " ")
}

func TestEndpointThatFailsItsCheckGetsNoTrafficUntilItRecovers(t *testing.T) {
	t.Parallel()
	for kind, check := range map[string]string{
		"HTTP1": "http_health_check: {path: /health}",
		"HTTP2": "http_health_check: {path: /health, codec_client_type: HTTP2}",
		"TCP":   `tcp_health_check: {send: {text: "70696e67"}, receive: [{text: "706f6e67"}]}`,
		"gRPC":  "grpc_health_check: {}",
	} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			a, b := startPatient(t, "a"), startPatient(t, "b")
			config := gateway(listener{}, cluster{endpoints: []string{a.address(), b.address()}, protocol: h2, fields: healthChecks(check)})
			if kind == "TCP" {
				for _, each := range []*patient{a, b} {
					address := socketAddress(each.address())
					config = strings.Replace(config, address, fmt.Sprintf("%s, health_check_config: {port_value: %d}", address, each.pingPort), 1)
				}
			}
			p := startProxy(t, config)
			c := p.client(h1)
			wantEqual(t, "endpoints in use at first", answerers(c), "a b")

			b.setIll(true)
			p.waitStat("cluster.up.membership_healthy", 1)
			p.waitLog("endpoint is unhealthy", b.address())
			wantEqual(t, "endpoints in use", answerers(c), "a")
			wantEqual(t, "healthy by the check", p.stat("cluster.up.health_check.healthy"), 1)
			wantContains(t, "/clusters", p.admin("/clusters").body, b.address()+"::health_flags::/failed_active_hc")

			b.setIll(false)
			p.waitStat("cluster.up.membership_healthy", 2)
			wantEqual(t, "endpoints in use in the end", answerers(c), "a b")
			wantEqual(t, "requests counted", p.stat("cluster.up.upstream_rq_total"), 24)
		})
	}
}

func TestReadinessWaitsForTheFirstHealthChecks(t *testing.T) {
	t.Parallel()
	asked := make(chan struct{}, 1)
	held, release := context.WithCancel(t.Context())
	defer release()
	slow := startUpstream(t, func(w http.ResponseWriter, _ *http.Request) {
		select {
		case asked <- struct{}{}:
		default:
		}
		<-held.Done()
		_, _ = io.WriteString(w, "slow")
	})
	p := launchProxy(t, gateway(listener{}, cluster{
		endpoints: []string{slow.address(), closedAddress(t)},
		fields:    healthChecks("http_health_check: {path: /health}"),
	}))
	receive(t, "the first check", asked)
	p.waitLog("endpoint is unhealthy", "connection refused")
	wantEqual(t, "/ready during the check", p.admin("/ready").status, 503)

	release()
	p.waitReady()
	wantEqual(t, "endpoints in use", answerers(p.client(h1)), "slow")
}

func TestHealthCheckThatTimesOutFails(t *testing.T) {
	t.Parallel()
	silent := startUpstream(t, func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
	p := startProxy(t, gateway(listener{}, cluster{
		endpoints: []string{silent.address()},
		fields:    healthChecks("http_health_check: {path: /health}, timeout: 0.05s") + ", common_lb_config: {healthy_panic_threshold: {}}",
	}))
	p.client(h1).get("/").want(t, 503, "no healthy upstream")
	p.waitLog("endpoint is unhealthy", "timeout")
	wantEqual(t, "counted as a network failure", p.stat("cluster.up.health_check.network_failure") > 0, true)
}

func TestHealthChecksUseTheClustersTLSButNotItsCredential(t *testing.T) {
	t.Parallel()
	ca, token, sds := newCA(t, "upstreams"), newSecret(), startSDS(t)
	up := startTLSUpstream(t, &tls.Config{Certificates: []tls.Certificate{issue(t, ca, "up.test").TLS}, NextProtos: []string{"h2", "http/1.1"}}, nil)
	p := launchProxy(t, bootstrap{
		listeners: []listener{{}},
		secrets:   []string{staticToken("token", inline(token))},
		clusters: []cluster{sds.cluster(), {
			endpoints: []string{up.address()},
			protocol:  h2,
			tls:       "sni: up.test, common_tls_context: {alpn_protocols: [h2], validation_context_sds_secret_config: " + fromSDS("ca") + "}",
			filters:   []string{injector("{name: token}")},
			fields:    healthChecks("http_health_check: {path: /health}, tls_options: {alpn_protocols: [http/1.1]}"),
		}},
	}.String())
	sds.pushBundle("ca", ca)
	p.waitReady()
	wantEqual(t, "checks that failed for want of the bundle", p.stat("cluster.up.health_check.failure"), 0)

	p.client(h1).get("/").want(t, 200, "ok")
	got := make(map[string]string)
	for _, r := range up.seen() {
		got[r.RequestURI] = fmt.Sprint(r.TLS.ServerName, " ", r.TLS.NegotiatedProtocol, " ", r.Header.Get("Authorization") == token)
	}
	wantEqual(t, "requests", fmt.Sprint(got), "map[/:up.test h2 true /health:up.test http/1.1 false]")
}

func TestEndpointSteersTrafficWithHeaders(t *testing.T) {
	t.Parallel()
	degraded := startUpstream(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("X-Envoy-Degraded", "true")
		_, _ = io.WriteString(w, "degraded")
	})
	sound := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/leave" {
			w.Header().Set("X-Envoy-Immediate-Health-Check-Fail", "true")
		}
		_, _ = io.WriteString(w, "sound")
	})
	config := gateway(listener{}, cluster{
		endpoints: []string{degraded.address(), sound.address()},
		fields:    "health_checks: [{timeout: 600s, interval: 600s, no_traffic_interval: 600s, healthy_threshold: 1, unhealthy_threshold: 3, http_health_check: {path: /}}]",
	})
	p := startProxy(t, strings.Replace(config, "cluster_name: up", "cluster_name: up, policy: {overprovisioning_factor: 200}", 1))
	c := p.client(h1)
	wantEqual(t, "degraded endpoints", p.stat("cluster.up.membership_degraded"), 1)
	wantEqual(t, "endpoints in use", answerers(c), "sound")

	c.get("/leave").want(t, 200, "sound")
	p.waitStat("cluster.up.membership_healthy", 0)
	wantEqual(t, "endpoints in use after one asked to leave", answerers(c), "degraded")
	wantEqual(t, "passive failures", p.stat("cluster.up.health_check.passive_failure"), 1)
}
