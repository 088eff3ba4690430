package tunnel

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/codec/http2"
	"github.com/sendling/sendling/internal/message"
)

const (
	// maxSpread is how many connections a key gets merely because the others are busy.
	maxSpread = 4
	// maxFreshFailures is how many new connections may turn one request away.
	maxFreshFailures = 3
)

// ErrClosed is what Open returns once the pool is closed or shutting down.
var ErrClosed = fmt.Errorf("the tunnel pool is closed: %w", net.ErrClosed)

var errUnusable = errors.New("the peer ends each new connection before it can carry a tunnel")

// Pool opens tunnels over shared connections. It is safe for concurrent use, and has no
// goroutine until its first dial.
type Pool struct {
	opts        *codec.Options
	dialTimeout time.Duration
	dials       context.Context
	stopDials   context.CancelCauseFunc
	// running counts dials and connections.
	running sync.WaitGroup

	mu     sync.Mutex
	groups map[Key]*group
	// links holds every connection, retired ones too.
	links  map[*link]struct{}
	closed bool
}

// group is what the pool has for one key. It is retired by taking it out of the map.
type group struct {
	key   Key
	links []*link
	dial  *dial
}

// link is one connection. The pool's lock guards its flags.
type link struct {
	*http2.TunnelClient
	tls         *tls.ConnectionState
	stopExpiry  func() bool
	used, ended bool
}

// dial is an attempt at a connection. Its results may be read once done is closed.
type dial struct {
	done chan struct{}
	link *link
	err  error
	// retired is set if the connection came too late to be used.
	retired bool
}

// NewPool returns an empty pool.
func NewPool(opts Options) *Pool {
	p := &Pool{
		opts:        opts.forCodec(100, 5*time.Minute),
		dialTimeout: cmp.Or(opts.DialTimeout, 10*time.Second),
		groups:      make(map[Key]*group),
		links:       make(map[*link]struct{}),
	}
	p.dials, p.stopDials = context.WithCancelCause(context.Background())
	return p
}

// search is one request's way through the pool.
type search struct {
	*Request
	// tried holds the connections that have failed it.
	tried []*link
	// awaited is the last dial that it waited for.
	awaited       *dial
	freshFailures int
}

// Open returns a tunnel once the peer has accepted it. The tunnel outlives ctx.
//
// It fails with a *[RefusedError], a *message.UpstreamError if the stream or its connection
// broke, ctx's cause, [ErrClosed], or an error that wraps Dial's.
func (p *Pool) Open(ctx context.Context, req Request) (*Conn, error) {
	if err := req.check(); err != nil {
		return nil, err
	}
	for s := (search{Request: &req}); ; {
		l, err := p.reserve(ctx, &s)
		if err != nil {
			return nil, err
		}
		reply, err := l.Connect(ctx, req.Authority, req.Header)
		switch {
		case err == nil && reply.Tunnel == nil:
			return nil, &RefusedError{Status: reply.Status}
		case err == nil:
			return &Conn{Tunnel: reply.Tunnel, Header: reply.Header, TLS: l.tls}, nil
		case !s.mayRetry(l, err):
			return nil, err
		}
	}
}

// mayRetry records a failure on l. No payload is sent before the answer, so the worst that
// a second CONNECT does is have the peer dial its target twice.
func (s *search) mayRetry(l *link, err error) bool {
	failure, ok := errors.AsType[*message.UpstreamError](err)
	if !ok {
		return false
	}
	s.tried = append(s.tried, l)
	if s.awaited == nil {
		return failure.Replayable || failure.Reason == message.ConnectionTerminated
	}
	s.freshFailures++
	return failure.Replayable && s.freshFailures < maxFreshFailures
}

// reserve returns a connection that has set room aside for the request.
func (p *Pool) reserve(ctx context.Context, s *search) (*link, error) {
	s.awaited = nil
	for ctx.Err() == nil {
		l, err := p.pickOrDial(s)
		if l != nil || err != nil {
			return l, err
		}
		select {
		case <-s.awaited.done:
		case <-ctx.Done():
		}
	}
	return nil, context.Cause(ctx)
}

// pickOrDial returns a reserved connection, or an error, or leaves a dial in s.awaited.
func (p *Pool) pickOrDial(s *search) (*link, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return nil, ErrClosed
	}
	g := p.groups[s.Key]
	if g == nil {
		g = &group{key: s.Key}
	}
	// After one dial, a busy connection is better than another wait, or than the dial's error.
	if l := g.pick(s.tried, s.awaited != nil); l != nil {
		return l, nil
	}
	switch last := s.awaited; {
	case last == nil:
	case last.err != nil:
		return nil, last.err
	case !last.link.used && !last.retired:
		if s.freshFailures++; s.freshFailures >= maxFreshFailures {
			return nil, errUnusable
		}
	}
	if g.dial == nil {
		p.groups[g.key], g.dial = g, &dial{done: make(chan struct{})}
		connect := s.Dial
		p.running.Go(func() { p.grow(g, connect) })
	}
	s.awaited = g.dial
	return nil, nil
}

// pick prefers the oldest connection, so that spare ones fall idle and close.
func (g *group) pick(except []*link, settleForBusy bool) *link {
	var busy []*link
	live := 0
	for _, l := range g.links {
		load := l.Load()
		if load != http2.Ending {
			live++
		}
		switch {
		case slices.Contains(except, l):
		case load == http2.Light && l.reserve():
			return l
		case load == http2.Busy:
			busy = append(busy, l)
		}
	}
	if !settleForBusy && live < maxSpread {
		return nil
	}
	rand.Shuffle(len(busy), func(i, j int) { busy[i], busy[j] = busy[j], busy[i] })
	for _, l := range busy {
		if l.reserve() {
			return l
		}
	}
	return nil
}

func (l *link) reserve() bool {
	reserved := l.Reserve()
	l.used = l.used || reserved
	return reserved
}

// grow carries out g's dial.
func (p *Pool) grow(g *group, connect func(context.Context) (net.Conn, error)) {
	l, err := p.connect(g, connect)
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case err != nil:
	case p.groups[g.key] != g:
		g.dial.retired = true
		l.Drain()
	case !l.ended:
		g.links = append(g.links, l)
	}
	g.dial.link, g.dial.err = l, err
	close(g.dial.done)
	g.dial = nil
	p.forgetIfEmpty(g)
}

func (p *Pool) connect(g *group, connect func(context.Context) (net.Conn, error)) (*link, error) {
	ctx, cancel := context.WithTimeout(p.dials, p.dialTimeout)
	defer cancel()
	var sock net.Conn
	err := p.opts.Panics.Do(func() (err error) {
		sock, err = connect(ctx)
		return err
	})
	if err != nil {
		return nil, err
	}
	l := &link{tls: tlsState(sock)}
	p.mu.Lock()
	p.running.Add(1)
	p.links[l] = struct{}{}
	l.TunnelClient = http2.NewTunnelClient(sock, p.opts, func() { p.remove(g, l) })
	l.stopExpiry = drainAtExpiry(l.tls, l.Drain)
	p.mu.Unlock()
	if err := l.AwaitSettings(ctx); err != nil {
		l.Close()
		return nil, fmt.Errorf("starting HTTP/2 with %s: %w", g.key.NextHop, err)
	}
	return l, nil
}

func (p *Pool) remove(g *group, l *link) {
	defer p.running.Done()
	p.mu.Lock()
	defer p.mu.Unlock()
	l.ended = true
	l.stopExpiry()
	delete(p.links, l)
	g.links = slices.DeleteFunc(g.links, func(other *link) bool { return other == l })
	p.forgetIfEmpty(g)
}

func (p *Pool) forgetIfEmpty(g *group) {
	if len(g.links) == 0 && g.dial == nil && p.groups[g.key] == g {
		delete(p.groups, g.key)
	}
}

// Retire has new tunnels use new connections, for each key that matches. The old ones,
// and any being dialled, close when their tunnels end. It does not block, and matches
// must not use the pool.
func (p *Pool) Retire(matches func(Key) bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for key, g := range p.groups {
		if matches(key) {
			delete(p.groups, key)
			for _, l := range g.links {
				l.Drain()
			}
		}
	}
}

// Shutdown opens no more tunnels, and waits for the open ones to end. When ctx ends first,
// it cuts them and returns ctx's error.
func (p *Pool) Shutdown(ctx context.Context) error {
	p.refuseMore()
	p.Retire(func(Key) bool { return true })
	stop := context.AfterFunc(ctx, p.cut)
	p.running.Wait()
	if !stop() {
		return ctx.Err()
	}
	return nil
}

// Close cuts every tunnel, and waits for the pool's goroutines. It may be called again.
func (p *Pool) Close() {
	p.refuseMore()
	p.cut()
	p.running.Wait()
}

func (p *Pool) refuseMore() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	p.stopDials(ErrClosed)
}

func (p *Pool) cut() {
	p.mu.Lock()
	defer p.mu.Unlock()
	clear(p.groups)
	for l := range p.links {
		l.Close()
	}
}
