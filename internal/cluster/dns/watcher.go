package dns

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/warmup"
)

// firstAnswerBound is the longest that a silent name server delays readiness.
const firstAnswerBound = 15 * time.Second

var errNoAddress = errors.New("the name has no address")

// Watcher resolves the names of one cluster, again and again.
type Watcher struct {
	// Logical is true if a name stands for one endpoint, whichever addresses it has.
	// Such a name keeps its last addresses when DNS says that it has none.
	Logical bool

	resolver        resolver
	family          family
	refresh, jitter time.Duration
	respectTTL      bool
	minRefresh      time.Duration
	// onFailure is nil to retry at the usual rate.
	onFailure *backoff.Policy

	log                           *slog.Logger
	attempts, successes, failures *stats.Counter
}

// Watch passes each answer for name to update, until ctx ends. A look-up that fails
// passes nothing. The gate is settled after the first attempt.
func (w *Watcher) Watch(ctx context.Context, name string, gate *warmup.Gate, update func([]netip.Addr)) {
	defer gate.GiveUp()
	defer time.AfterFunc(firstAnswerBound, gate.GiveUp).Stop()
	failures, hadNone := 0, false
	for {
		w.attempts.Inc()
		found, err := resolve(ctx, w.resolver, name, w.family)
		if ctx.Err() != nil {
			return
		}
		problem := err
		if err == nil && len(found.addresses) == 0 {
			if problem = errNoAddress; w.Logical {
				err = problem
			}
		}

		var wait time.Duration
		if err == nil {
			w.successes.Inc()
			update(found.addresses)
			failures, wait = 0, w.afterSuccess(found.ttl)
		} else {
			w.failures.Inc()
			failures++
			wait = w.afterFailure(failures)
		}
		w.report(name, gate, problem, hadNone)
		hadNone = problem != nil
		if backoff.Sleep(ctx, wait) != nil {
			return
		}
	}
}

// report settles the gate, and logs when trouble starts and when it ends.
func (w *Watcher) report(name string, gate *warmup.Gate, problem error, hadProblem bool) {
	if problem == nil {
		if hadProblem {
			w.log.Info("DNS name resolves again", "name", name)
		}
		gate.Open()
		return
	}
	if !hadProblem {
		w.log.Warn("DNS name does not resolve", "name", name, "error", problem)
	}
	gate.SetObstacle(problem.Error())
	gate.GiveUp()
}

func (w *Watcher) afterSuccess(ttl time.Duration) time.Duration {
	wait := w.refresh
	if w.respectTTL && ttl > 0 {
		wait = max(ttl, w.minRefresh)
	}
	return jittered(wait, w.jitter)
}

func jittered(wait, jitter time.Duration) time.Duration {
	if jitter > 0 {
		wait += rand.N(jitter)
	}
	return wait
}

func (w *Watcher) afterFailure(failures int) time.Duration {
	if w.onFailure == nil {
		return w.refresh
	}
	return w.onFailure.Delay(failures)
}
