package source

import (
	"context"
	"crypto/sha256"
	"log/slog"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/fetch"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/secret/renewal"
	"github.com/sendling/sendling/internal/tasks"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Options are what a [Pool] needs of its program.
type Options struct {
	Log *slog.Logger
	// Stats is the root scope.
	Stats stats.Scope
	// Files must be closed after the pool.
	Files *filewatch.Watcher
	// Clusters is nil if there are none.
	Clusters Clusters
	Drivers  []Driver
}

// Clusters carry the requests of sources that name one.
type Clusters interface {
	fetch.Clusters
	// ConfidentialHandler is Handler for requests that nobody on the way may read.
	ConfidentialHandler(name string) message.Handler
}

// Pool runs sources, each for as long as any scope that compiled it is not released. A
// definition that is compiled again while it runs keeps its value and its schedule.
type Pool struct {
	opts    Options
	drivers map[protoreflect.Name]Driver

	ctx    context.Context
	cancel context.CancelFunc
	tasks  tasks.Group

	mu      sync.Mutex
	running map[key]*running
	// byName has several under one name, and so behind one set of gauges, during a reload.
	byName map[string][]*running
}

// key is the digest of all that defines a source, its inputs included.
type key [sha256.Size]byte

// running is a feed and what keeps it going.
type running struct {
	*Feed
	key      key
	plan     Plan
	interval time.Duration
	inputs   []*running
	// through lists the clusters without which it could get no value.
	through []string

	// The pool's mutex guards the rest.
	users     int
	cancel    context.CancelFunc
	dropStats func()
}

// NewPool returns a pool with nothing in it.
func NewPool(opts Options) *Pool {
	p := &Pool{opts: opts, drivers: make(map[protoreflect.Name]Driver), running: make(map[key]*running), byName: make(map[string][]*running)}
	for _, driver := range append(combiners(), opts.Drivers...) {
		p.drivers[driver.field] = driver
	}
	p.ctx, p.cancel = context.WithCancel(context.Background())
	p.tasks.Start()
	return p
}

// Close stops every source, and waits for that.
func (p *Pool) Close() {
	p.cancel()
	p.tasks.Close()
}

// share returns the source that runs under candidate's key, which is candidate if none did.
func (p *Pool) share(s compile.Scope, candidate *running) *running {
	p.mu.Lock()
	defer p.mu.Unlock()
	r := p.running[candidate.key]
	if r == nil {
		r = candidate
		p.running[r.key], p.byName[r.name] = r, append(p.byName[r.name], r)
		p.equip(r)
	}
	p.hold(s, r)
	return r
}

func (p *Pool) equip(r *running) {
	var scope stats.Scope
	scope, r.dropStats = p.opts.Stats.Sub("source").Labelled("sendling_source", r.name).Hold()
	r.refreshes, r.failures = scope.Counter("refreshes"), scope.Counter("failures")
	r.valid, r.expiresAt = scope.Gauge("valid"), scope.Gauge("expiry_timestamp_seconds")
	r.log = p.opts.Log.With("source", r.name)
	if r.plan.Fetch != nil {
		r.demand = renewal.NewDemand()
	}
	for _, input := range r.inputs {
		input.users++
		r.Feed.inputs = append(r.Feed.inputs, input.Feed)
	}
}

// hold starts r with s, and keeps it until s is released. The caller holds mu.
func (p *Pool) hold(s compile.Scope, r *running) {
	r.users++
	s.OnStart(func() error {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.start(r)
		return nil
	})
	s.OnRelease(func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.release(r)
	})
}

func (p *Pool) start(r *running) {
	if r.cancel != nil || r.users == 0 {
		return
	}
	for _, input := range r.inputs {
		p.start(input)
	}
	var ctx context.Context
	ctx, r.cancel = context.WithCancel(p.ctx)
	p.tasks.Spawn(ctx, r.run)
}

func (p *Pool) release(r *running) {
	if r.users--; r.users > 0 {
		return
	}
	delete(p.running, r.key)
	if r.cancel != nil {
		r.cancel()
	}
	r.stop()
	p.passOnGauges(r)
	r.dropStats()
	for _, input := range r.inputs {
		p.release(input)
	}
}

func (p *Pool) passOnGauges(from *running) {
	heirs := slices.DeleteFunc(p.byName[from.name], func(r *running) bool { return r == from })
	if len(heirs) == 0 {
		delete(p.byName, from.name)
		return
	}
	p.byName[from.name] = heirs
	heirs[0].update(func() bool { heirs[0].setGauges(); return false })
}

func (r *running) run(ctx context.Context) {
	sink := Sink{r.Feed}
	if r.plan.Follow != nil {
		r.plan.Follow(ctx, sink)
	}
	if r.plan.Fetch != nil {
		(&poller{Sink: sink, fetch: r.plan.Fetch, interval: r.interval}).run(ctx)
	}
	<-ctx.Done()
	if r.plan.Close != nil {
		r.plan.Close()
	}
	r.stop()
}

func (r *running) stop() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stopped = true
	if r.expiry != nil {
		r.expiry.Stop()
	}
}
