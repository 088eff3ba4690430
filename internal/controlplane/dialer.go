// Package controlplane reaches management servers, always with the credentials that are current.
//
// A [Service] is a way to one server. A [Session] paces the attempts of one stream or
// poller on it: a new credential ends the wait, and a refused one is reported.
package controlplane

import (
	"context"
	"log/slog"
	"sync"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Clusters carries calls to management servers.
type Clusters interface {
	// RequireStatic fails s unless the bootstrap defines the cluster.
	RequireStatic(s compile.Scope, name string)
	// Handler sends requests to the cluster.
	Handler(name string) message.Handler
	// Credentials returns the secrets that the cluster holds.
	Credentials(name string) []compile.Credential
}

// Options are what a [Dialer] needs of its proxy.
type Options struct {
	Log *slog.Logger
	// Stats is the root scope.
	Stats    stats.Scope
	Clusters Clusters
	Files    *filewatch.Watcher
	// Exchanger may be nil, and sts_service is then refused.
	Exchanger Exchanger
}

// Dialer compiles the services of one proxy, and owns what they run.
type Dialer struct {
	opts     Options
	lockouts *lockouts
	demands  demands
	// callouts is true if the servers are not control planes, and only then are connections shared.
	callouts    bool
	connections connections

	// mu keeps a task from starting once Close waits.
	mu     sync.Mutex
	ctx    context.Context
	cancel context.CancelFunc
	tasks  sync.WaitGroup
}

// NewDialer returns a dialer, which does nothing until a service is used.
func NewDialer(opts Options) *Dialer {
	d := &Dialer{opts: opts, lockouts: newLockouts(opts.Log.With("component", "config"), opts.Stats.Sub("control_plane"))}
	d.ctx, d.cancel = context.WithCancel(context.Background())
	return d
}

// Lockouts says, a line for each, which servers cannot be reached for want of a credential that they accept.
func (d *Dialer) Lockouts() []string { return d.lockouts.describe() }

// Close ends the google_grpc connections and the watching of their files, and waits for that.
func (d *Dialer) Close() {
	d.mu.Lock()
	d.cancel()
	d.mu.Unlock()
	d.tasks.Wait()
}

// spawn runs task, which must end when d.ctx does. It reports false if d is closed.
func (d *Dialer) spawn(task func()) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.ctx.Err() != nil {
		return false
	}
	d.tasks.Go(task)
	return true
}
