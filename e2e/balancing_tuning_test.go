package e2e

import (
	"io"
	"net"
	"net/http"
	"strconv"
	"testing"

	orcaservicev3 "github.com/cncf/xds/go/xds/service/orca/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
)

func TestBalancingSmallHashTablesLeaveEndpointsOut(t *testing.T) {
	t.Parallel()
	var entries []string
	for _, name := range []string{"a", "b", "c", "d"} {
		entries = append(entries, startBackend(t, name).entry())
	}
	const ring, table = "minimum_ring_size: 1, maximum_ring_size: 1", "table_size: 3"
	cases := []struct {
		name, fields string
		reached      int
	}{
		{"old_ring", "lb_policy: RING_HASH, ring_hash_lb_config: " + mapping(ring), 1},
		{"new_ring", "load_balancing_policy: " + balancingPolicy("ring_hash.v3.RingHash", ring), 1},
		{"old_maglev", "lb_policy: MAGLEV, maglev_lb_config: " + mapping(table), 3},
		{"new_maglev", "load_balancing_policy: " + balancingPolicy("maglev.v3.Maglev", table), 3},
		{"default_ring", "lb_policy: RING_HASH", 4},
		{"default_maglev", "lb_policy: MAGLEV", 4},
	}
	var routes, clusters []string
	for _, tt := range cases {
		routes = append(routes, balancingRoute(tt.name, "hash_policy: [{header: {header_name: x-key}}]"))
		clusters = append(clusters, balancingCluster(tt.name, tt.fields, localityOf("", entries...)))
	}
	c := balancingProxy(t, listener{routes: routes}, clusters...).client(h1)
	for _, tt := range cases {
		reached := make(map[string]bool)
		for key := range 80 {
			got := c.get("/"+tt.name, "x-key", strconv.Itoa(key))
			wantEqual(t, "the status from "+tt.name, got.status, 200)
			reached[got.body] = true
		}
		wantEqual(t, "endpoints reached by "+tt.name, len(reached), tt.reached)
	}
}

func TestBalancingTuningOfLoadReports(t *testing.T) {
	t.Parallel()
	reporting := func(name, report string) string {
		b := &backend{upstream: startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get("x-silent") == "" {
				w.Header().Set("endpoint-load-metrics", "TEXT cpu_utilization=1, "+report)
			}
			_, _ = io.WriteString(w, name)
		})}
		return b.entry()
	}
	sound := reporting("sound", "rps_fractional=6")

	// Requests are served in plaintext, and streamed reports only over TLS.
	server := grpc.NewServer(grpc.Creds(credentials.NewTLS(serverTLS(issue(t, newCA(t, "CA"), "orca.test"), nil))))
	orcaservicev3.RegisterOpenRcaServiceServer(server, &balancingReporter{rate: 7})
	socket := must(net.Listen("tcp", "127.0.0.1:0"))(t)
	serveGRPC(server, socket)
	t.Cleanup(server.Stop)
	_, port, _ := net.SplitHostPort(socket.Addr().String())

	weighted := func(fields string) string {
		return "load_balancing_policy: " + balancingPolicy("client_side_weighted_round_robin.v3.ClientSideWeightedRoundRobin",
			"blackout_period: 0s, weight_update_period: 0.1s", fields)
	}
	p := balancingProxy(t, listener{routes: []string{balancingRoute("penalised"), balancingRoute("expiring"), balancingRoute("streamed")}},
		balancingCluster("penalised", weighted("error_utilization_penalty: 6"), localityOf("", sound, reporting("erring", "rps_fractional=8, eps=4"))),
		balancingCluster("expiring", weighted("weight_expiration_period: 1s"), localityOf("", sound, reporting("weak", "rps_fractional=2"))),
		balancingCluster("streamed", joinNonEmpty([]string{
			weighted("enable_oob_load_report: true, oob_reporting_config: {port_value: " + port + ", transport_socket_match_criteria: {for: reports}}"),
			"transport_socket_matches: " + list(mapping("name: secure, match: {for: reports}", transportSocket("Upstream", "sni: orca.test"))),
		}), localityOf("", sound)))
	c := p.client(h1)

	// The erring endpoint weighs 8 / (1 + 6 * 4/8) = 2, where the default penalty would leave it 5.
	eventually(t, "errors cost their share", func() bool { return balancingTally(c, 16, "/penalised")["sound"] == 12 })

	eventually(t, "requests follow the reports", func() bool { return balancingTally(c, 16, "/expiring")["sound"] == 12 })
	eventually(t, "the reports have expired", func() bool { return balancingTally(c, 16, "/expiring", "x-silent", "1")["sound"] == 8 })
	p.waitStat("cluster.expiring.max_host_weight", 1)

	p.waitStat("cluster.streamed.max_host_weight", 7)
	c.get("/streamed").want(t, 200, "sound")
}
