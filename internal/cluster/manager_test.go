package cluster

import (
	"errors"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
)

func TestOnlyTheVersionInServiceWritesGauges(t *testing.T) {
	r, a := newDiscoveryRig(t), startServer(t)
	r.push(at(a) + "circuit_breakers { thresholds { max_requests { value: 7 } track_remaining: true } }")
	serving := map[string]int{"membership_total": 1, "membership_change": 1, "circuit_breakers.default.remaining_rq": 7, "circuit_breakers.default.rq_open": 0}

	const next = "circuit_breakers { thresholds { max_requests {} track_remaining: true } }"
	if _, err := r.admit(`name: "up" lb_policy: CLUSTER_PROVIDED ` + next); err == nil {
		t.Fatal("the faulty version was admitted")
	}
	r.wantStats(serving)
	warm := r.warm(next)
	r.wantStats(serving)
	r.wantOnly(a)

	r.activate(warm)
	r.wantStats(map[string]int{"membership_total": 0, "membership_change": 2, "circuit_breakers.default.rq_open": 1, "upstream_rq_total": 2})
}

func TestBreakersCountAcrossVersions(t *testing.T) {
	r, a := newDiscoveryRig(t), startServer(t)
	r.push(at(a))
	busy, err := r.cluster.Send(r.request("/stream"), extension.SendOptions{})
	check(t, err)

	r.push(at(a) + "circuit_breakers { thresholds { max_requests { value: 1 } track_remaining: true } }")
	r.wantStats(map[string]int{"circuit_breakers.default.rq_open": 1, "circuit_breakers.default.remaining_rq": 0})
	_, err = r.send(r.request("/"))
	wantFailure(t, err, message.Overflow, "")

	busy.Close()
	r.awaitStat("circuit_breakers.default.remaining_rq", 1)
	r.wantStats(map[string]int{"circuit_breakers.default.rq_open": 0})
	r.wantOnly(a)
}

func TestARemovedClusterServesThoseWhoFoundIt(t *testing.T) {
	r := newDiscoveryRig(t)
	v, err := r.admit(`name: "passing" ` + at(startServer(t)))
	check(t, err)
	r.manager.Add(v.Cluster, v.resource)
	found, _ := r.manager.Get("passing")

	r.manager.Remove("passing")
	v.resource.Release()
	if _, ok := r.manager.Get("passing"); ok {
		t.Error("the cluster can still be found")
	}
	if got, err := bodyOf(found.Send(r.request("/proto"), extension.SendOptions{})); got != "HTTP/1.1" {
		t.Errorf("got %q, %v", got, err)
	}
	if counters, gauges := r.store.Counters(), r.store.Gauges(); len(counters)+len(gauges) > 0 {
		t.Errorf("statistics are left: %v %v", counters, gauges)
	}
}

func TestUpdatesFailNoRequest(t *testing.T) {
	for name, protocol := range map[string]string{"HTTP/1": "", "HTTP/2": "http2_protocol_options {}"} {
		t.Run(name, func(t *testing.T) {
			r, servers := newDiscoveryRig(t), []net.Addr{startServer(t), startServer(t), startServer(t)}
			r.push(protocol + at(servers[0]))
			var (
				clients sync.WaitGroup
				done    atomic.Bool
				served  atomic.Int64
			)
			for range 4 {
				clients.Go(func() {
					for ; !done.Load(); served.Add(1) {
						if _, err := r.send(r.request("/")); err != nil {
							t.Errorf("a request failed: %v", err)
						}
					}
				})
			}
			defer clients.Wait()
			defer done.Store(true)
			for i := range 60 {
				if i%2 == 0 {
					r.push(protocol + at(servers[i%3]))
				} else {
					r.cluster.members.assign(&assignment{
						targets:  []*target{{standing: standing{weight: 1}, addresses: servers[i%3:][:1]}},
						failover: emptyAssignment().failover,
					})
				}
				before := served.Load()
				r.eventually("more requests are served", func() bool { return served.Load() > before })
			}
		})
	}
}

func TestHandlerWaitsForCDS(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, result := newDiscoveryRig(t), make(chan error, 1)
		go func() {
			_, err := r.send(r.request("/"))
			result <- err
		}()
		other, err := r.admit(`name: "other"`)
		check(t, err)
		synctest.Wait()
		r.manager.Add(other.Cluster, other.resource)
		if synctest.Wait(); len(result) > 0 {
			t.Fatalf("the call ended early: %v", <-result)
		}
		r.push("")
		if err := <-result; !errors.Is(err, message.ErrNoHealthyUpstream) {
			t.Errorf("err = %v, want that of the empty cluster", err)
		}
	})
}

func TestExpect(t *testing.T) {
	r := newRig(t)
	r.manager.Expect(r.ctx.Scope, "late")
	compiletest.WantProblem(t, r.resource, `no cluster named "late"`)
	if _, err := r.send(r.request("/")); err == nil || !strings.Contains(err.Error(), "no cluster named") {
		t.Errorf("without CDS, err = %v", err)
	}

	r = newDiscoveryRig(t)
	if r.manager.Expect(r.ctx.Scope, "late"); len(r.resource.Problems()) > 0 {
		t.Errorf("with CDS, problems = %v", r.resource.Problems())
	}
	r.manager.Require(r.ctx.Scope, "late")
	compiletest.WantProblem(t, r.resource, `no cluster named "late"`)
}

func TestLocalClusterMustBeStatic(t *testing.T) {
	r := newDiscoveryRig(t)
	r.manager.Configure(r.ctx.Scope, &bootstrapv3.ClusterManager{LocalClusterName: "self"})
	compiletest.WantProblem(t, r.resource, `local_cluster_name: there is no cluster named "self"`)
}

func TestSharedBindConfig(t *testing.T) {
	r, port := newDiscoveryRig(t), startTwins(t)
	r.manager.Configure(r.ctx.Scope, compiletest.Parse(t, &bootstrapv3.ClusterManager{}, `upstream_bind_config { source_address { address: "127.0.0.2" } }`))
	for config, want := range map[string]string{"": "127.0.0.2:", "upstream_bind_config {}": "127.0.0.1:"} {
		r.push(config + endpointAt(socketAddress("127.0.0.1", port)))
		if got := r.get("/remote"); !strings.HasPrefix(got, want) {
			t.Errorf("with %q, the source is %s, want %s", config, got, want)
		}
	}
}
