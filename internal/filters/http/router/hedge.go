package router

import (
	"errors"
	"time"

	"github.com/sendling/sendling/internal/message"
)

// hedge lets an attempt go on past its per-try timeout, beside its retry. The first good
// answer wins. Attempts overlap, so each has a goroutine and an Info of its own.
type hedge struct {
	*attempts
	results  chan result
	underWay map[*message.Request]bool
	// latest is the one attempt that may yet cause a retry. It is nil once it has.
	latest *message.Request
	// alarm takes the latest attempt's deadlines in its place.
	alarm *message.Request
	// overdue is nil unless the alarm is set, and due unless a retry is waiting to start.
	overdue <-chan struct{}
	due     <-chan time.Time
}

type result struct {
	attempt *message.Request
	resp    *message.Response
	err     error
}

func (a *attempts) hedgeUntilDone() (*message.Response, error) {
	h := &hedge{attempts: a, results: make(chan result), underWay: make(map[*message.Request]bool)}
	defer h.abandonLosers()
	h.launch()
	for {
		var cancelled <-chan struct{}
		if len(h.underWay) == 0 { // Otherwise the attempts report it.
			cancelled = a.req.Context().Done()
		}
		select {
		case <-cancelled:
			return nil, a.req.Err()
		case <-h.overdue:
			h.onOverdue()
		case <-h.due:
			if err := a.refreshCluster(); err == nil {
				h.launch()
			} else if h.due = nil; len(h.underWay) == 0 {
				return nil, err
			}
		case r := <-h.results:
			if h.settles(&r) {
				adopt(a.req.Info, r.attempt.Info)
				a.accept(r.attempt, r.resp)
				return r.resp, r.err
			}
		}
	}
}

func (h *hedge) launch() {
	attempt := h.fork()
	attempt.Info, attempt.Interim = h.req.Info.Clone(), nil
	h.latest, h.underWay[attempt], h.due = attempt, true, nil
	if hasEnded(h.req) {
		h.clock.requestEnded()
	}
	h.alarm = new(message.Request)
	h.overdue = h.alarm.Context().Done()
	h.clock.awaitHeaders(h.alarm)
	x, elapsed := h.exchange, h.clock.elapsed()
	h.sent++
	h.req.Info.Upstream.Attempts++
	go func() {
		resp, err := x.router.survive(attempt, func() (*message.Response, error) { return x.send(attempt, elapsed) })
		h.results <- result{attempt, resp, err}
	}()
}

func (h *hedge) silenceAlarm() {
	h.clock.pause(h.alarm)
	h.alarm.Cancel(message.ErrExchangeOver)
	h.overdue = nil
}

func (h *hedge) onOverdue() {
	cause := h.alarm.Err()
	h.silenceAlarm()
	if !errors.Is(cause, message.PerTryTimeout) {
		h.latest.Cancel(cause)
		return
	}
	// Per-try timeouts run only once the client has sent everything, so this does not wait for it.
	if h.recording != nil {
		if _, ok := h.recording.Whole(); !ok {
			return
		}
	}
	if h.endRetry(); h.reserveRetry() {
		h.timedOut = true
		h.schedule(h.plan.delay(h.sent, nil))
	}
}

func (h *hedge) schedule(wait time.Duration) {
	h.countRetry()
	h.latest, h.due = nil, time.After(wait)
}

// settles reports whether r is what the client gets. If it is not, it is discarded.
func (h *hedge) settles(r *result) bool {
	delete(h.underWay, r.attempt)
	r.resp, r.err = h.review(r.attempt, r.resp, r.err)
	if r.attempt == h.latest {
		h.silenceAlarm()
		if h.endRetry(); h.shouldRetry(r.resp, r.err) {
			h.schedule(h.plan.delay(h.sent, r.resp))
		}
	}
	good := r.err == nil && (r.resp.Local || !h.plan.retriesResponse(r.resp))
	if good || h.req.Err() != nil || (len(h.underWay) == 0 && h.due == nil) {
		return true
	}
	h.discard(r.attempt, r.resp)
	return false
}

func (h *hedge) abandonLosers() {
	h.alarm.Cancel(message.ErrExchangeOver)
	for attempt := range h.underWay {
		attempt.Cancel(message.ErrExchangeOver)
	}
	for range h.underWay {
		r := <-h.results
		h.discard(r.attempt, r.resp)
	}
}

// adopt takes over what an attempt recorded in its own Info.
func adopt(info, own *message.Info) {
	attempts := info.Upstream.Attempts
	info.Upstream, info.Details, info.Metadata, info.State = own.Upstream, own.Details, own.Metadata, own.State
	info.Upstream.Attempts, info.Preferred = attempts, own.Preferred
	info.Flags |= own.Flags
}
