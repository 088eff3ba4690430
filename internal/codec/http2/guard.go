package http2

import (
	"time"

	"golang.org/x/net/http2"

	"github.com/sendling/sendling/internal/codec"
)

// floodGuard counts frames that cost the peer little, against the useful work that it
// has asked for. The allowances are Envoy's, where it has one.
type floodGuard struct {
	streamsOpened, dataFramesSent uint64
	priorities, windowUpdates     uint64
	// chatter is for the frames that have no allowance of their own. credited is the work that has refilled it.
	chatter  codec.Budget
	credited uint64
	// tripped is a flood that was noticed where no error could be returned.
	tripped error
}

func newFloodGuard() floodGuard {
	return floodGuard{chatter: codec.Budget{Burst: 10_000, PerSecond: 1000}}
}

// isChatter leaves out credit, which has its own allowance, and the reset that ends a stream:
// a peer may have more streams than the budget has frames, and abandon them all at once.
func (c *conn) isChatter(control http2.FrameHeader) bool {
	if control.Type == http2.FrameRSTStream {
		return c.streams[control.StreamID] == nil
	}
	return control.Type != http2.FrameWindowUpdate
}

// countChatter takes a frame that carries no message, such as a PING, from a peer that may well
// be reading our answers. Some send one for each stream, or for each DATA frame of ours.
func (c *conn) countChatter() {
	const perWork = 4
	g := &c.guard
	work := g.streamsOpened + g.dataFramesSent
	g.chatter.Refund(perWork * (work - g.credited))
	if g.credited = work; !g.chatter.Spend(time.Now()) {
		g.tripped = floodError("frames that carry no message")
	}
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
