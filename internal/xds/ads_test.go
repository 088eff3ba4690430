package xds_test

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/xds"
	"github.com/sendling/sendling/internal/xds/xdstest"
)

// aggregated runs a test of a client with an aggregated stream. accept waits for the next one.
func aggregated(t *testing.T, api string, test func(t *testing.T, r *rig, accept func() *peer)) {
	synctest.Test(t, func(t *testing.T) {
		script := make(xdstest.Script)
		test(t, newRig(t, script, api), func() *peer { return acceptPeer(t, script) })
	})
}

func TestAWildcardLosesWhatIsLeftOut(t *testing.T) {
	aggregated(t, sotwAPI, func(t *testing.T, r *rig, accept func() *peer) {
		cds := xds.ClusterType()
		c, p := r.watch(ads, cds), accept()
		p.expect("Cluster")
		p.state(cds, "1", cluster("a", "1"), cluster("b", "1"))
		p.expect("Cluster v1 n1")
		p.state(cds, "2", cluster("b", "bad"), cluster("c", "2"))
		p.expect(`Cluster v1 n2 NACK cluster "b" will not do`)
		c.expect("apply 1 a", "apply 1 b", "apply 2 c", "removed a", "rejected 2")
		if s := r.Status()[0]; s.Version != "1" || s.Rejection.Version != "2" || !s.Connected || s.Names != nil {
			t.Errorf("status = %+v", s)
		}
		changed := r.Changed()
		p.state(cds, "3")
		<-changed
		c.expect("removed a", "removed b", "removed c")
		if text := c.stats.Root().Text("version_text").Value(); text != "3" || r.Status()[0].Rejection != nil ||
			c.stats.Root().Gauge("version").Value() <= 0 || c.stats.Root().Gauge("update_time").Value() != time.Now().UnixMilli() {
			t.Errorf("version_text = %q, status = %+v, gauges = %v", text, r.Status(), c.stats.Gauges())
		}
		if late := r.watch(ads, cds); !late.Gate().IsOpen() {
			t.Error("a second wildcard was not told that there is nothing")
		}
	})
}

func TestAResponseThatCannotBeDecodedIsRejectedWhole(t *testing.T) {
	aggregated(t, sotwAPI, func(t *testing.T, r *rig, accept func() *peer) {
		cds := xds.ClusterType()
		c, p := r.watch(ads, cds), accept()
		p.take()
		must(t, p.Write(&discoveryv3.DiscoveryResponse{TypeUrl: cds.URL(), VersionInfo: "1", Resources: []*anypb.Any{
			pack(t, cluster("a", "1")), {TypeUrl: cds.URL(), Value: []byte{0xff}},
		}}))
		if got := describe(p.take()[0]); !strings.Contains(got, "NACK resources[1]: it is not a valid") {
			t.Errorf("answer = %s", got)
		}
		if c.expect("rejected 1"); !c.Gate().IsSettled() || c.Gate().IsOpen() {
			t.Error("a rejection must end the wait, and open nothing")
		}
	})
}

func TestNamesAreBatchedAndSharedAndNeverBecomeAWildcard(t *testing.T) {
	aggregated(t, sotwAPI+" set_node_on_first_message_only: true", func(t *testing.T, r *rig, accept func() *peer) {
		rtds := xds.RuntimeType()
		clusters, p := r.watch(ads, xds.ClusterType()), accept()
		p.expect("Cluster")
		var a, b *consumer
		clusters.then = func() {
			a = r.watchLocked(ads, xds.Watch{Type: rtds, Names: []string{"a"}})
			b = r.watchLocked(ads, xds.Watch{Type: rtds, Names: []string{"b"}})
		}
		p.state(xds.ClusterType(), "1")
		p.expect("Runtime [a b]", "Cluster v1 n1")
		p.state(rtds, "1", layer("a"), layer("other"))
		p.expect("Runtime [a b] v1 n1")
		if b.expect("stalled"); b.Gate().IsSettled() {
			t.Error("a response for another name ended the wait")
		}

		second := r.watch(ads, rtds, "a")
		second.expect("apply 1 a")
		a.release()
		p.expect()
		p.state(rtds, "2", layer("b"))
		p.expect("Runtime [a b] v2 n2")
		second.expect()
		a.expect("apply 1 a")

		r.Update(func() { second.resource.Release(); b.resource.Release() })
		p.expect("Runtime v2 n2")
		p.End()
		p = accept()
		p.expect("Cluster v1")
		r.watch(ads, rtds, "a").expect()
		if req := p.take()[0].(*discoveryv3.DiscoveryRequest); describe(req) != "Runtime [a]" || req.GetNode() != nil {
			t.Errorf("request = %v, want one without a version or the node", req)
		}
	})
}

func TestANameThatIsWatchedAgainBeforeTheServerKnewIsStillHeld(t *testing.T) {
	aggregated(t, sotwAPI, func(_ *testing.T, r *rig, accept func() *peer) {
		rtds := xds.RuntimeType()
		first, p := r.watch(ads, rtds, "a"), accept()
		p.take()
		p.state(rtds, "1", layer("a"))
		p.take()
		resume := r.Pause(rtds)
		first.release()
		p.expect()
		r.watch(ads, rtds, "a").expect("apply 1 a")
		resume()
		p.expect()
	})
}

func TestANameThatWasDroppedInACrossedRequestIsAskedForAfresh(t *testing.T) {
	aggregated(t, sotwAPI, func(_ *testing.T, r *rig, accept func() *peer) {
		rtds := xds.RuntimeType()
		a, p := r.watch(ads, rtds, "a"), accept()
		r.watch(ads, rtds, "b")
		p.take()
		p.state(rtds, "1", layer("a"), layer("b"))
		p.take()
		a.release()
		p.expect("Runtime [b] v1 n1")
		r.watch(ads, rtds, "a")
		p.expect("Runtime [a b] v1 n1")
		p.state(rtds, "2", layer("b"))
		p.expect("Runtime [b] v2 n2", "Runtime [a b] v2 n2")
		p.state(rtds, "3", layer("b"))
		p.expect("Runtime [a b] v3 n3")
	})
}

func TestWhatWasIgnoredIsAskedForAfreshByAWildcard(t *testing.T) {
	aggregated(t, sotwAPI, func(_ *testing.T, r *rig, accept func() *peer) {
		cds := xds.ClusterType()
		r.watch(ads, cds, "a")
		p := accept()
		p.take()
		resume := r.Pause(cds)
		p.state(cds, "1", cluster("a", "1"), cluster("b", "1"))
		p.expect()
		r.watch(ads, cds)
		resume()
		p.expect("Cluster [a] v1 n1", "Cluster [* a] v1 n1")
	})
}

func TestAWildcardIsSpelledOutAmongNames(t *testing.T) {
	for api, want := range map[string][]string{
		sotwAPI:  {"Cluster [* a]", "Cluster [*]"},
		deltaAPI: {"Cluster +[* a]", "Cluster -[a]"},
	} {
		aggregated(t, api, func(_ *testing.T, r *rig, accept func() *peer) {
			all, p := r.watch(ads, xds.ClusterType()), accept()
			p.expect("Cluster")
			named := r.watch(ads, xds.ClusterType(), "a")
			p.expect(want[0])
			named.release()
			p.expect(want[1])
			all.release()
			p.expect()
		})
	}
}

func TestFreshWaitsForSomethingNewer(t *testing.T) {
	aggregated(t, sotwAPI, func(t *testing.T, r *rig, accept func() *peer) {
		rtds := xds.RuntimeType()
		r.watch(ads, rtds, "a")
		p := accept()
		p.take()
		p.state(rtds, "1", layer("a"))
		p.take()
		fresh := func(wait time.Duration) (c *consumer) {
			r.Update(func() { c = r.watchLocked(ads, xds.Watch{Type: rtds, Names: []string{"a"}, Fresh: wait}) })
			return c
		}
		for wait, want := range map[time.Duration]time.Duration{time.Second: time.Second, time.Hour: 15 * time.Second} {
			c, start := fresh(wait), time.Now()
			p.expect("Runtime [a] v1 n1")
			if <-c.Gate().Settled(); time.Since(start) != want || !c.Gate().IsOpen() {
				t.Errorf("gate %v settled after %v, want it open after %v", c.Gate(), time.Since(start), want)
			}
			c.expect("apply 1 a")
		}
		c := fresh(time.Second)
		p.state(rtds, "2", layer("a"))
		time.Sleep(time.Minute)
		c.expect("apply 2 a")
	})
}

func TestANewWatchGetsTheLastGoodValueAndThenTheRejectedOne(t *testing.T) {
	aggregated(t, sotwAPI, func(_ *testing.T, r *rig, accept func() *peer) {
		cds := xds.ClusterType()
		r.watch(ads, cds, "a")
		p := accept()
		p.take()
		p.state(cds, "1", cluster("a", "1"))
		p.state(cds, "2", cluster("a", "bad"))
		p.take()
		r.watch(ads, cds, "a").expect("apply 1 a", "rejected 2")
	})
}

func TestAPauseHoldsOneTypeButNotItsReopening(t *testing.T) {
	aggregated(t, sotwAPI, func(_ *testing.T, r *rig, accept func() *peer) {
		cds := xds.ClusterType()
		r.Update(func() {
			r.watchLocked(ads, xds.Watch{Type: xds.ListenerType()})
			r.watchLocked(ads, xds.Watch{Type: cds})
		})
		p := accept()
		p.expect("Cluster", "Listener")
		outer, inner := r.Pause(cds), r.Pause(cds)
		p.state(cds, "1")
		p.state(xds.ListenerType(), "1")
		p.expect("Listener v1 n1")
		p.End()
		p = accept()
		p.expect("Cluster v1", "Listener v1")
		p.state(cds, "2")
		inner()
		inner()
		p.expect()
		outer()
		p.expect("Cluster v2 n2")
	})
}

func TestRepeatedRejectionsHoldUpNoOtherType(t *testing.T) {
	aggregated(t, sotwAPI, func(_ *testing.T, r *rig, accept func() *peer) {
		r.watch(ads, xds.ClusterType())
		r.watch(ads, xds.ListenerType())
		p := accept()
		p.take()
		const nack = `Cluster n1 NACK cluster "a" will not do`
		p.state(xds.ClusterType(), "1", cluster("a", "bad"))
		p.expect(nack)
		p.state(xds.ClusterType(), "1", cluster("a", "bad"))
		p.state(xds.ListenerType(), "1")
		p.expect("Listener v1 n1")
		time.Sleep(500 * time.Millisecond)
		p.expect(nack)
	})
}

func TestResponsesThatWereNotAskedFor(t *testing.T) {
	aggregated(t, sotwAPI, func(t *testing.T, r *rig, accept func() *peer) {
		r.watch(ads, xds.ClusterType())
		p := accept()
		p.take()
		p.state(xds.RuntimeType(), "1", layer("a"))
		p.expect()
		const nack = `Odd n7 NACK resources of type "x.Odd" are not supported; send only the types that were asked for`
		odd := &discoveryv3.DiscoveryResponse{TypeUrl: "x.Odd", Nonce: "7"}
		must(t, p.Write(odd))
		p.expect(nack)
		must(t, p.Write(odd))
		p.expect()
		time.Sleep(500 * time.Millisecond)
		p.expect(nack)
	})
}

func TestAServerThatDoesNotReadHoldsUpNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		script := make(xdstest.Script)
		r := newRig(t, script, sotwAPI)
		c := r.watch(ads, xds.ClusterType())
		p := &peer{Stream: <-script, t: t}
		p.Recv(t)
		for _, version := range []string{"1", "2", "3", "4"} {
			p.state(xds.ClusterType(), version, cluster("a", version))
			c.expect("apply " + version + " a")
		}
	})
}

func TestOutagesAndTheFetchTimeout(t *testing.T) {
	aggregated(t, sotwAPI, func(t *testing.T, r *rig, accept func() *peer) {
		start := time.Now()
		c, p := r.watch(ads+" initial_fetch_timeout {seconds: 9}", xds.ClusterType()), accept()
		p.take()
		p.End()
		if <-c.Gate().Settled(); time.Since(start) != 9*time.Second || !strings.Contains(c.Gate().String(), `clusters: cluster "cp": gRPC status Unavailable`) {
			t.Errorf("gate %v settled after %v", c.Gate(), time.Since(start))
		}
		c.wantCounts(map[string]uint64{"init_fetch_timeout": 1, "update_failure": 1, "update_attempt": 2})
		p = accept()
		p.take()
		p.state(xds.ClusterType(), "1")
		if p.take(); !c.Gate().IsOpen() || r.connectedState() != 1 {
			t.Errorf("after a late answer: gate %v, connected_state %d", c.Gate(), r.connectedState())
		}
		p.End()
		synctest.Wait()
		if s := r.Status()[0]; r.connectedState() != 0 || s.Connected || !strings.Contains(s.Obstacle, "Unavailable") {
			t.Errorf("after the stream's end: status %+v, connected_state %d", s, r.connectedState())
		}
		accept()
		if time.Sleep(2 * time.Second); r.connectedState() != 1 {
			t.Error("a stream on which the server has nothing to say does not count as connected")
		}
	})
}

func TestANewStreamShowsTheVersionOfSecretsEvenIfOneIsMissing(t *testing.T) {
	aggregated(t, sotwAPI, func(_ *testing.T, r *rig, accept func() *peer) {
		sds := xds.SecretType()
		r.watch(ads, sds, "a", "b")
		p := accept()
		p.take()
		for _, step := range []struct{ version, name, resumed string }{{"1", "a", "1,1"}, {"2", "b", "2"}, {"bad", "a", "2,bad"}} {
			p.state(sds, step.version, &tlsv3.Secret{Name: step.name})
			p.take()
			p.End()
			p = accept()
			p.expect("Secret [a b] v" + step.resumed)
		}
	})
}

func TestHeartbeatsRemoveNothing(t *testing.T) {
	aggregated(t, sotwAPI, func(t *testing.T, r *rig, accept func() *peer) {
		cds := xds.ClusterType()
		c, p := r.watch(ads, cds), accept()
		p.take()
		p.state(cds, "1", cluster("a", "1"), xdstest.WithTTL(t, "b", time.Second, cluster("b", "1")))
		p.state(cds, "1", xdstest.WithTTL(t, "b", time.Minute, nil))
		time.Sleep(time.Minute - time.Nanosecond)
		c.expect("apply 1 a", "apply 1 b")
		time.Sleep(time.Nanosecond)
		c.expect("expired b")
	})
}

func TestRefusedSubscriptions(t *testing.T) {
	r := newRig(t, make(xdstest.Script), sotwAPI)
	for _, source := range []string{ads, own(sotwAPI), own(restAPI)} {
		compiletest.WantProblem(t, r.prepare(source, xds.Watch{Type: xds.VirtualHostType()}).resource, "only the delta protocol carries virtual hosts")
	}
	starred := r.prepare(ads, xds.Watch{Type: xds.RouteType(), Names: []string{"*"}}).resource
	compiletest.WantProblem(t, starred, `cannot be named "*"`)
	if needs := starred.Needs(); len(needs) != 1 || needs[0].Cluster != "" {
		t.Errorf("needs = %v, want the aggregated stream", needs)
	}
	resource := compile.NewResource(r.env, "")
	r.UseADS(resource.Scope(), parse(t, new(corev3.ApiConfigSource), restAPI))
	compiletest.WantProblem(t, resource, "REST cannot carry an aggregated stream")
}
