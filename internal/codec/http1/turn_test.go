package http1

import "testing"

func TestYieldingIsKeptUpOnlyWhileItPays(t *testing.T) {
	var turn turn
	for _, want := range []uint8{1, 3, 7, 15, 31, 63, 127, 127} {
		turn.learn(crowdedAfter - 1)
		equal(t, "skips after a yield to nobody", turn.skips, want)
	}
	turn.await()
	equal(t, "skips after one was used", turn.skips, 126)
	turn.learn(crowdedAfter)
	equal(t, "skips in a crowd", turn.skips, 0)
}
