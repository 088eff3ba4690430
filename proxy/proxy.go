// Package proxy runs a Sendling proxy. Any number can run in one process.
package proxy

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	sendlingv1 "github.com/sendling/sendling/api/bootstrap/v1"
	"github.com/sendling/sendling/config"
	"github.com/sendling/sendling/internal/admin"
	"github.com/sendling/sendling/internal/cluster"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/listener"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/warmup"
)

// Proxy is a running proxy. Its methods are safe for concurrent use.
type Proxy struct {
	bootstrap   *config.Bootstrap
	credentials *sendlingv1.Credentials
	log         *slog.Logger
	stats       stats.Store
	started     time.Time

	services     extension.Services
	resources    []*compile.Resource
	clusters     *cluster.Manager
	listeners    []*listener.Listener
	notes        []string
	adminAddress *listener.Address
	admin        *adminServer

	clusterGates, listenerGates []*warmup.Gate
	state                       atomic.Uint32
	ready                       chan struct{}
	warming                     sync.WaitGroup
	stopWarming                 context.CancelFunc

	drain, released sync.Once
	stopWatched     func() bool
}

func newProxy(bootstrap *config.Bootstrap, log *slog.Logger) *Proxy {
	return &Proxy{bootstrap: bootstrap, log: log, started: time.Now(), ready: make(chan struct{})}
}

// Validate returns every reason why [Start] would refuse the bootstrap, one on each line.
// It reads the files that the bootstrap names, but opens no socket.
func Validate(bootstrap *config.Bootstrap, opts ...Option) error {
	p, err := build(bootstrap, newOptions(opts))
	if err == nil {
		p.release()
	}
	return err
}

// Start checks the bootstrap, binds its addresses and returns. The listeners begin to
// accept once secrets, keys and DNS answers are in hand: see [Proxy.Ready].
//
// The proxy runs until it is shut down, or until ctx ends, which closes it.
func Start(ctx context.Context, bootstrap *config.Bootstrap, opts ...Option) (*Proxy, error) {
	p, err := build(bootstrap, newOptions(opts))
	if err != nil {
		return nil, err
	}
	p.setState(admin.PreInitializing)
	if err := p.start(); err != nil {
		p.release()
		return nil, err
	}
	var warming context.Context
	warming, p.stopWarming = context.WithCancel(context.Background())
	p.warming.Go(func() {
		// Added to the group first, since ctx may have ended already.
		p.stopWatched = context.AfterFunc(ctx, p.Close)
		p.warmUp(warming)
	})
	return p, nil
}

func (p *Proxy) start() error {
	for _, resource := range p.resources {
		if err := resource.Start(); err != nil {
			return fmt.Errorf("%s: %w", p.bootstrap.Locate(string(resource.Scope().Path())), err)
		}
	}
	if p.adminAddress != nil {
		var err error
		if p.admin, err = serveAdmin(p, *p.adminAddress); err != nil {
			return fmt.Errorf("%s: %w", p.bootstrap.Locate("admin.address"), err)
		}
	}
	p.services.Secrets.Start()
	p.services.KeySets.Start()
	return nil
}

func (p *Proxy) warmUp(ctx context.Context) {
	requireAll := p.credentials.GetRequireAllBeforeReady()
	if warmup.Wait(ctx, p.clusterGates, requireAll) != nil {
		return
	}
	p.setState(admin.Initializing)
	if warmup.Wait(ctx, p.listenerGates, requireAll) != nil {
		return
	}
	for _, missing := range p.missing() {
		p.log.Warn("starting without " + missing)
	}
	// Scripts that launch Envoy wait for these words.
	p.log.Info("all dependencies initialized. starting workers")
	var connections atomic.Uint64
	for _, l := range p.listeners {
		l.Accept(func() uint64 { return connections.Add(1) })
	}
	p.setState(admin.Live)
	close(p.ready)
}

// missing describes what the proxy has asked for and not yet received.
func (p *Proxy) missing() []string {
	var missing []string
	for _, gate := range slices.Concat(p.clusterGates, p.listenerGates) {
		if !gate.IsOpen() {
			missing = append(missing, gate.String())
		}
	}
	slices.Sort(missing)
	return slices.Compact(missing)
}

// Ready is closed once the listeners accept connections.
func (p *Proxy) Ready() <-chan struct{} { return p.ready }

// AdminAddr returns the admin port's address, or nil if the bootstrap configures none.
func (p *Proxy) AdminAddr() net.Addr {
	if p.admin == nil {
		return nil
	}
	return p.admin.addr
}

// ListenerAddr returns the address that the named listener is bound to, or nil if there is no such listener.
func (p *Proxy) ListenerAddr(name string) net.Addr {
	for _, l := range p.listeners {
		if l.Name() == name {
			return l.Bound()[0]
		}
	}
	return nil
}

// ReopenLogs reopens the access logs' files, after they were rotated.
func (p *Proxy) ReopenLogs() { p.services.LogSinks.Reopen() }

// Shutdown stops accepting, and lets requests under way finish until ctx ends. It
// returns once every connection is closed and every goroutine has stopped.
func (p *Proxy) Shutdown(ctx context.Context) {
	p.drain.Do(func() {
		p.stopWarming()
		p.warming.Wait()
		p.stopWatched()
		p.setState(admin.Draining)
		for _, l := range p.listeners {
			l.Drain()
		}
	})
	var draining sync.WaitGroup
	for _, l := range p.listeners {
		draining.Go(func() { l.Wait(ctx) })
	}
	draining.Wait()
	p.released.Do(p.release)
}

// Close is Shutdown without the wait: requests under way are cut off.
func (p *Proxy) Close() {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	p.Shutdown(ctx)
}

// release undoes build and start, users first.
func (p *Proxy) release() {
	if p.admin != nil {
		p.admin.close()
	}
	for _, resource := range slices.Backward(p.resources) {
		resource.Release()
	}
	p.services.KeySets.Close()
	p.services.Secrets.Close()
	p.clusters.Close()
	p.services.LogSinks.Close()
}
