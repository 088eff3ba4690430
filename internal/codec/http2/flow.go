package http2

import (
	"slices"
	"time"

	"golang.org/x/net/http2"

	"github.com/sendling/sendling/internal/codec"
)

const (
	defaultWindow = 65535
	maxWindow     = 1<<31 - 1
	// firstWindow is all that a stream which nobody reads can make us hold.
	firstWindow = 256 << 10
	// growthBudget is what the windows of one connection's streams may add to that, together.
	growthBudget = 8 << 20
	// A window that takes longer than briskLap to pass through is not what limits its stream.
	briskLap = time.Second
	// Credit goes back a quarter of a window at a time: the sender need not pause, and
	// tiny frames are not each answered.
	creditSteps = 4
)

// connFlow is the connection's flow control, in both directions.
type connFlow struct {
	connWindow, firstWindow, largestWindow int
	// owed is connection credit that we have yet to return.
	owed       int
	growthLeft int

	sendWindow int64
	// line holds the streams that have credit of their own, and wait for the
	// connection's or for the writer. They send a frame each in turn.
	line []*stream
}

func newConnFlow(opts *codec.HTTP2Options) connFlow {
	// The peer may use the default window before it has seen our SETTINGS.
	bounded := func(size uint32) int { return int(min(max(size, defaultWindow), maxWindow)) }
	return connFlow{
		connWindow:    bounded(opts.ConnectionWindow),
		firstWindow:   min(bounded(opts.StreamWindow), firstWindow),
		largestWindow: bounded(opts.StreamWindow),
		growthLeft:    growthBudget,
		sendWindow:    defaultWindow,
	}
}

// returnConnCredit acts on receipt, so that no unread stream can stall another.
func (c *conn) returnConnCredit(n int) {
	if c.flow.owed += n; c.flow.owed >= c.flow.connWindow/creditSteps {
		c.queueWindowUpdate(0, c.flow.owed)
		c.flow.owed = 0
	}
}

// recvWindow is a stream's receive window.
type recvWindow struct {
	// grown is what the window has taken from the connection's budget.
	grown int
	// used is what the peer has sent and not been credited for, of which owed is consumed.
	used, owed int
	// A lap is the consumption of one window's worth.
	lapBytes int
	lapStart time.Time
	// starved is set if the consumer has emptied the queue during this lap.
	starved bool
}

func (s *stream) windowSize() int { return s.conn.flow.firstWindow + s.window.grown }

// returnCredit acts on the consumption of n bytes.
func (s *stream) returnCredit(n int) {
	w := &s.window
	if w.owed += n; w.owed < s.windowSize()/creditSteps || s.recvEnded || s.closed {
		return
	}
	credit := w.owed
	w.used, w.lapBytes, w.owed = w.used-credit, w.lapBytes+credit, 0
	if w.lapStart.IsZero() {
		w.lapStart = time.Now()
	}
	if w.lapBytes >= s.windowSize() {
		credit += s.resizeWindow(credit)
	}
	if credit > 0 {
		s.conn.queueWindowUpdate(s.id, credit)
	}
}

// resizeWindow ends a lap. It doubles a window that may be holding its stream back, and
// otherwise shrinks it by withholding credit. It returns the change.
func (s *stream) resizeWindow(credit int) int {
	w, flow, now := &s.window, &s.conn.flow, time.Now()
	change := -min(credit, w.grown)
	if w.starved && now.Sub(w.lapStart) < briskLap {
		// No stream takes more of the budget than it leaves for the others.
		share := max(flow.growthLeft-w.grown, 0) / 2
		change = min(s.windowSize(), flow.largestWindow-s.windowSize(), share)
	}
	w.grown += change
	flow.growthLeft -= change
	w.lapBytes, w.lapStart, w.starved = 0, now, false
	return change
}

// returnGrowth is for a stream that holds no data and will keep no more.
func (s *stream) returnGrowth() {
	s.conn.flow.growthLeft += s.window.grown
	// The peer may still spend what it was granted.
	s.window.used -= s.window.grown
	s.window.grown = 0
}

func (c *conn) handleWindowUpdate(id uint32, credit int64) error {
	if err := c.countWindowUpdate(); err != nil {
		return err
	}
	switch s := c.streams[id]; {
	case id == 0:
		if c.flow.sendWindow += credit; c.flow.sendWindow > maxWindow {
			return &connError{http2.ErrCodeFlowControl, "the connection's window is too large"}
		}
		c.callNextInLine()
	case c.isUnopened(id):
		return protocolError("WINDOW_UPDATE on an idle stream")
	case s == nil:
	case credit == 0:
		s.punish(badFraming)
	case s.sendWindow+credit > maxWindow:
		s.punish(flowViolation)
	default:
		s.sendWindow += credit
		s.writable.Signal()
	}
	return nil
}

func (c *conn) resizeSendWindows(size int64) error {
	change := size - c.peer.streamWindow
	c.peer.streamWindow = size
	if change == 0 {
		return nil
	}
	for _, s := range c.streams {
		if s.sendWindow += change; s.sendWindow > maxWindow {
			return &connError{http2.ErrCodeFlowControl, "a stream's window is too large"}
		}
		s.writable.Signal()
	}
	return nil
}

// dataRoom returns how much DATA the connection can take now. Our own DATA, however
// small its frames, waits well before it would look like a flood.
func (c *conn) dataRoom() int {
	if c.out.frames > c.opts.HTTP2.MaxOutboundFrames/2 {
		return 0
	}
	return int(min(c.flow.sendWindow, int64(dataBacklog-frameHeaderSize-c.out.size())))
}

func (c *conn) callNextInLine() {
	if len(c.flow.line) > 0 && c.dataRoom() > 0 {
		c.flow.line[0].writable.Signal()
	}
}

// hasTurn reports whether the stream may queue DATA now.
func (s *stream) hasTurn() bool {
	line := s.conn.flow.line
	return s.sendWindow > 0 && s.conn.dataRoom() > 0 && (len(line) == 0 || line[0] == s)
}

// awaitTurn gives up the lock until the stream may queue DATA.
func (s *stream) awaitTurn() error {
	defer s.leaveLine()
	for {
		if err := s.sendError(); err != nil || s.hasTurn() {
			return err
		}
		if s.sendWindow <= 0 {
			s.leaveLine()
		} else if !s.inLine {
			s.inLine = true
			s.conn.flow.line = append(s.conn.flow.line, s)
		}
		s.writable.Wait()
	}
}

func (s *stream) leaveLine() {
	if s.inLine {
		flow := &s.conn.flow
		i := slices.Index(flow.line, s)
		s.inLine, flow.line = false, slices.Delete(flow.line, i, i+1)
		s.conn.callNextInLine()
	}
}
