package listener

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
	"github.com/sendling/sendling/internal/tasks"
	"github.com/sendling/sendling/internal/transport"
)

// chain is a filter chain and its connections. It lasts as long as a version of its
// listener has it, and then until its connections have drained.
type chain struct {
	manager *Manager
	*settings
	config   *listenerv3.FilterChain
	resource *compile.Resource
	// listeners counts the versions that have the chain, under the configuration's lock.
	listeners int
	// onRetire is under that lock too.
	onRetire []func()

	match match
	// tls is nil for plaintext, and in a QUIC listener, whose connections come secured by overQUIC.
	tls, overQUIC    *transport.Server
	handshakeTimeout time.Duration
	filters          message.ConnHandler

	draining, closing           context.Context
	startDraining, startClosing context.CancelFunc
	// retiredAt is nil while the chain takes connections.
	retiredAt atomic.Pointer[time.Time]

	mu          sync.Mutex
	connections int
	// empty is closed once the chain is retired and has no connections.
	empty chan struct{}
}

func (m *Manager) compileChain(ctx extension.Context, s *settings, cfg *listenerv3.FilterChain) *chain {
	c := &chain{manager: m, settings: s, config: cfg, resource: ctx.NewPart(), empty: make(chan struct{})}
	ctx.Scope, ctx.Chain = c.resource.Scope(), c
	ctx.HoldStats(ctx.Stats)
	s.accessLogs.holdFor(ctx.Scope)
	deps := transport.Deps{Secrets: ctx.Secrets, Stats: ctx.Stats, Log: s.log}
	c.match = compileMatch(ctx.Scope.Field("filter_chain_match"), cfg.GetFilterChainMatch())
	if ctx.InQUICListener = s.quic != nil; ctx.InQUICListener {
		c.overQUIC = compileQUICChain(ctx.Scope, deps, cfg)
	} else {
		c.tls = transport.CompileServer(ctx.Scope.Field("transport_socket"), deps, cfg.GetTransportSocket())
	}
	// Envoy leaves a silent client to the HTTP idle timeout, which we start only after the handshake.
	c.handshakeTimeout = compile.Duration(cfg.GetTransportSocketConnectTimeout(), time.Hour)
	c.filters = ctx.Registry.CompileNetworkChain(ctx.Field("filters"), cfg.GetFilters())

	c.draining, c.startDraining = context.WithCancel(m.tierOf(s).draining)
	c.closing, c.startClosing = context.WithCancel(m.closing)
	ctx.OnRelease(c.startDraining)
	ctx.OnRelease(c.startClosing)
	return c
}

// Identity implements jwks.Chain. A chain without a name is known by what it matches.
func (c *chain) Identity() string {
	if name := c.config.GetName(); name != "" {
		return "named " + name
	}
	match, _ := proto.MarshalOptions{Deterministic: true}.Marshal(c.config.GetFilterChainMatch())
	return "matching " + string(match)
}

// Named implements jwks.Chain.
func (c *chain) Named() bool { return c.config.GetName() != "" }

// OnRetire implements jwks.Chain.
func (c *chain) OnRetire(retired func()) { c.onRetire = append(c.onRetire, retired) }

// enter counts a new connection, unless the chain is retired.
func (c *chain) enter() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.retiredAt.Load() != nil {
		return false
	}
	c.connections++
	return true
}

func (c *chain) leave() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.connections--; c.connections == 0 && c.retiredAt.Load() != nil {
		close(c.empty)
	}
}

// retire refuses new connections, and reports whether there are any to drain.
func (c *chain) retire() (busy bool) {
	for _, retired := range c.onRetire {
		retired()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.retiredAt.Store(new(time.Now()))
	return c.connections > 0
}

// serve runs a connection that has entered.
func (c *chain) serve(conn *message.Conn) {
	raw := conn.Conn
	var start time.Time
	if c.accessLogs != nil {
		start = time.Now()
	}
	c.total.Inc()
	c.active.Add(1)
	c.manager.connections.Add(1)
	conn.ID, conn.BufferLimit = c.manager.lastID.Add(1), c.bufferLimit
	conn.ChainName, conn.BypassesOverload = c.config.GetName(), c.settings.config.GetBypassOverloadManager()
	conn.ShouldDrain, conn.Draining, conn.Closing = c.shouldDrain, c.draining, c.closing
	stopWatching := context.AfterFunc(c.closing, func() { _ = raw.Close() })
	defer func() {
		_ = conn.Close()
		stopWatching()
		c.logConnection(conn, start, 0)
		c.destroyed.Inc()
		c.active.Add(-1)
		c.manager.connections.Add(-1)
		c.leave()
	}()

	// A reset keeps the peer from taking what it has for all there was.
	defer c.panics.Recover(func(error) { socket.Reset(raw) })
	if c.tls == nil || c.handshake(conn) {
		c.filters.Serve(conn)
	}
}

// handshake turns conn into a TLS connection. The transport logs a failure.
func (c *chain) handshake(conn *message.Conn) bool {
	ctx := c.draining
	if c.handshakeTimeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, c.handshakeTimeout)
		defer cancel()
	}
	var err error
	tasks.Aside(func() { err = c.tls.Handshake(ctx, conn) })
	return err == nil
}
