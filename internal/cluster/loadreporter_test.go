package cluster

import (
	"context"
	"io"
	"testing"

	lrsv3 "github.com/envoyproxy/go-control-plane/envoy/service/load_stats/v3"
	"google.golang.org/grpc"
)

// loadStream asks about "up", and ends at its first report: as it is sent if broken, and else after it.
type loadStream struct {
	grpc.ClientStream
	broken  bool
	asked   bool
	ended   chan struct{}
	reports []*lrsv3.LoadStatsRequest
}

func (s *loadStream) StreamLoadStats(context.Context, ...grpc.CallOption) (lrsv3.LoadReportingService_StreamLoadStatsClient, error) {
	s.ended = make(chan struct{}, 1)
	return s, nil
}

func (s *loadStream) Recv() (*lrsv3.LoadStatsResponse, error) {
	if s.asked {
		<-s.ended
		return nil, io.EOF
	}
	s.asked = true
	return &lrsv3.LoadStatsResponse{Clusters: []string{"up"}}, nil
}

func (s *loadStream) Send(report *lrsv3.LoadStatsRequest) error {
	if len(report.GetClusterStats()) == 0 {
		return nil
	}
	select {
	case s.ended <- struct{}{}:
	default:
	}
	if s.broken {
		return io.EOF
	}
	s.reports = append(s.reports, report)
	return nil
}

func TestLoadThatABrokenStreamRefusedIsReportedOnce(t *testing.T) {
	t.Parallel()
	rig := newRig(t)
	rig.manager.reportsLoad = true
	rig.compile("").start()
	counter := rig.store.Root().Counter("any")
	r := &loadReporter{manager: rig.manager, asked: counter, sent: counter}
	var told uint64
	for _, stream := range []*loadStream{{}, {broken: true}, {broken: true}, {}, {}} {
		if stream.broken {
			rig.cluster.ledger.countDrop("")
		}
		_ = r.converse(t.Context(), stream, func() {})
		for _, report := range stream.reports {
			told += report.GetClusterStats()[0].GetTotalDroppedRequests()
		}
	}
	if told != 2 {
		t.Errorf("the server was told of %d dropped requests, want 2", told)
	}
}
