package udpproxy

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/panics"
	"github.com/sendling/sendling/internal/telemetry/accesslog"
	"github.com/sendling/sendling/internal/telemetry/logging"
)

const (
	// maxSessions holds however high the clusters' max_connections are. A sender can forge any number of addresses.
	maxSessions     = 1 << 15
	warningInterval = 10 * time.Second
)

var (
	errTooManySessions = errors.New("the listener has as many sessions as it may; shorten idle_timeout")
	errOverflow        = errors.New("the cluster has reached max_connections; raise that circuit breaker, or shorten idle_timeout")
)

type proxy struct {
	clusters    extension.Clusters
	route       func(extension.Flow) (cluster string, ok bool)
	selection   func(extension.Flow) extension.Selection
	perPacket   bool
	idleTimeout time.Duration
	maxReply    int

	sessionLogs, proxyLogs accesslog.Loggers
	// logInterval is zero to log a session only at its end.
	logInterval time.Duration
	stats       proxyStats
	log         *slog.Logger
	panics      *panics.Reporter
	warnings    logging.Throttle

	// started is zero if the filter was only validated.
	started time.Time
	life    context.Context
	end     context.CancelFunc
	running sync.WaitGroup

	// mu is held from finding a session until its datagram is sent, so that none goes to one that has just ended.
	mu       sync.Mutex
	sessions map[sessionKey]*session
	lastID   uint64
}

type sessionKey struct {
	extension.Flow
	// host is nil unless each packet is balanced.
	host extension.DatagramHost
}

// choice is an endpoint, with what the cluster recorded in picking it.
type choice struct {
	host extension.DatagramHost
	info *message.Info
}

func (p *proxy) Receive(flow extension.Flow, payload []byte) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.life.Err() != nil {
		return
	}
	if s := p.sessionFor(flow); s != nil {
		s.forward(payload)
	}
}

// sessionFor returns nil if the datagram is to be dropped.
func (p *proxy) sessionFor(flow extension.Flow) *session {
	key := sessionKey{Flow: flow}
	current := p.sessions[key]
	if current != nil && current.host.Usable() {
		return current
	}
	picked := p.pick(flow)
	if p.perPacket && picked.host != nil {
		key.host = picked.host
		if existing := p.sessions[key]; existing != nil {
			return existing
		}
	}
	if current != nil {
		// An unhealthy endpoint keeps its sessions while there is no better one.
		if !current.host.Gone() && (picked.host == nil || !picked.host.Usable()) {
			return current
		}
		p.remove(current)
	}
	if picked.host == nil {
		return nil
	}
	s, err := p.open(key, picked)
	if err != nil && p.warnings.Allow(warningInterval) {
		p.log.Warn("dropping datagrams for which no session can be opened", "cluster", picked.info.Upstream.Cluster, "error", err)
	}
	return s
}

// pick returns no host if there is no route or no endpoint.
func (p *proxy) pick(flow extension.Flow) choice {
	name, ok := p.route(flow)
	var cluster extension.Cluster
	if ok {
		cluster, ok = p.clusters.Get(name)
	}
	if !ok {
		p.stats.noRoute.Inc()
		return choice{}
	}
	info := &message.Info{ClientIP: flow.Peer.Addr(), Conn: &message.Conn{Conn: flowConn{flow: flow}}}
	host, err := cluster.PickDatagramHost(p.life, info, p.selection(flow))
	if err != nil {
		if p.warnings.Allow(warningInterval) {
			p.log.Warn("dropping datagrams that have no endpoint", "cluster", name, "error", err)
		}
		return choice{}
	}
	return choice{host, info}
}

func (p *proxy) open(key sessionKey, picked choice) (*session, error) {
	if len(p.sessions) >= maxSessions {
		return nil, errTooManySessions
	}
	release, ok := picked.host.Reserve()
	if !ok {
		return nil, errOverflow
	}
	s := &session{proxy: p, key: key, choice: picked, cluster: newClusterStats(picked.host.Stats())}
	var err error
	if s.upstream, err = picked.host.Dial(p.life); err != nil {
		release()
		s.cluster.sendErrors.Inc()
		return nil, err
	}
	p.lastID++
	s.info.Start, s.info.Conn.ID, s.info.Upstream.LocalAddr = time.Now(), p.lastID, s.upstream.LocalAddr()
	p.sessions[key] = s
	p.stats.sessions.Inc()
	p.stats.active.Add(1)
	p.running.Go(func() {
		s.relayReplies()
		release()
		s.logAs(sessionEnd)
		p.stats.active.Add(-1)
	})
	return s, nil
}

// remove needs the lock. Closing the socket ends the session's goroutine.
func (p *proxy) remove(s *session) {
	if p.sessions[s.key] == s {
		delete(p.sessions, s.key)
	}
	_ = s.upstream.Close()
}

func (p *proxy) close() {
	p.end()
	p.mu.Lock()
	for _, s := range p.sessions {
		p.remove(s)
	}
	p.mu.Unlock()
	p.running.Wait()
	if !p.started.IsZero() {
		p.logTotals()
	}
}

// flowConn gives a flow's addresses to clusters and logs, which ask for nothing else.
type flowConn struct {
	net.Conn
	flow extension.Flow
}

func (c flowConn) LocalAddr() net.Addr  { return net.TCPAddrFromAddrPort(c.flow.Local) }
func (c flowConn) RemoteAddr() net.Addr { return net.TCPAddrFromAddrPort(c.flow.Peer) }
