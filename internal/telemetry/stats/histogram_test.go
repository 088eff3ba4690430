package stats

import (
	"testing"
	"time"
)

func TestSamplesAreTheLatest(t *testing.T) {
	var store Store
	store.Follow(Rules{KeepSamples: true})
	h := store.Root().Histogram("time")
	for i := range 1000 {
		h.Observe(time.Duration(i) * time.Millisecond)
	}
	if latest, seen := h.Samples(0); seen != 1000 || len(latest) != maxSamples || latest[0] != 1000-maxSamples || latest[maxSamples-1] != 999 {
		t.Errorf("Samples(0) = %v, %d", latest, seen)
	}
	if latest, _ := h.Samples(998); len(latest) != 2 || latest[0] != 998 {
		t.Errorf("Samples(998) = %v", latest)
	}
}
