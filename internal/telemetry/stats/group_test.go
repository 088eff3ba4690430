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

func TestTextReadoutsAreHeldAndDropped(t *testing.T) {
	var store Store
	scope, release := store.Root().Sub("lds").Hold()
	if text := scope.Text("version_text"); text.Used() || text.Value() != "" {
		t.Errorf("a new readout is used, or holds %q", text.Value())
	}
	scope.Text("version_text").Set("7")
	if got := store.Texts(); len(got) != 1 || got[0].Name != "lds.version_text" || got[0].Stat.Value() != "7" {
		t.Errorf("texts = %v, want lds.version_text at 7", got)
	}
	release()
	if got := store.Texts(); len(got) != 0 {
		t.Errorf("texts = %v after the release, want none", got)
	}
}
