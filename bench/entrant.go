package main

import (
	"context"
	"fmt"
	"time"

	"github.com/sendling/sendling/bench/internal/load"
	"github.com/sendling/sendling/bench/internal/plane"
	"github.com/sendling/sendling/bench/internal/report"
)

// entrant is a contender that is running: one process, or both ends of a tunnel.
type entrant struct {
	report.Series
	contender contender
	processes []*process
	target    load.Target
	clients   load.Group
	plane     *plane.Plane
}

// lineup is the entrants of one scenario.
type lineup []*entrant

// enter adds a contender that has yet to be started.
func (l *lineup) enter(r *rig, c contender) *entrant {
	e := &entrant{
		Series:    report.Series{Name: c.name, Role: c.role},
		contender: c,
		target:    load.Target{Path: load.Always("/"), Reply: []byte(r.backends.Reply)},
	}
	*l = append(*l, e)
	return e
}

// enterBaseline adds what subject is compared with.
func (l *lineup) enterBaseline(r *rig, subject *entrant, difference string) *entrant {
	subject.Against = subject.Name + " " + difference
	c := subject.contender
	c.name, c.role = subject.Against, report.Baseline
	return l.enter(r, c)
}

func (l *lineup) series() (all []report.Series) {
	for _, e := range *l {
		all = append(all, e.Series)
	}
	return all
}

func (l *lineup) stop() {
	for _, e := range *l {
		e.stop()
	}
}

// interleave gives each entrant a turn in each round, and keeps the figure that the turn returns.
// The order turns about, so that a machine that is speeding up or slowing down favours none.
func (l *lineup) interleave(ctx context.Context, r *rig, rounds int, turn func(*entrant) (float64, error)) error {
	for round := range rounds {
		r.progress.show("round %d/%d", round+1, rounds)
		for i := range *l {
			if round%2 == 1 {
				i = len(*l) - 1 - i
			}
			if err := ctx.Err(); err != nil {
				return err
			}
			e := (*l)[i]
			value, err := turn(e)
			if err != nil {
				return e.blame(err)
			}
			e.Values = append(e.Values, value)
		}
	}
	return nil
}

// launch starts a process, and makes it the one that clients connect to.
func (e *entrant) launch(ctx context.Context, r *rig, part string, params parameters) error {
	r.progress.show("starting %s", e.Name)
	p, err := r.launch(ctx, e.contender, part, params)
	if err != nil {
		return err
	}
	e.processes, e.target.Address = append(e.processes, p), p.address
	if params.ALPN != "" {
		e.target.TLS = r.keys.client
	}
	return nil
}

// awaitReply is for Traefik, which listens before it has its routes and certificate.
func (e *entrant) awaitReply(dial load.Dial) error {
	return e.processes[0].await(startLimit, func() error { return try(dial, e.target) })
}

// try makes a request on a connection of its own.
func try(dial load.Dial, target load.Target) error {
	clients, err := load.Open(dial, target, 1)
	clients.Close()
	return err
}

func (e *entrant) cpuTime() (sum time.Duration, err error) {
	for _, p := range e.processes {
		spent, err := p.cpuTime()
		if err != nil {
			return 0, err
		}
		sum += spent
	}
	return sum, nil
}

func (e *entrant) memory() (sum memory, err error) {
	for _, p := range e.processes {
		m, err := p.memory()
		if err != nil {
			return memory{}, err
		}
		sum = memory{sum.resident + m.resident, sum.anonymous + m.anonymous, sum.peak + m.peak}
	}
	return sum, nil
}

func (e *entrant) blame(err error) error {
	var logs string
	for _, p := range e.processes {
		logs += p.logTail()
	}
	return fmt.Errorf("%s: %w%s", e.Name, err, logs)
}

func (e *entrant) stop() {
	e.clients.Close()
	for _, p := range e.processes {
		p.stop()
	}
	if e.plane != nil {
		e.plane.Close()
	}
	e.clients, e.processes, e.plane = nil, nil, nil
}
