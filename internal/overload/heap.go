package overload

import (
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"time"

	overloadv3 "github.com/envoyproxy/go-control-plane/envoy/config/overload/v3"
	fixedheapv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/resource_monitors/fixed_heap/v3"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const (
	// collectionRest is how many times as long as a forced collection took must pass before the next.
	collectionRest = 4

	defaultShrinkInterval = 10 * time.Second
	defaultUnfreedBytes   = 100 << 20
)

// heap is the fixed_heap monitor.
type heap struct {
	*monitor
	limit runtimekeys.UintValue
	// configured stands in for a limit that the runtime has set to zero.
	configured     uint64
	nextCollection time.Time
}

func compileHeap(s compile.Scope, cfg *fixedheapv3.FixedHeapConfig, owner *monitor) *heap {
	fixed, variable := cfg.GetMaxHeapSizeBytes(), cfg.GetMaxHeapSizeBytesRuntime()
	size := fixed + variable.GetDefaultValue()
	if size == 0 || fixed > 0 && variable != nil {
		s.Fail("the heap needs one limit above zero", "set either max_heap_size_bytes or max_heap_size_bytes_runtime")
	}
	return &heap{monitor: owner, limit: runtimekeys.Uint(s, variable.GetRuntimeKey(), size), configured: size}
}

func (h *heap) measure() (float64, error) {
	pressure := h.read()
	// Garbage is no reason to turn work away, and a proxy that does no work would not collect it.
	if start := time.Now(); pressure >= h.onset && !start.Before(h.nextCollection) {
		runtime.GC()
		h.nextCollection = time.Now().Add(collectionRest * time.Since(start))
		pressure = h.read()
	}
	return pressure, nil
}

func (h *heap) read() float64 {
	limit := h.limit.Load()
	if limit == 0 {
		limit = h.configured
	}
	return float64(memory("/memory/classes/heap/objects:bytes", "/memory/classes/heap/unused:bytes", "/memory/classes/heap/stacks:bytes")) / float64(limit)
}

// memory returns the sum of some of the Go runtime's classes of memory.
func memory(classes ...string) (bytes uint64) {
	samples := make([]metrics.Sample, len(classes))
	for i, class := range classes {
		samples[i].Name = class
	}
	metrics.Read(samples)
	for _, sample := range samples {
		bytes += sample.Value.Uint64()
	}
	return bytes
}

// compileShrinking returns free memory to the system at intervals while action is saturated. packed may be nil.
func compileShrinking(s compile.Scope, scope stats.Scope, packed *anypb.Any, action *Action) {
	cfg := &overloadv3.ShrinkHeapConfig{}
	if packed != nil {
		compile.Unpack(s, packed, cfg)
	}
	kept, count := uint64(defaultUnfreedBytes), scope.Counter("shrink_count")
	if bytes := cfg.GetMaxUnfreedMemoryBytes(); bytes != nil {
		kept = bytes.GetValue()
	}
	every(s, max(compile.Duration(cfg.GetTimerInterval(), defaultShrinkInterval), time.Millisecond), func() {
		if action.relieved.Load() == nil {
			return
		}
		if memory("/memory/classes/heap/free:bytes") >= kept {
			debug.FreeOSMemory()
		}
		count.Inc()
	})
}
