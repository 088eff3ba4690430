package stats

import (
	"cmp"
	"sync"
	"time"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/telemetry/series"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const (
	// limitKey is the runtime's key for the number of rows that traffic can make.
	limitKey     = "sendling.istio_stats.max_label_sets"
	defaultLimit = 5000
	// crowdedLife is for series that have no life of their own. They stay while there is
	// room, since Prometheus misses the first count of a series that comes back.
	crowdedLife = time.Hour

	shortestSweep, longestSweep = 50 * time.Millisecond, time.Minute

	buildMetric = "build"
)

// registry holds the series of all of a proxy's filters, so that they outlive any one listener.
type registry struct {
	scope      stats.Scope
	table      series.Table[key, row]
	limit      runtimekeys.UintValue
	overflows  *stats.Counter
	principals principalCache
	version    string

	mu      sync.Mutex
	filters int
	// build and sweeper are nil unless a filter has started.
	build         *stats.Foreign
	sweeper       *time.Timer
	sweepInterval time.Duration
}

// IsFacility implements [extension.Facility].
func (*registry) IsFacility() {}

func registryOf(ctx extension.Context) *registry {
	return extension.Ensure(ctx.Services, func() *registry {
		return &registry{
			scope: ctx.RootStats,
			// The part is never released, since the registry lasts as long as the proxy.
			limit:     runtimekeys.Uint(ctx.NewPart().Scope(), limitKey, defaultLimit),
			overflows: ctx.RootStats.Sub("istio_stats").Counter("series_overflow"),
			version:   cmp.Or(ctx.Node.GetMetadata().GetFields()["ISTIO_VERSION"].GetStringValue(), unknown),
		}
	})
}

// join keeps the series for as long as the filter at s lives.
func (r *registry) join(s compile.Scope, life time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.filters++
	s.OnRelease(r.leave)
	s.OnStart(func() error {
		r.start(min(max(cmp.Or(life, crowdedLife)/4, shortestSweep), longestSweep))
		return nil
	})
}

func (r *registry) start(sweepInterval time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.sweeper == nil {
		r.build = r.scope.Foreign(namespace, []stats.Label{{Name: "component", Value: "proxy"}, {Name: "tag", Value: r.version}})
		r.build.Gauge(prefix + buildMetric).Set(1)
		r.sweepInterval, r.sweeper = sweepInterval, time.AfterFunc(sweepInterval, r.sweep)
	} else if sweepInterval < r.sweepInterval {
		r.sweepInterval = sweepInterval
		r.sweeper.Reset(sweepInterval)
	}
}

func (r *registry) leave() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.filters--; r.filters > 0 || r.sweeper == nil {
		return
	}
	r.sweeper.Stop()
	r.build.Release()
	r.sweeper, r.build = nil, nil
	r.table.Sweep(func(row, time.Duration) bool { return true })
}

func (r *registry) sweep() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.sweeper == nil {
		return
	}
	crowded := r.table.Weight() > r.limit.Load()/2
	r.table.Sweep(func(of row, idle time.Duration) bool {
		return (of.life > 0 || crowded) && idle >= cmp.Or(of.life, crowdedLife)
	})
	r.sweeper.Reset(r.sweepInterval)
}

// hold returns the row of k, or else the one that counts what there is no room for.
func (r *registry) hold(g *group, k *key) *series.Row[row] {
	if found := r.table.Hold(k); found != nil {
		return found
	}
	return r.add(g, *k)
}

func (r *registry) add(g *group, k key) *series.Row[row] {
	build := func() (row, *stats.Foreign) { return newRow(r.scope, g, &k) }
	k.detach()
	if added := r.table.Add(k, k.weight(), r.limit.Load(), build); added != nil {
		return added
	}
	r.overflows.Inc()
	k.blur(g)
	if found := r.table.Hold(&k); found != nil {
		return found
	}
	return r.table.Add(k, 1, series.Unlimited, build)
}
