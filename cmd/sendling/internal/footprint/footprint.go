// Package footprint has the process collect seldom while it is busy, and hold little while it is idle.
package footprint

import (
	"context"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"sync"
	"time"
)

const (
	// minHeadroom is the least that may be allocated between two collections. Go's default is
	// the size of the live heap, which here is a few MiB of descriptors that are slow to mark.
	minHeadroom = 16 << 20
	// runtimeMinHeap is the heap below which the runtime does not collect, for each 100 of GOGC.
	runtimeMinHeap = 4 << 20

	// The looks come quickly at first, to catch the end of start-up, and then ever more slowly.
	firstLook, lastLook = 100 * time.Millisecond, 5 * time.Second
	// quietRate is the bytes allocated in a second below which the process counts as idle.
	quietRate = 256 << 10
	// minSpare is the least memory that is worth a collection.
	minSpare = 4 << 20
)

// Manage looks after the process's memory until stop is called. gogc is the value of GOGC:
// a user who sets that gets Go's collector as it is. GOMEMLIMIT applies either way.
func Manage(gogc string) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	k := keeper{read: readHeap, releaseHeap: func() {}, releaseCode: releaseCode}
	if gogc == "" {
		k.releaseHeap = releaseHeap
		pace(ctx, 0)
	}
	var running sync.WaitGroup
	running.Go(func() { k.watch(ctx) })
	return func() {
		cancel()
		running.Wait()
	}
}

// pace sets GOGC for the present heap, and again after each collection until ctx ends.
func pace(ctx context.Context, previous int) {
	if ctx.Err() != nil {
		return
	}
	percent := percentFor(readHeap().scanned)
	if percent != previous {
		debug.SetGCPercent(percent)
	}
	// An object with a pointer is never batched with others, so the next collection frees it.
	runtime.AddCleanup(new(*byte), func(percent int) { pace(ctx, percent) }, percent)
}

// percentFor moves in steps, since each change stops the world.
func percentFor(scanned uint64) int {
	const step, goDefault = 25, 100
	percent := int(100 * minHeadroom / max(scanned, runtimeMinHeap))
	return max(percent/step*step, goDefault)
}

// heap is a reading of the runtime's figures, in bytes.
type heap struct {
	// allocated counts from the start of the process.
	allocated uint64
	// scanned is the live heap, stacks and globals at the last collection, of which GOGC is a percentage.
	scanned uint64
	// spare is at most what a collection could return to the system.
	spare uint64
}

func readHeap() heap {
	samples := [...]metrics.Sample{
		{Name: "/gc/heap/allocs:bytes"}, {Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/stack:bytes"}, {Name: "/gc/scan/globals:bytes"},
		{Name: "/memory/classes/heap/objects:bytes"}, {Name: "/memory/classes/heap/free:bytes"},
	}
	metrics.Read(samples[:])
	value := func(i int) uint64 { return samples[i].Value.Uint64() }
	live, held := value(1), value(4)+value(5)
	return heap{allocated: value(0), scanned: live + value(2) + value(3), spare: held - min(live, held)}
}

func releaseHeap() {
	// Pooled buffers survive one collection.
	runtime.GC()
	debug.FreeOSMemory()
}

// keeper returns memory when the process is idle. Left alone, the runtime would keep a whole headroom.
type keeper struct {
	read                     func() heap
	releaseHeap, releaseCode func()
}

func (k keeper) watch(ctx context.Context) {
	last, starting := k.read(), true
	timer := time.NewTimer(firstLook)
	defer timer.Stop()
	for wait := firstLook; ; timer.Reset(wait) {
		select {
		case <-ctx.Done():
			return
		case <-timer.C:
		}
		now := k.read()
		switch {
		case float64(now.allocated-last.allocated) > quietRate*wait.Seconds():
		case starting:
			k.releaseHeap()
			k.releaseCode()
			starting = false
		case now.spare > max(minSpare, now.scanned/8):
			k.releaseHeap()
		}
		last, wait = now, min(2*wait, lastLook)
	}
}
