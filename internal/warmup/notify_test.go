package warmup

import "testing"

func TestNotifyFollowsTheLastGate(t *testing.T) {
	early, first, last := NewGate("early"), NewGate("first"), NewGate("last")
	early.Open()
	var calls, stoppedCalls, idleCalls int
	Notify([]*Gate{early, first, last, last}, func() { calls++ })
	Notify([]*Gate{last}, func() { stoppedCalls++ })()
	Notify([]*Gate{early}, func() { idleCalls++ })
	if first.GiveUp(); calls != 0 || idleCalls != 1 {
		t.Fatalf("before the last gate there were %d and %d calls, want 0 and 1", calls, idleCalls)
	}
	last.GiveUp()
	last.Open()
	if calls != 1 || stoppedCalls != 0 {
		t.Errorf("there were %d calls, and %d after a stop; want 1 and 0", calls, stoppedCalls)
	}
}
