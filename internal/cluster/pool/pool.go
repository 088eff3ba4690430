// Package pool keeps the connections to one endpoint, and lends them to requests.
//
// A Pool has a lane for each [Key]. A lane holds connections that can stand in for one
// another, and the requests that wait for one. One lock guards a pool and all its lanes.
package pool

import (
	"context"
	"errors"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sendling/sendling/internal/cluster/breaker"
	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
)

const (
	// maxReplays bounds how often one attempt moves to another connection.
	maxReplays = 3
	// maxLanes is the number of keys beyond which idle ones are dropped. With auto_sni,
	// clients choose the keys.
	maxLanes = 256
)

// Protocol is what a connection is to speak.
type Protocol uint8

const (
	// HTTP1 carries one request at a time.
	HTTP1 Protocol = iota
	// HTTP2 carries many.
	HTTP2
	// Negotiated is whichever of the two the upstream picks by ALPN.
	Negotiated
	// Opaque is for [Pool.Open].
	Opaque
	// HTTP3 carries many requests over QUIC.
	HTTP3
)

// Key holds all that two requests must agree on to share a connection.
type Key struct {
	Protocol     Protocol
	HighPriority bool
	// ServerName is the SNI, and VerifyName what the peer's certificate must cover,
	// where the request decides them.
	ServerName, VerifyName string
	// Hops and State are what an internal listener is told of the caller. The pool only compares them.
	Hops  int
	State string
	// Preamble is the PROXY header that a connection starts with.
	Preamble string
	// ALPN lists, with commas between them, the protocols that are offered in place of the cluster's own.
	ALPN string
}

// DialFunc opens a connection, through any handshake, and says whether it is to speak
// HTTP/2 or later. It bounds its own time, and fails with a *message.UpstreamError or ctx's cause.
type DialFunc func(ctx context.Context, key Key) (conn net.Conn, http2 bool, err error)

// Config is what the pools of one cluster share.
type Config struct {
	Group    *Group
	Breakers breaker.Set
	Stats    *Stats
	// NewClient starts a codec on a dialled connection, without blocking.
	NewClient func(conn net.Conn, http2 bool, owner codec.ConnOwner) codec.ClientConn
	// StreamsPerConn is how many requests a new HTTP/2 connection is expected to take.
	StreamsPerConn int
	// PreconnectRatio is for how many requests there should be connections, for each one at hand.
	PreconnectRatio float64
	// Severable lets [Pool.Sever] end connections that are in use.
	Severable bool
	// Refusal, if not nil, tells whether the failure of a connection that has never
	// answered was really that of its handshake. It returns nil otherwise.
	Refusal func(err error, upstream string) *message.UpstreamError
}

// Pool holds the connections to one endpoint. It is safe for concurrent use.
type Pool struct {
	cfg  *Config
	dial DialFunc
	load atomic.Int64

	mu    sync.Mutex
	lanes map[laneKey]*lane
	// recent spares the usual request a look in lanes.
	recent *lane
	// clock orders the lanes by their last use.
	clock uint64
	// connections counts those that are open or being dialled.
	connections int64
	draining    bool
	severable   map[net.Conn]struct{}
	// totals count from the pool's creation.
	totalConnections, totalRequests uint64
	connectFailures                 atomic.Uint64
}

// New returns an empty pool.
func New(cfg *Config, dial DialFunc) *Pool {
	return &Pool{cfg: cfg, dial: dial, lanes: make(map[laneKey]*lane)}
}

// Load returns the number of requests that are under way or waiting, and of opaque connections.
func (p *Pool) Load() int64 { return p.load.Load() }

// Renew has every connection, and every dial in progress, take no more requests. Those
// under way finish, and those that wait get new connections.
func (p *Pool) Renew() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, l := range p.lanes {
		l.renew()
	}
}

// Drain closes connections as they fall idle, from now on. A request that still comes,
// having picked this endpoint a moment too late, is served.
func (p *Pool) Drain() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.draining = true
	for _, l := range p.lanes {
		l.advance()
	}
}

// Sever resets every open connection, if they are [Config.Severable]. Those who have one
// from Open must still close it.
func (p *Pool) Sever() {
	p.mu.Lock()
	severed := p.severable
	p.severable = nil
	p.mu.Unlock()
	for conn := range severed {
		socket.Reset(conn)
	}
}

func (p *Pool) track(conn net.Conn) {
	if !p.cfg.Severable {
		return
	}
	if p.severable == nil {
		p.severable = make(map[net.Conn]struct{})
	}
	p.severable[conn] = struct{}{}
}

func (p *Pool) laneFor(key laneKey) *lane {
	l := p.recent
	if l == nil || l.key != key {
		if l = p.lanes[key]; l == nil {
			l = p.addLane(key)
		}
		p.recent = l
	}
	p.clock++
	l.lastUsed = p.clock
	return l
}

func (p *Pool) addLane(key laneKey) *lane {
	for len(p.lanes) >= maxLanes {
		oldest := p.oldestIdleLane()
		if oldest == nil {
			break // The circuit breakers bound the busy ones.
		}
		p.forget(oldest)
		oldest.renew()
	}
	// The names may be slices of a whole header block.
	key.ServerName, key.VerifyName = strings.Clone(key.ServerName), strings.Clone(key.VerifyName)
	l := newLane(p, key)
	p.lanes[key] = l
	return l
}

func (p *Pool) oldestIdleLane() (oldest *lane) {
	for _, l := range p.lanes {
		if l.idle() && (oldest == nil || l.lastUsed < oldest.lastUsed) {
			oldest = l
		}
	}
	return oldest
}

func (p *Pool) forget(l *lane) {
	if p.lanes[l.key] == l {
		delete(p.lanes, l.key)
	}
	if p.recent == l {
		p.recent = nil
	}
}

func (p *Pool) hasRoomForConnection(b *breaker.Breakers) bool {
	return !b.Connections.Full() && p.connections < b.ConnectionsPerHost()
}

// addConnection counts a connection that is about to be dialled. Its caller has joined the group.
func (p *Pool) addConnection(b *breaker.Breakers) {
	p.connections++
	p.totalConnections++
	b.Connections.Take()
	p.cfg.Stats.connections.Inc()
	p.cfg.Stats.openConnections.Add(1)
}

func (p *Pool) removeConnection(b *breaker.Breakers) {
	p.connections--
	b.Connections.Release()
	p.cfg.Stats.destroyed.Inc()
	p.cfg.Stats.openConnections.Add(-1)
}

// countedDial is called without the lock.
func (p *Pool) countedDial(ctx context.Context, key Key) (conn net.Conn, http2 bool, err error) {
	start := time.Now()
	conn, http2, err = p.dial(ctx, key)
	if err == nil {
		p.cfg.Stats.connectTime.Observe(time.Since(start))
	} else if ctx.Err() == nil {
		p.connectFailures.Add(1)
		p.cfg.Stats.connectFailed.Inc()
		if failure, ok := errors.AsType[*message.UpstreamError](err); ok && failure.Reason == message.ConnectTimeout {
			p.cfg.Stats.connectTimedOut.Inc()
		}
	}
	return conn, http2, err
}

func errOverflow() error { return &message.UpstreamError{Reason: message.Overflow} }
