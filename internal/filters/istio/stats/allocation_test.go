//go:build !race

package stats

import (
	"testing"
	"time"

	statspb "istio.io/api/envoy/extensions/stats"

	"github.com/sendling/sendling/internal/istio/peer"
	"github.com/sendling/sendling/internal/message"
)

func TestCountingARequestDoesNotAllocate(t *testing.T) {
	var x fixture
	f, _ := x.listen(t, &statspb.PluginConfig{Reporter: statspb.Reporter_SERVER_GATEWAY})
	client := peer.Peer{Workload: "web", Namespace: "front"}
	state := client.Text().Record(nil, peer.DownstreamKey, message.NotShared)
	req, resp := &message.Request{Authority: "a", Info: &message.Info{State: state}}, &message.Response{Status: 503}
	chain := message.Chain([]message.NamedFilter{{Filter: f.Enrolment()}, {Filter: f}, {Filter: answering{resp}}})
	const runs = 10
	allocations := testing.AllocsPerRun(runs, func() {
		req.Info.Observers, req.Info.Flags = nil, message.NoHealthyUpstream
		got, _ := chain.RoundTrip(req)
		for _, observer := range req.Info.Observers {
			observer.Observe(req, got, nil, time.Time{})
		}
	})
	if _, sum := x.requests(); allocations != 0 || sum != runs+1 {
		t.Errorf("%d requests were counted, with %v allocations each", sum, allocations)
	}
}

type answering struct{ resp *message.Response }

func (a answering) RoundTrip(*message.Request, message.Handler) (*message.Response, error) {
	return a.resp, nil
}
