// Package jwks holds the keys that verify JWTs, for the whole proxy. Remote key sets are
// fetched before readiness, refreshed in the background, and kept through an outage.
package jwks

import (
	"cmp"
	"context"
	"log/slog"
	"sync"
	"time"

	jwtv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/jwt_authn/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/fetch"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const defaultStalenessLimit = 24 * time.Hour

// Options configure a Cache.
type Options struct {
	Log      *slog.Logger
	Clusters fetch.Clusters
	// Stats is the root scope.
	Stats stats.Scope
	// StalenessLimit is how long keys serve after their last successful fetch, or after
	// istiod's placeholder first replaces them. Zero means 24 hours.
	StalenessLimit time.Duration
}

// Cache shares each remote key set among all who define it alike, so that a listener's
// replacement neither fetches nor waits.
type Cache struct {
	opts    Options
	watcher *filewatch.Watcher
	running sync.WaitGroup

	mu      sync.Mutex
	remotes map[definition]*remote
	files   map[string]*file
	// inlines has the versions of each provider that are warming or in service, oldest first.
	inlines         map[lineage][]*inline
	listed          []*func() Overview
	started, closed bool
}

// NewCache returns a cache that fetches nothing until Start.
func NewCache(opts Options) *Cache {
	opts.StalenessLimit = cmp.Or(opts.StalenessLimit, defaultStalenessLimit)
	return &Cache{
		opts:    opts,
		watcher: filewatch.New(opts.Log),
		remotes: make(map[definition]*remote),
		files:   make(map[string]*file),
		inlines: make(map[lineage][]*inline),
	}
}

// Start begins to fetch every remote key set and to follow every file, and from then on
// each new one at once.
func (c *Cache) Start() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.started = true
	for _, r := range c.remotes {
		c.launch(&r.worker)
	}
	for _, f := range c.files {
		c.launch(&f.worker)
	}
}

// Close stops all fetching and waits for that. Sources keep the keys that they have.
func (c *Cache) Close() {
	c.mu.Lock()
	c.closed = true
	for _, r := range c.remotes {
		r.stop()
	}
	for _, f := range c.files {
		f.stop()
	}
	c.mu.Unlock()
	c.running.Wait()
	c.watcher.Close()
}

// Remote returns the source of a remote key set, which is held until s is released.
func (c *Cache) Remote(s compile.Scope, cfg *jwtv3.RemoteJwks, counters Counters) *Source {
	r := c.acquire(definition{
		endpoint: fetch.Compile(s.Field("http_uri"), c.opts.Clusters, cfg.GetHttpUri()),
		schedule: compileSchedule(s, cfg, c.opts.StalenessLimit),
	}, counters)
	s.OnRelease(func() { c.release(r, counters) })
	if !cfg.GetAsyncFetch().GetFastListener() {
		s.Await(r.gate)
	}
	return &r.source
}

func (c *Cache) acquire(def definition, counters Counters) *remote {
	c.mu.Lock()
	defer c.mu.Unlock()
	r, ok := c.remotes[def]
	if !ok {
		r = newRemote(def, c.opts)
		c.remotes[def] = r
	}
	r.addUsers(counters, 1)
	c.launch(&r.worker)
	return r
}

func (c *Cache) release(r *remote, counters Counters) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !r.addUsers(counters, -1) {
		delete(c.remotes, r.definition)
		r.stop()
	}
}

// worker is the goroutine behind a Source. The Cache's lock guards it.
type worker struct {
	work   func(ctx context.Context)
	cancel context.CancelFunc
}

func (w *worker) stop() {
	if w.cancel != nil {
		w.cancel()
	}
}

func (c *Cache) launch(w *worker) {
	if !c.started || c.closed || w.cancel != nil {
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	w.cancel = cancel
	c.running.Go(func() { w.work(ctx) })
}
