package stats

import "testing"

func TestHeldStatisticsLastAsLongAsTheirHolders(t *testing.T) {
	var store Store
	store.Root().Counter("kept")
	cluster := store.Root().Sub("cluster").Labelled("envoy_cluster_name", "a")

	old, releaseOld := cluster.Hold()
	old.StatusCodes("rq").Count(200)
	successor, releaseSuccessor := cluster.Hold()
	releaseOld()
	if got := successor.Counter("rq_200").Value(); got != 1 {
		t.Errorf("the successor starts at %d, want 1", got)
	}

	releaseSuccessor()
	successor.Counter("late").Inc()
	if got := store.Counters(); len(got) != 1 || got[0].Name != "kept" {
		t.Errorf("counters = %v, want only the one that was never held", got)
	}
}
