package jwks

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/sendling/sendling/internal/fetch"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/logging"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/warmup"
)

const (
	// warmUpLimit is how long a listener waits for its first keys.
	warmUpLimit = 15 * time.Second
	// warningInterval spaces out the log lines of one outage.
	warningInterval = time.Minute
)

// Counters are where one user of a remote key set has its fetches counted.
type Counters struct{ Success, Failed *stats.Counter }

// definition is all that makes two remote key sets the same one.
type definition struct {
	endpoint fetch.Endpoint
	schedule schedule
}

// remote keeps one Source filled from an endpoint.
type remote struct {
	definition
	worker
	source         Source
	gate           *warmup.Gate
	clusters       fetch.Clusters
	log            *slog.Logger
	stalenessLimit time.Duration

	mu    sync.Mutex
	users map[Counters]int
	// outcome is that of the last fetch.
	outcome error

	// These belong to run.
	failures int
	warnings logging.Throttle
}

func newRemote(def definition, opts Options) *remote {
	r := &remote{
		definition:     def,
		source:         Source{refetches: newRefetches()},
		gate:           warmup.NewCredentialGate(fmt.Sprintf("key set %q", def.endpoint)),
		clusters:       opts.Clusters,
		log:            opts.Log.With("uri", def.endpoint.String()),
		stalenessLimit: opts.StalenessLimit,
		users:          make(map[Counters]int),
	}
	r.work = r.run
	return r
}

// addUsers changes the reference count by n, and reports whether any user is left.
func (r *remote) addUsers(counters Counters, n int) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.users[counters] += n; r.users[counters] == 0 {
		delete(r.users, counters)
	}
	return len(r.users) > 0
}

func (r *remote) count(err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.outcome = err
	for counters := range r.users {
		if err == nil {
			counters.Success.Inc()
		} else {
			counters.Failed.Inc()
		}
	}
}

func (r *remote) run(ctx context.Context) {
	refetches := r.source.refetches
	defer refetches.stop()
	r.gate.SetObstacle("the first fetch is under way")
	defer time.AfterFunc(warmUpLimit, r.gate.GiveUp).Stop()
	for {
		claimed, before := refetches.claim(), r.source.Keys(time.Now())
		err := r.fetch(ctx)
		if ctx.Err() != nil {
			return
		}
		r.count(err)
		delay := r.record(err)
		if claimed {
			refetches.finish(before, r.source.Keys(time.Now()))
		}
		select {
		case <-time.After(delay):
		case <-refetches.wanted:
		case <-ctx.Done():
			return
		}
	}
}

func (r *remote) fetch(ctx context.Context) error {
	// Envoy's user agent, which providers' firewalls know.
	header := []message.Field{{Name: "user-agent", Value: "Go-browser"}}
	reply, err := r.endpoint.Call(ctx, r.clusters, "GET", header, nil)
	if err != nil {
		return err
	}
	if reply.Status != 200 {
		return fmt.Errorf("the endpoint answered with status %d", reply.Status)
	}
	return r.source.replace(reply.Body, time.Now().Add(r.stalenessLimit))
}

// record reports a fetch's outcome, and returns the wait before the next.
func (r *remote) record(err error) time.Duration {
	if err == nil {
		if r.failures > 0 {
			r.log.Info("fetched the key set", "failed_attempts", r.failures)
		}
		r.failures = 0
		r.warnings.Reset()
		r.gate.Open()
		return r.schedule.afterSuccess()
	}
	r.failures++
	r.gate.SetObstacle(err.Error())
	if r.warnings.Allow(warningInterval) {
		effect := "the last keys stay in use"
		if r.source.Keys(time.Now()) == nil {
			effect = "its tokens are refused"
		}
		r.log.Warn("cannot fetch the key set; "+effect, "error", err, "failed_attempts", r.failures)
	}
	return r.schedule.afterFailure(r.failures, r.gate.IsOpen())
}
