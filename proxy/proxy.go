// Package proxy runs a Sendling proxy. Any number can run in one process.
package proxy

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"

	bootstrapv1 "github.com/sendling/sendling/api/bootstrap/v1"
	"github.com/sendling/sendling/config"
	"github.com/sendling/sendling/internal/admin"
	"github.com/sendling/sendling/internal/cluster"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/discovered"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/listener"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/telemetry/statsink"
)

// Proxy is a running proxy. Its methods are safe for concurrent use.
type Proxy struct {
	options options
	// A reload changes bootstrap, named and namedResource, holding both reloading and the configuration lock.
	reloading     sync.Mutex
	bootstrap     *config.Bootstrap
	named         *source.Set
	namedResource *compile.Resource

	credentials *bootstrapv1.Credentials
	log         *slog.Logger
	stats       stats.Store
	statSinks   *statsink.Set
	started     time.Time

	services   extension.Services
	files      *filewatch.Watcher
	sources    *source.Pool
	runtime    *runtimekeys.Store
	clusters   *cluster.Manager
	clusterSet *clusterSet
	listeners  *listener.Manager
	discovered *discovered.Set
	// resources are the bootstrap's. cds and lds are its two subscriptions, which start later.
	resources []*compile.Resource
	cds, lds  *compile.Resource
	// facilities is the resource of the bootstrap extensions.
	facilities *compile.Resource

	adminAddress      *listener.Address
	adminAllows       func(path string) bool
	admin             *adminServer
	statusPorts       statusPorts
	shutdownNotice    time.Duration
	commandLine       *adminv3.CommandLineOptions
	healthCheckFailed atomic.Bool

	state       atomic.Uint32
	ready, done chan struct{}
	// life ends when shutdown begins.
	life    context.Context
	endLife context.CancelFunc
	warming sync.WaitGroup

	stopping, releasing sync.Once
	stopWatchingContext func() bool
}

func newProxy(bootstrap *config.Bootstrap, log *slog.Logger) *Proxy {
	p := &Proxy{
		bootstrap: bootstrap, log: log, started: time.Now(), runtime: runtimekeys.New(),
		ready: make(chan struct{}), done: make(chan struct{}),
	}
	p.life, p.endLife = context.WithCancel(context.Background())
	return p
}

// Validate returns every reason why [Start] would refuse the bootstrap, one on each line.
// Refused or not, it logs what would be left out.
// It reads the files that the bootstrap names, but opens no socket.
func Validate(bootstrap *config.Bootstrap, opts ...Option) error {
	o := newOptions(opts)
	o.validating = true
	p, err := build(bootstrap, o)
	if err == nil {
		p.release()
	}
	return err
}

// Start checks the bootstrap, binds its addresses and returns, without waiting for a
// control plane. The listeners begin to accept once their configuration, secrets, keys
// and endpoints are in hand: see [Proxy.Ready].
//
// The proxy runs until it is shut down, or until ctx ends, which closes it.
func Start(ctx context.Context, bootstrap *config.Bootstrap, opts ...Option) (*Proxy, error) {
	p, err := build(bootstrap, newOptions(opts))
	if err != nil {
		return nil, err
	}
	p.setState(admin.PreInitializing)
	// Counted before the admin port opens or ctx is watched, either of which may shut p down at once.
	p.warming.Add(1)
	if err := p.start(); err != nil {
		p.release()
		return nil, err
	}
	p.stopWatchingContext = context.AfterFunc(ctx, p.Close)
	go func() {
		defer p.warming.Done()
		if err := p.warmUp(p.life); err != nil && p.life.Err() == nil {
			p.log.Error("the proxy cannot become ready", "error", err)
		}
	}()
	return p, nil
}

// Ready is closed once the listeners accept connections.
func (p *Proxy) Ready() <-chan struct{} { return p.ready }

// Done is closed once the proxy has shut down, which its admin port can ask for too.
func (p *Proxy) Done() <-chan struct{} { return p.done }

// ReopenLogs reopens the access logs' files, after they were rotated.
func (p *Proxy) ReopenLogs() { p.services.LogSinks.Reopen() }

// Shutdown stops accepting, and lets requests under way finish until ctx ends. It
// returns once every connection is closed and every goroutine has stopped.
func (p *Proxy) Shutdown(ctx context.Context) {
	p.giveNotice(ctx)
	p.stopping.Do(func() {
		p.endLife()
		p.warming.Wait()
		// A reload under way ends with life, and no other begins.
		p.reloading.Lock()
		defer p.reloading.Unlock()
		p.stopWatchingContext()
		p.setState(admin.Draining)
		p.services.Discovery.Update(p.lds.Release)
		if p.bootstrap.IsShortFile() {
			p.listeners.DrainInternal()
		}
	})
	p.listeners.Shutdown(ctx)
	p.releasing.Do(p.release)
}

// Close is Shutdown without the wait: requests under way are cut off.
func (p *Proxy) Close() {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	p.Shutdown(ctx)
}

// release undoes build and start, users first.
func (p *Proxy) release() {
	s := &p.services
	p.endLife()
	if p.admin != nil {
		p.admin.close()
	}
	p.statusPorts.close()
	s.Discovery.Update(func() {
		p.lds.Release()
		p.cds.Release()
	})
	p.listeners.Shutdown(p.life)
	// Closing the listeners drops their statistics, so the last flush comes first.
	p.statSinks.Close()
	p.listeners.Set().Close()
	// The last log entries may still need a cluster.
	s.LogSinks.Close()
	s.Tracers.Close()
	p.runtime.Close()
	p.sources.Close()
	p.clusterSet.Close()
	s.Discovery.Update(func() {
		p.namedResource.Release()
		for _, resource := range slices.Backward(p.resources) {
			resource.Release()
		}
	})
	p.discovered.Close()
	s.KeySets.Close()
	s.Secrets.Close()
	s.Discovery.Close()
	s.Calls.Close()
	s.Callouts.Close()
	p.clusters.Close()
	p.files.Close()
	close(p.done)
}
