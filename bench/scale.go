package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"runtime"
	"slices"
	"strconv"
	"time"

	"github.com/sendling/sendling/bench/internal/load"
	"github.com/sendling/sendling/bench/internal/plane"
	"github.com/sendling/sendling/bench/internal/report"
)

const (
	updatesInTurn = 20
	tenfoldRounds = 3
)

// fleet is a configuration with a cluster and a route for each of many services.
type fleet struct {
	services  int
	resources plane.Resources
}

func newFleet(r *rig, services int) (fleet, error) {
	resources, err := plane.Build(services, r.backends.alternatePort)
	return fleet{services, resources}, err
}

// alternatePort gives neighbouring services different ports, so that a reply shows a wrong route.
func (b *backends) alternatePort(n int) int { return []int{b.Plain, b.Spare}[n%2] }

// discover starts a proxy, and returns the time from its first xDS request until it is ready.
func (e *entrant) discover(ctx context.Context, r *rig, f fleet, delta bool) (time.Duration, error) {
	listener, err := net.Listen("tcp4", loopback(0))
	if err != nil {
		return 0, err
	}
	e.plane = plane.Serve(listener)
	runtime.GC() // so that the control plane needs none meanwhile
	p, err := r.spawn(ctx, r.proxyCores, e.contender, "xds", parameters{PeerPort: portOf(listener), Delta: delta})
	if err != nil {
		return 0, err
	}
	e.processes = append(e.processes, p)
	e.target.Address, e.target.Path, e.target.Authorization = p.address, load.Always(plane.Prefix(0)), load.Always(r.backends.authorization())

	began, err := e.plane.Apply(p.alive, f.resources)
	if err == nil {
		err = p.awaitReady(ctx)
	}
	took := time.Since(began)
	for _, service := range []int{0, f.services / 3, f.services - 1} {
		if err == nil {
			err = e.reaches(service, r.backends.alternatePort(service))
		}
	}
	return took, err
}

func (e *entrant) reaches(service, port int) error {
	target := e.target
	target.Path, target.Reply = load.Always(plane.Prefix(service)+"port"), []byte(strconv.Itoa(port))
	if err := try(load.HTTP1, target); err != nil {
		return fmt.Errorf("service %d does not lead to its endpoint: %w", service, err)
	}
	return nil
}

func measureApply(ctx context.Context, r *rig) error {
	f, err := newFleet(r, r.size)
	if err != nil {
		return err
	}
	l := subjects(r)
	defer l.stop()
	err = l.interleave(ctx, r, min(r.rounds, fewRounds), func(e *entrant) (float64, error) {
		took, err := e.discover(ctx, r, f, false)
		if err == nil {
			e.stop()
		}
		return took.Seconds(), err
	})
	if err != nil {
		return err
	}
	return r.record("apply", l.series())
}

// routed is each binary with many routes and with one. Requests take the last route.
func routed(ctx context.Context, r *rig, l *lineup) error {
	many, errMany := newFleet(r, r.size)
	one, errOne := newFleet(r, 1)
	if err := errors.Join(errMany, errOne); err != nil {
		return err
	}
	for _, c := range r.among() {
		e := l.enter(r, c)
		if _, err := e.discover(ctx, r, many, false); err != nil {
			return e.blame(err)
		}
		e = l.enterBaseline(r, e, "with one route")
		if _, err := e.discover(ctx, r, one, false); err != nil {
			return e.blame(err)
		}
	}
	return nil
}

// endpointUpdate measures the CPU time to receive, apply and acknowledge one cluster's new endpoint.
func endpointUpdate(row string, delta bool) scenario {
	return scenario{row, func(ctx context.Context, r *rig) error {
		f, err := newFleet(r, r.size)
		if err != nil {
			return err
		}
		l := subjects(r)
		defer l.stop()
		for _, e := range l {
			if _, err := e.discover(ctx, r, f, delta); err != nil {
				return e.blame(err)
			}
		}
		waits := make(map[*entrant][]float64)
		err = l.interleave(ctx, r, r.rounds, func(e *entrant) (float64, error) {
			var service, port int
			before, errBefore := e.cpuTime()
			for range updatesInTurn {
				// Each pass over the services swaps their ports.
				update := len(waits[e])
				service = update % f.services
				port = r.backends.alternatePort(service + update/f.services + 1)
				began := time.Now()
				if err := e.plane.Move(e.processes[0].alive, service, port); err != nil {
					return 0, err
				}
				waits[e] = append(waits[e], milliseconds(time.Since(began)))
			}
			after, errAfter := e.cpuTime()
			return milliseconds(after-before) / updatesInTurn, errors.Join(errBefore, errAfter, e.reaches(service, port))
		})
		if err != nil {
			return err
		}
		for _, e := range l {
			e.Note = fmt.Sprintf("%.2f ms from sending to the ACK", report.Quantile(waits[e], 0.5))
		}
		return r.record(row, l.series())
	}}
}

// measureTenfold compares ten times the size with the size. Memory is what one service does not need,
// since the fixed part would flatter the ratio.
func measureTenfold(ctx context.Context, r *rig) error {
	r.progress.show("building the configurations")
	one, errOne := newFleet(r, 1)
	small, errSmall := newFleet(r, r.size)
	large, errLarge := newFleet(r, 10*r.size)
	if err := errors.Join(errOne, errSmall, errLarge); err != nil {
		return err
	}
	var l lineup
	defer l.stop()
	fleets, fixed := make(map[*entrant]fleet), make(map[*entrant]float64)
	for _, c := range r.among() {
		e := l.enter(r, c)
		base := l.enterBaseline(r, e, "with a tenth")
		_, least, err := e.applyAndSettle(ctx, r, one)
		if err != nil {
			return e.blame(err)
		}
		fleets[e], fleets[base], fixed[e], fixed[base] = large, small, least.resident, least.resident
	}
	grown := make(map[*entrant][]float64)
	err := l.interleave(ctx, r, min(r.rounds, tenfoldRounds), func(e *entrant) (float64, error) {
		took, held, err := e.applyAndSettle(ctx, r, fleets[e])
		grown[e] = append(grown[e], held.resident-fixed[e])
		return took.Seconds(), err
	})
	if err != nil {
		return err
	}
	times := l.series()
	sizes := slices.Clone(times)
	for i, e := range l {
		sizes[i].Values = grown[e]
	}
	return errors.Join(r.record("tenfold-time", times), r.record("tenfold-memory", sizes))
}

func (e *entrant) applyAndSettle(ctx context.Context, r *rig, f fleet) (took time.Duration, held memory, err error) {
	if took, err = e.discover(ctx, r, f, false); err != nil {
		return 0, memory{}, err
	}
	defer e.stop()
	settle(ctx, settling)
	held, err = e.memory()
	return took, held, err
}
