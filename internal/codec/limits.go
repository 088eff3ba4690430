package codec

import (
	"errors"
	"time"
)

// ErrBreach matches what [ServerConn.Serve] returns when it has ended an HTTP/2 or HTTP/3
// connection for breaking the protocol, or for a flood.
var ErrBreach = errors.New("the peer broke the protocol or a limit")

// MaxInterimReplies is how many 1xx responses may come before a final one. Each puts off the
// idle timeout, so an endless run would hold its request for good.
const MaxInterimReplies = 1024

// PrematureAge is how soon after its request a reset is premature, if it comes before any reply.
const PrematureAge = time.Second

// Budget bounds something that costs a peer little. Time and useful work both refill it, so it
// runs out only for a peer that does little else, and fast.
type Budget struct {
	Burst, PerSecond float64

	spent   float64
	updated time.Time
}

// NewResetBudget returns the budget for premature resets. A client may abandon all of its
// streams at once, twice over, and a thousand more.
func NewResetBudget(maxStreams uint32) Budget {
	return Budget{Burst: 1000 + 2*float64(maxStreams), PerSecond: 100}
}

// Refund gives n back, but never more than was spent.
func (b *Budget) Refund(n uint64) { b.spent = max(b.spent-float64(n), 0) }

// Spend takes one, and reports whether there was one to take.
func (b *Budget) Spend(now time.Time) bool {
	b.spent = max(b.spent-now.Sub(b.updated).Seconds()*b.PerSecond, 0) + 1
	b.updated = now
	return b.spent <= b.Burst
}
