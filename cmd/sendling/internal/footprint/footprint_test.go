package footprint

import (
	"context"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func gcPercent() uint64 {
	sample := []metrics.Sample{{Name: "/gc/gogc:percent"}}
	metrics.Read(sample)
	return sample[0].Value.Uint64()
}

func TestTheUsersSettingStands(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(37))
	defer Manage("37")()
	if got := gcPercent(); got != 37 {
		t.Errorf("GOGC = %d, want 37", got)
	}
}

func TestPaceFollowsTheHeap(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(37))
	defer Manage("")()
	await := func(want uint64) {
		t.Helper()
		for deadline := time.Now().Add(time.Minute); gcPercent() != want; runtime.GC() {
			if time.Now().After(deadline) {
				t.Fatalf("GOGC = %d, want %d", gcPercent(), want)
			}
		}
	}
	await(400)
	large := make([]byte, 2*minHeadroom)
	await(100)
	runtime.KeepAlive(large)
	await(400)
}

func TestMemoryIsReturnedOnlyWhenIdle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var (
			mu           sync.Mutex
			now          heap
			perLook      uint64
			heaps, codes int
		)
		locked := func(f func()) { mu.Lock(); defer mu.Unlock(); f() }
		k := keeper{
			read:        func() (h heap) { locked(func() { now.allocated += perLook; h = now }); return h },
			releaseHeap: func() { locked(func() { heaps, now.spare = heaps+1, 0 }) },
			releaseCode: func() { locked(func() { codes++ }) },
		}
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		for i, step := range []struct {
			name                    string
			perLook, scanned, spare uint64
			heaps, codes            int
		}{
			{"starting", 8 << 20, 0, 8 << 20, 0, 0},
			{"started", 0, 0, 1 << 20, 1, 1},
			{"little to gain", 1 << 10, 4 << 20, 1 << 20, 1, 1},
			{"busy", 8 << 20, 4 << 20, 16 << 20, 1, 1},
			{"idle again", 0, 4 << 20, 16 << 20, 2, 1},
			{"little for so large a heap", 0, 1 << 30, 16 << 20, 2, 1},
		} {
			locked(func() { perLook, now.scanned, now.spare = step.perLook, step.scanned, step.spare })
			if i == 0 {
				go k.watch(ctx)
			}
			time.Sleep(time.Minute)
			locked(func() {
				if heaps != step.heaps || codes != step.codes {
					t.Errorf("%s: the heap was released %d times and the code %d, want %d and %d", step.name, heaps, codes, step.heaps, step.codes)
				}
			})
		}
	})
}
