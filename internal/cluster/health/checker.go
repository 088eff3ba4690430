// Package health runs Envoy's active health checks, over HTTP, TCP or gRPC, against the
// endpoints of a cluster. Checks have connections of their own, and pass no upstream filter.
//
// A nil *Checker gives nil *Monitors, which do nothing and are always healthy, so a cluster
// without health_checks needs no special case.
package health

import (
	"context"
	"log/slog"
	"net"
	"slices"
	"strconv"
	"sync"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/telemetry/accesslog"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/warmup"
)

// Cluster is what checks need to know of their cluster.
type Cluster struct {
	// Name is the default host of a check's request, and Scheme is "http" or "https".
	Name, Scheme string
	// HTTP2 is true if the cluster can speak HTTP/2, which gRPC checks demand.
	HTTP2 bool
	// HTTP3 is true if its sockets can carry that.
	HTTP3 bool
	// Stats is the cluster's scope. Its upstream_cx_total tells whether it has had traffic.
	Stats stats.Scope
	// Log names the cluster.
	Log *slog.Logger
	// Sinks open the event logs.
	Sinks *accesslog.Sinks
	// NewClient starts a codec, with the cluster's options, on a dialled connection.
	NewClient func(conn net.Conn, http2 bool, owner codec.ConnOwner) codec.ClientConn
}

// Checker checks the endpoints of one cluster. It is safe for concurrent use.
type Checker struct {
	cluster Cluster
	// source tells whether a predecessor's results answer the same question.
	source *corev3.HealthCheck
	schedule
	newProbe  func(Target) probe
	stats     checkerStats
	eventLogs []*accesslog.EventLog

	ctx     context.Context
	running sync.WaitGroup
	// firstRound opens once the checks have begun and no endpoint is pending.
	firstRound *warmup.Gate

	mu sync.Mutex
	// waiting holds the monitors that came before the checks began.
	waiting          []*Monitor
	begun, inService bool
	census           census
	// announcing counts the changes that the cluster has yet to take in.
	announcing int
}

// Compile returns nil if list is empty. s is the list's position.
//
// The checks begin once s's resource has started and its other gates (DNS, EDS, secrets) are
// settled. The resource then stays warming until each endpoint has had its first result, so
// endpoints must be watched before their own gate opens. The resource's release ends all
// checks and waits for them, and so for any call of a [Target]'s functions.
func Compile(s compile.Scope, list []*corev3.HealthCheck, cluster Cluster) *Checker {
	if len(list) == 0 {
		return nil
	}
	if len(list) > 1 {
		s.Index(1).Fail("a cluster can have only one health check", "remove all but one")
	}
	ctx, stop := context.WithCancel(context.Background())
	c := &Checker{
		cluster:    cluster,
		source:     list[0],
		schedule:   compileSchedule(list[0]),
		stats:      newStats(cluster.Stats, list[0].GetName()),
		ctx:        ctx,
		firstRound: warmup.NewGate("the first health checks of cluster " + strconv.Quote(cluster.Name)),
	}
	c.newProbe = c.compileProbe(s.Index(0), list[0])
	c.eventLogs = compileEventLogs(s.Index(0), list[0], cluster.Sinks)
	s.Await(c.firstRound)
	s.OnStart(func() error {
		others := slices.DeleteFunc(slices.Clone(s.Gates()), func(g *warmup.Gate) bool { return g == c.firstRound })
		c.running.Go(func() {
			if warmup.Wait(ctx, others, false) == nil {
				c.begin()
			}
		})
		return nil
	})
	s.OnRelease(func() {
		c.mu.Lock()
		stop() // under the lock, so that nothing is launched during the wait
		c.mu.Unlock()
		c.running.Wait()
		c.SetInService(false)
	})
	return c
}

// Watch adds an endpoint, at any time from compiling on. It returns nil if the endpoint's
// checks are disabled. The endpoint is pending, and failed, until its first result.
func (c *Checker) Watch(target Target) *Monitor {
	if c == nil || target.Override.disabled {
		return nil
	}
	m := &Monitor{checker: c, target: target, state: State{Failed: true, Pending: true}}
	m.ctx, m.stop = context.WithCancel(c.ctx)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.count(m.state, +1)
	if c.begun {
		c.launch(m)
	} else {
		c.waiting = append(c.waiting, m)
	}
	return m
}

// SetInService says whether the cluster takes requests. Only then do its endpoints count in
// the gauges, which it shares with its predecessor and its successor.
func (c *Checker) SetInService(inService bool) {
	if c == nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case inService && !c.inService:
		c.stats.show(c.census, +1)
	case !inService && c.inService:
		c.stats.show(c.census, -1)
	}
	c.inService = inService
}

func (c *Checker) begin() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, m := range c.waiting {
		c.launch(m)
	}
	c.waiting, c.begun = nil, true
	c.endRoundIfDone()
}

func (c *Checker) launch(m *Monitor) {
	if m.ctx.Err() == nil {
		c.running.Go(m.run)
	}
}

// count adds an endpoint's state to the census, or with a sign of -1 takes it out.
func (c *Checker) count(state State, sign int64) {
	one := censusOf(state)
	c.census.add(one, sign)
	if c.inService {
		c.stats.show(one, sign)
	}
}

func (c *Checker) endRoundIfDone() {
	if c.begun && c.census.pending == 0 && c.announcing == 0 {
		c.firstRound.Open()
	}
}
