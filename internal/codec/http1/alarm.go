package http1

import "time"

// watchDelay is how long a connection goes unread before a goroutine is spent on noticing
// that its peer has gone. A busy connection never waits that long.
const watchDelay = 50 * time.Millisecond

// alarm is a timer that is moved only to ring earlier, so that setting it for each
// request costs a comparison. It may ring early: ring works out what is due, and sets it
// again. Its owner's lock guards it.
type alarm struct {
	ring  func()
	timer *time.Timer
	at    time.Time
}

func (a *alarm) set(at time.Time) {
	if !a.at.IsZero() && !at.Before(a.at) {
		return
	}
	a.at = at
	if a.timer == nil {
		a.timer = time.AfterFunc(time.Until(at), a.ring)
	} else {
		a.timer.Reset(time.Until(at))
	}
}

// clear is also the first thing that ring must do.
func (a *alarm) clear() {
	a.at = time.Time{}
	if a.timer != nil {
		a.timer.Stop()
	}
}

// after returns when a limit runs out, or the zero time if there is no limit.
func after(start time.Time, limit time.Duration) time.Time {
	if limit <= 0 {
		return time.Time{}
	}
	return start.Add(limit)
}

// hasCome takes the zero time for never.
func hasCome(at time.Time) bool { return !at.IsZero() && time.Until(at) <= 0 }
