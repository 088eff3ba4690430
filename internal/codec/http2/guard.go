package http2

import "time"

// floodGuard counts frames that cost the peer little, against the useful work that it
// has asked for. The allowances are Envoy's.
type floodGuard struct {
	streamsOpened, dataFramesSent uint64
	priorities, windowUpdates     uint64
	// tripped is a flood that was noticed where no error could be returned.
	tripped error
}

func (c *conn) countEmptyFrame(empty bool) error {
	if !empty {
		c.emptyFrames = 0
	} else if c.emptyFrames++; c.emptyFrames > c.opts.HTTP2.MaxConsecutiveEmptyFrames {
		return floodError("empty frames")
	}
	return nil
}

func (c *conn) countPriority() error {
	g := &c.guard
	if g.priorities++; g.priorities > uint64(c.opts.HTTP2.MaxPriorityFramesPerStream)*(1+g.streamsOpened) {
		return floodError("PRIORITY frames")
	}
	return nil
}

func (c *conn) countWindowUpdate() error {
	// Each reason for an update counts twice: for the stream, and for the connection.
	const atStart = 5
	g := &c.guard
	reasons := g.streamsOpened + uint64(c.opts.HTTP2.MaxWindowUpdatesPerDataFrame)*g.dataFramesSent
	if g.windowUpdates++; g.windowUpdates > atStart+2*reasons {
		return floodError("WINDOW_UPDATE frames")
	}
	return nil
}

// checkFloods runs after each frame. Queued frames count only behind a write in
// progress: otherwise it is our writer that is late, and not the peer.
func (c *conn) checkFloods() error {
	switch {
	case c.out.writing && c.out.replies > c.opts.HTTP2.MaxOutboundControlFrames:
		return floodError("unread control frames")
	case c.out.writing && c.out.frames > c.opts.HTTP2.MaxOutboundFrames:
		return floodError("unread frames")
	}
	return c.guard.tripped
}

const (
	// A reset is premature if it comes this soon after the request, and before any reply.
	prematureAge = time.Second
	// A client may abandon all of its streams at once, twice over, and this many more.
	spareResets     = 1000
	resetsPerSecond = 100
)

// resetBudget bounds premature resets. Time and answered requests both refill it, so it
// runs out only for a client that abandons most of its requests, and fast.
type resetBudget struct {
	limit, spent float64
	updated      time.Time
}

func newResetBudget(maxStreams uint32) resetBudget {
	return resetBudget{limit: spareResets + 2*float64(maxStreams)}
}

func (b *resetBudget) refund() { b.spent = max(b.spent-1, 0) }

func (b *resetBudget) spend(now time.Time) bool {
	b.spent = max(b.spent-now.Sub(b.updated).Seconds()*resetsPerSecond, 0) + 1
	b.updated = now
	return b.spent <= b.limit
}
