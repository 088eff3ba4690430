// Package xds subscribes to resources of any type from an Envoy ConfigSource.
//
// A feed is one way to a server or a file, and has a topic for each type that it carries.
// A topic holds what has come, and shares it out among its subscriptions. The protocols
// only move responses to a topic, and its requests back.
//
// A [Client] also owns the proxy's one lock for configuration. Compiling, starting and
// releasing happen under it, and so does every call to a [Consumer].
package xds

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/controlplane"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/tasks"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Options are what a [Client] needs of its proxy.
type Options struct {
	Log  *slog.Logger
	Node *corev3.Node
	// Stats is the root scope.
	Stats stats.Scope
	// Files and Calls must be closed after the client.
	Files *filewatch.Watcher
	Calls *controlplane.Dialer
	// LenientFiles treats an unknown field in a file as in a server's response, not as a typo.
	LenientFiles bool
}

// Client makes the subscriptions of one proxy.
type Client struct {
	opts   Options
	ctx    context.Context
	cancel context.CancelFunc
	tasks  tasks.Group
	board  board
	pauses pauses
	// foreign has the foreign types that were ever subscribed to.
	foreign foreignTypes

	// mu is the lock for configuration. It guards all feeds, topics and subscriptions too.
	mu sync.Mutex
	// ads is nil without an ads_config, or with a faulty one.
	ads         *feed
	adsDeclared bool
	// streams counts the gRPC feeds that run, and connected those of them that are up.
	streams, connected int
	connectedState     *stats.Gauge
	// refusedFiles are the followed files whose content was read well, and then rejected.
	refusedFiles []refusedFile
	// forming has the waits that can still be joined, by their lengths.
	forming map[time.Duration]*wait
}

// NewClient returns a client that sends nothing, and counts no timeout, before Start.
func NewClient(opts Options) *Client {
	if opts.Node != nil {
		opts.Node = proto.CloneOf(opts.Node)
		// Servers send a time to live only to a client that announces these. The protocol's
		// documents spell the last one both ways.
		for _, feature := range []string{"supports-resource-ttl", "resource-in-sotw", "supports-resource-in-sotw"} {
			if feature = "xds.config." + feature; !slices.Contains(opts.Node.ClientFeatures, feature) {
				opts.Node.ClientFeatures = append(opts.Node.ClientFeatures, feature)
			}
		}
	}
	c := &Client{opts: opts, forming: make(map[time.Duration]*wait)}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	return c
}

// Start begins to fetch and watch. What is subscribed to later begins at once.
func (c *Client) Start() { c.tasks.Start() }

// Close stops all fetching and waits for that, so the caller must not hold the lock. No
// consumer hears from a server afterwards. Update still works.
func (c *Client) Close() {
	c.cancel()
	c.tasks.Close()
}

// Update runs change under the lock for configuration, which the caller must not hold
// already. The subscriptions that it makes and ends go out as one request for each type.
func (c *Client) Update(change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change()
}

// updateUnlessDone is Update for a goroutine whose work may be called off while it waits for the lock.
func (c *Client) updateUnlessDone(ctx context.Context, change func()) {
	c.Update(func() {
		if ctx.Err() == nil {
			change()
		}
	})
}

// after runs change under the lock, d after now or after Start, unless ctx ends or stop is called first.
func (c *Client) after(ctx context.Context, d time.Duration, change func()) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	c.tasks.Spawn(ctx, func(ctx context.Context) {
		defer cancel()
		if backoff.Sleep(ctx, d) == nil {
			c.updateUnlessDone(ctx, change)
		}
	})
	return cancel
}

// showConnections sets control_plane.connected_state. It follows the aggregated stream
// if that runs, and otherwise is 1 while no stream is down, even if a reload has left none.
func (c *Client) showConnections() {
	if c.connectedState == nil {
		c.connectedState = c.opts.Stats.Sub("control_plane").Gauge("connected_state")
	}
	up := c.ctx.Err() == nil && c.connected == c.streams
	if c.ads != nil && c.ads.running() {
		up = c.ads.connected
	}
	if up {
		c.connectedState.Set(1)
	} else {
		c.connectedState.Set(0)
	}
}
