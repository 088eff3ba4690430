package xds_test

import (
	"testing"
	"time"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sendling/sendling/internal/xds"
)

func TestDeltaSubscribesAndUnsubscribes(t *testing.T) {
	aggregated(t, deltaAPI, func(t *testing.T, r *rig, accept func() *peer) {
		cds := xds.ClusterType()
		a, p := r.watch(ads, cds, "a"), accept()
		p.expect("Cluster +[a]")
		b := r.watch(ads, cds, "b")
		p.expect("Cluster +[b]")
		p.delta(cds, "1", []string{"b"}, p.versioned("a", "1"))
		p.expect("Cluster n1")
		if b.expect("removed b"); !b.Gate().IsSettled() || b.Gate().IsOpen() {
			t.Errorf("gate of a resource that does not exist: %v", b.Gate())
		}
		p.delta(cds, "2", []string{"a"}, p.versioned("a", "2"))
		p.expect(`Cluster n2 NACK resource "a" is given twice; send it once`)
		a.expect("apply 1 a", "rejected 2")
		b.release()
		p.expect("Cluster -[b]")
		p.End()
		accept().expect("Cluster +[a] map[a:1]")
	})
}

func TestDeltaAfterAPartialRejection(t *testing.T) {
	aggregated(t, deltaAPI, func(t *testing.T, r *rig, accept func() *peer) {
		cds := xds.ClusterType()
		c, p := r.watch(ads, cds), accept()
		p.expect("Cluster")
		p.delta(cds, "1", nil, p.versioned("a", "1"), p.versioned("b", "1"), p.versioned("d", "1"))
		p.delta(cds, "2", nil, p.versioned("b", "bad"), p.versioned("c", "2"))
		// The consumer takes no part of this one, and the server will not repeat it.
		p.delta(cds, "bad", []string{"d"})
		p.take()
		p.End()
		p = accept()
		p.expect("Cluster map[a:1 b: c:]")
		p.delta(cds, "3", []string{"c"}, p.versioned("b", "3"))
		if p.expect("Cluster n3"); c.state() != "a=1 b=3" {
			t.Errorf("state = %q", c.state())
		}
	})
}

func TestAReconnectInTheMiddleOfWarming(t *testing.T) {
	aggregated(t, deltaAPI, func(t *testing.T, r *rig, accept func() *peer) {
		cds := xds.ClusterType()
		clusters, p := r.watch(ads, cds), accept()
		p.take()
		var secret *consumer
		resumeSecrets := r.Pause(xds.SecretType())
		clusters.then = func() {
			r.Pause(cds)
			secret = r.watchLocked(ads, xds.Watch{Type: xds.SecretType(), Names: []string{"s"}})
		}
		p.delta(cds, "1", nil, p.versioned("a", "1"))
		p.expect()
		p.End()
		clusters.expect("apply 1 a", "stalled")
		resumeSecrets()
		p = accept()
		p.expect("Cluster map[a:1]", "Secret +[s]")
		p.delta(xds.SecretType(), "1", nil, &discoveryv3.Resource{Name: "s", Version: "1", Resource: pack(t, oneOfEach("s")[xds.SecretType()])})
		if p.expect("Secret n1"); !secret.Gate().IsOpen() {
			t.Errorf("gate = %v", secret.Gate())
		}
	})
}

func TestDeltaTimeToLive(t *testing.T) {
	aggregated(t, deltaAPI, func(_ *testing.T, r *rig, accept func() *peer) {
		cds, ttl := xds.ClusterType(), durationpb.New(10*time.Second)
		c, p := r.watch(ads, cds), accept()
		p.take()
		leased := p.versioned("a", "1")
		leased.Ttl = ttl
		p.delta(cds, "1", nil, leased, p.versioned("b", "1"))
		time.Sleep(9 * time.Second)
		p.delta(cds, "2", nil, &discoveryv3.Resource{Name: "a", Version: "1", Ttl: ttl}, &discoveryv3.Resource{Name: "alias"})
		time.Sleep(9 * time.Second)
		c.expect("apply 1 a", "apply 1 b")
		p.delta(cds, "3", nil, &discoveryv3.Resource{Name: "a", Version: "2", Ttl: ttl})
		time.Sleep(time.Second)
		c.expect("rejected 3", "expired a")
		p.End()
		accept().expect("Cluster map[b:1]")
	})
}
