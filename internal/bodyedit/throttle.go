package bodyedit

import (
	"context"
	"time"

	"golang.org/x/time/rate"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/message"
)

// DefaultInterval is how often a slowed body moves on.
const DefaultInterval = 50 * time.Millisecond

// NewPace returns a limit, which bodies may share, of so many KiB a second in steps of interval.
func NewPace(kibPerSecond uint64, interval time.Duration) *rate.Limiter {
	const maxStep = 1 << 30
	perSecond := float64(kibPerSecond) * 1024
	return rate.NewLimiter(rate.Limit(perSecond), int(min(max(perSecond*interval.Seconds(), 1), maxStep)))
}

// Throttled is a body that keeps to a pace.
type Throttled struct {
	message.Body
	// Waited is for the body's consumer to read.
	Waited time.Duration

	ctx  context.Context
	pace *rate.Limiter
	rest []byte
	err  error
}

// Throttle slows body until ctx ends.
func Throttle(ctx context.Context, body message.Body, pace *rate.Limiter) *Throttled {
	return &Throttled{Body: body, ctx: ctx, pace: pace}
}

// Next implements [message.Body].
func (b *Throttled) Next() ([]byte, error) {
	if len(b.rest) == 0 && b.err == nil {
		b.rest, b.err = b.Body.Next()
	}
	step := b.rest[:min(len(b.rest), b.pace.Burst())]
	turn := b.pace.ReserveN(time.Now(), len(step))
	if wait := turn.Delay(); len(step) > 0 && wait > 0 {
		if err := backoff.Sleep(b.ctx, wait); err != nil {
			turn.Cancel()
			b.rest, b.err = nil, err
			return nil, err
		}
		b.Waited += wait
	}
	if b.rest = b.rest[len(step):]; len(b.rest) > 0 {
		return step, nil
	}
	return step, b.err
}

// Ready implements [message.Body].
func (b *Throttled) Ready() bool { return len(b.rest) == 0 && b.err != nil }
