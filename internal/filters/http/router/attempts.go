package router

import (
	"errors"
	"strconv"
	"time"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/replay"
	"github.com/sendling/sendling/internal/route"
)

// attempts sends a request until its plan is content. Each attempt is a fork, so that
// what an upstream filter adds, such as a credential, never reaches the next one.
type attempts struct {
	exchange
	clock *clock
	// recording is nil if there is no body, or no call to send it again.
	recording *replay.Recording
	// interimSent ends retries, since the client has heard from one upstream already.
	interimSent bool
	// reachedUpstream is true once any attempt may have sent a part of the request.
	reachedUpstream bool
	timedOut        bool
	// releaseRetry, if not nil, gives the current retry's place back to the circuit breaker.
	releaseRetry func()
	// answered is the attempt whose outcome stands.
	answered *message.Request
}

func newAttempts(x exchange) *attempts {
	a := &attempts{exchange: x, clock: newClock(x.req, x.plan.timeouts)}
	if x.req.Body == nil || x.terminates { // A failed dial leaves the body untouched.
		return a
	}
	if !x.req.IsTunnel() {
		x.req.Body = message.OnEnd(x.req.Body, a.clock.requestEnded)
	}
	if x.plan.retryOn != 0 || x.plan.redirects != nil {
		abandoned := func() {
			if x.plan.retryOn != 0 {
				x.cluster.Count(extension.RetryAbandoned)
			}
		}
		a.recording = replay.Record(x.req.Body, x.forwarding.BufferLimit(x.req), abandoned)
	}
	return a
}

func (a *attempts) run() (*message.Response, error) {
	untilDone := (*attempts).retryUntilDone
	if a.plan.hedged {
		untilDone = (*attempts).hedgeUntilDone
	}
	resp, err := untilDone(a)
	a.endRetry()
	redirection := a.redirect(resp)
	if a.recording != nil {
		a.recording.Stop()
	}
	if redirection != nil {
		a.clock.stop()
		a.discard(a.answered, resp)
		a.req.Info.Details = "internal_redirect"
		return nil, redirection
	}
	a.clock.stopWith(resp)
	return a.finish(resp, err, a.clock.started())
}

func (a *attempts) retryUntilDone() (*message.Response, error) {
	for {
		attempt := a.fork()
		resp, err := a.try(attempt)
		a.endRetry()
		if !a.shouldRetry(resp, err) {
			a.accept(attempt, resp)
			return resp, err
		}
		wait := a.plan.delay(a.sent, resp)
		a.discard(attempt, resp)
		if err := a.prepareRetry(wait); err != nil {
			return nil, err
		}
	}
}

// accept takes the outcome of an attempt, whose response may be nil, as the last.
func (a *attempts) accept(attempt *message.Request, resp *message.Response) {
	a.answered = attempt
	if resp != nil && resp.Body != nil && a.plan.perTryIdle > 0 && !a.req.AcceptsTunnel(resp.Status) {
		resp.Body = &watchedBody{Body: resp.Body, attempts: a, attempt: attempt}
	}
}

func (a *attempts) fork() *message.Request {
	attempt := a.req.Fork()
	if a.recording != nil {
		attempt.Body = a.recording.Replay()
	}
	if a.req.Interim != nil {
		attempt.Interim = a.interim
	}
	if a.sent > 0 && a.forwarding.TimeoutRetryHeader {
		attempt.Header.Set("x-envoy-is-timeout-retry", strconv.FormatBool(a.timedOut))
	}
	return attempt
}

func (a *attempts) interim(status int, header *message.Header) {
	a.interimSent = true
	a.req.Interim(status, header)
}

func (a *attempts) try(attempt *message.Request) (*message.Response, error) {
	if hasEnded(a.req) {
		a.clock.requestEnded()
	}
	a.clock.awaitHeaders(attempt)
	resp, err := a.send(attempt, a.clock.elapsed())
	a.clock.pause(attempt)
	return a.review(attempt, resp, err)
}

// review returns an attempt's true outcome, and notes what later attempts depend on.
func (a *attempts) review(attempt *message.Request, resp *message.Response, err error) (*message.Response, error) {
	if err == nil && !resp.Local {
		// A deadline that passed as the headers arrived has doomed the body.
		if err = attempt.Err(); err != nil {
			resp.Close()
			resp = nil
		}
	}
	if err != nil {
		err = a.explain(err)
	}
	reset, isReset := errors.AsType[*message.UpstreamError](err)
	a.reachedUpstream = a.reachedUpstream || !isReset || reset.Sent
	a.timedOut = errors.Is(err, message.PerTryTimeout)
	return resp, err
}

// explain returns the root cause of an attempt's failure, and counts a per-try timeout.
func (a *attempts) explain(err error) error {
	if cause := a.req.Err(); cause != nil {
		return cause
	}
	if a.recording != nil {
		if cause := a.recording.Failure(); cause != nil {
			return cause
		}
	}
	switch {
	case errors.Is(err, message.PerTryTimeout):
		a.cluster.Count(extension.PerTryTimedOut)
	case errors.Is(err, message.IdleTimeout): // The fork's own, as the request is still alive.
		a.cluster.Count(extension.PerTryIdleTimedOut)
		return errPerTryIdle
	}
	return err
}

// shouldRetry reserves a retry, and takes the body from the last attempt, if it returns true.
func (a *attempts) shouldRetry(resp *message.Response, err error) bool {
	switch {
	case a.interimSent, resp != nil && resp.Local:
		return false
	case err != nil && !a.plan.retriesFailure(err, a.reachedUpstream):
		return false
	case err == nil && (a.terminates || !a.plan.retriesResponse(resp)):
		if a.sent > 1 {
			a.cluster.Count(extension.RetrySucceeded)
			a.meters.Count(route.RetrySucceeded)
		}
		return false
	case a.recording != nil && !a.recording.Replayable():
		return false
	}
	// The last attempt may still be reading, and have passed the limit by now.
	return a.reserveRetry() && (a.recording == nil || a.recording.Rewind())
}

// reserveRetry asks the policy's limit and the circuit breaker.
func (a *attempts) reserveRetry() bool {
	if a.sent > a.plan.policy.Retries {
		a.req.Info.Flags |= message.UpstreamRetryLimitExceeded
		a.cluster.Count(extension.RetryLimitExceeded)
		a.meters.Count(route.RetryLimitExceeded)
		return false
	}
	release, ok := a.cluster.ReserveRetry(a.forwarding.HighPriority)
	if !ok {
		a.req.Info.Flags |= message.UpstreamOverflow
		a.meters.Count(route.RetryOverflowed)
		return false
	}
	a.releaseRetry = release
	return true
}

func (a *attempts) endRetry() {
	if a.releaseRetry != nil {
		a.releaseRetry()
		a.releaseRetry = nil
	}
}

func (a *attempts) discard(attempt *message.Request, resp *message.Response) {
	if resp != nil {
		resp.Close()
	}
	attempt.Cancel(message.ErrExchangeOver)
	_ = a.req.Unwatch(&attempt.Lifetime) // The wait that follows reports a cancelled request.
}

func (a *attempts) countRetry() {
	a.cluster.Count(extension.RetryStarted)
	a.meters.Count(route.Retried)
}

func (a *attempts) prepareRetry(wait time.Duration) error {
	a.countRetry()
	if err := backoff.Sleep(a.req.Context(), wait); err != nil {
		return err
	}
	return a.refreshCluster()
}

// refreshCluster is for after a wait, in which the cluster may have been replaced or removed.
func (a *attempts) refreshCluster() error {
	cluster, ok := a.router.cluster(a.cluster.Name())
	if !ok {
		return message.ErrNoHealthyUpstream
	}
	a.cluster = cluster
	return nil
}

// watchedBody is a response's body under per_try_idle_timeout. Only the time spent waiting
// for the upstream counts, so a slow client does not set it off.
type watchedBody struct {
	message.Body
	attempts *attempts
	attempt  *message.Request
	err      error
}

func (b *watchedBody) Next() ([]byte, error) {
	if b.err != nil {
		return nil, b.err
	}
	b.attempts.clock.awaitBody(b.attempt)
	chunk, err := b.Body.Next()
	b.attempts.clock.pause(b.attempt)
	if errors.Is(err, message.IdleTimeout) {
		err = b.attempts.explain(err)
	}
	b.err = err
	return chunk, err
}
