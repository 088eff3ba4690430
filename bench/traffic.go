package main

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/sendling/sendling/bench/internal/load"
	"github.com/sendling/sendling/bench/internal/report"
)

const (
	// warmUpTurns is the length of the load that comes before the first round.
	warmUpTurns = 3
	// fixedRate is about a tenth of what the proxies can serve.
	fixedRate = 5000
)

// traffic is a kind of load, and the proxies that it goes through.
type traffic struct {
	arrange     arrangement
	dial        load.Dial
	connections int
	// bulk asks for large replies. The unit of work is then a MiB, not a request.
	bulk bool
}

func (t traffic) with(arrange arrangement) traffic {
	t.arrange = arrange
	return t
}

// start leaves every entrant connected and warm.
func (t traffic) start(ctx context.Context, r *rig, l *lineup) (err error) {
	if err := t.arrange(ctx, r, l); err != nil {
		return err
	}
	for _, e := range *l {
		r.progress.show("warming %s", e.Name)
		if err := e.awaitReply(t.dial); err != nil {
			return err
		}
		if t.bulk {
			e.target.Path, e.target.Reply = load.Always("/bulk"), r.backends.bulk
		}
		if e.clients, err = load.Open(t.dial, e.target, t.connections); err == nil {
			_, err = e.clients.Saturate(warmUpTurns * r.duration)
		}
		if err != nil {
			return e.blame(err)
		}
	}
	return nil
}

// saturate returns the units of work that were done.
func (t traffic) saturate(e *entrant, duration time.Duration) (float64, error) {
	replies, err := e.clients.Saturate(duration)
	if t.bulk {
		replies *= bulkMiB
	}
	return float64(replies), err
}

// cpu measures the CPU time for a unit of work.
func (t traffic) cpu(row string) scenario {
	return scenario{row, func(ctx context.Context, r *rig) error {
		var l lineup
		defer l.stop()
		if err := t.start(ctx, r, &l); err != nil {
			return err
		}
		// A turn is charged with all since the entrant's last, so that work which is put off counts too.
		charged := make(map[*entrant]time.Duration)
		for _, e := range l {
			var err error
			if charged[e], err = e.cpuTime(); err != nil {
				return e.blame(err)
			}
		}
		err := l.interleave(ctx, r, r.rounds, func(e *entrant) (float64, error) {
			before := charged[e]
			work, errLoad := t.saturate(e, r.duration)
			after, errCPU := e.cpuTime()
			charged[e] = after
			return microseconds(after-before) / work, errors.Join(errLoad, errCPU)
		})
		if err != nil {
			return err
		}
		for _, e := range l {
			if err := inspect(ctx, r, row, e, func(duration time.Duration) (float64, error) { return t.saturate(e, duration) }); err != nil {
				return e.blame(err)
			}
		}
		return r.record(row, l.series())
	}}
}

// latency measures the 99th percentile at a fixed rate.
func (t traffic) latency(row string) scenario {
	return scenario{row, func(ctx context.Context, r *rig) error {
		var l lineup
		defer l.stop()
		if err := t.start(ctx, r, &l); err != nil {
			return err
		}
		all := make(map[*entrant][]float64)
		err := l.interleave(ctx, r, r.rounds, func(e *entrant) (float64, error) {
			runtime.GC() // so that the clients need none during the turn
			latencies, err := e.clients.Pace(fixedRate, r.duration)
			if err != nil {
				return 0, err
			}
			earlier := len(all[e])
			for _, latency := range latencies {
				all[e] = append(all[e], microseconds(latency))
			}
			return report.Quantile(all[e][earlier:], 0.99), nil
		})
		if err != nil {
			return err
		}
		for _, e := range l {
			// A pause that comes in few rounds shows here, and not in their median.
			e.Note = fmt.Sprintf("all rounds as one: p50 %.0f, p99 %.0f", report.Quantile(all[e], 0.5), report.Quantile(all[e], 0.99))
		}
		return r.record(row, l.series())
	}}
}

func microseconds(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }
