package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sendling/sendling/bench/internal/load"
)

const (
	// settling is how long a proxy is left alone before its memory is read. No collection is forced.
	settling = 3 * time.Second
	// idling is the same after a load, which Sendling takes up to 10 s to see the end of.
	idling = 12 * time.Second
	// spareDescriptors are for listeners, files and pooled connections.
	spareDescriptors = 200
)

// crowd is connections that have each made one request, and then stay open.
type crowd struct {
	arrange arrangement
	dial    load.Dial
	// descriptors is how many each connection takes in one process.
	descriptors int
}

// memory measures the growth in resident memory for each connection.
func (c crowd) memory(row string) scenario {
	return scenario{row, func(ctx context.Context, r *rig) error {
		size := min(r.size, (r.descriptors-spareDescriptors)/c.descriptors)
		if size < 1 {
			return fmt.Errorf("a process may have only %d descriptors; raise that with ulimit -n", r.descriptors)
		}
		var l lineup
		defer l.stop()
		if err := c.arrange(ctx, r, &l); err != nil {
			return err
		}
		// What the first connection sets up is not counted.
		for _, e := range l {
			if err := e.awaitReply(c.dial); err != nil {
				return err
			}
		}
		settle(ctx, settling)
		for _, e := range l {
			r.progress.show("%d connections to %s", size, e.Name)
			grown, err := c.hold(ctx, e, size)
			if err != nil {
				return e.blame(err)
			}
			e.stop()
			e.Values = []float64{grown * 1024 / float64(size)}
			if size < r.size {
				e.Note += fmt.Sprintf("; %d connections, for a limit of %d descriptors", size, r.descriptors)
			}
		}
		return r.record(row, l.series())
	}}
}

func (c crowd) hold(ctx context.Context, e *entrant, size int) (grownMiB float64, err error) {
	before, errBefore := e.memory()
	if e.clients, err = load.Open(c.dial, e.target, size); err != nil {
		return 0, err
	}
	settle(ctx, idling)
	after, errAfter := e.memory()
	for _, conn := range e.clients {
		if _, err := conn.Saturate(time.Now()); err != nil {
			return 0, fmt.Errorf("a connection did not last: %w", err)
		}
	}
	e.Note = fmt.Sprintf("%.1f KiB of it anonymous", (after.anonymous-before.anonymous)*1024/float64(size))
	return after.resident - before.resident, errors.Join(errBefore, errAfter)
}

func settle(ctx context.Context, wait time.Duration) {
	select {
	case <-time.After(wait):
	case <-ctx.Done():
	}
}
