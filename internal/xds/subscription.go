package xds

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/warmup"
)

// Consumer takes the updates of a subscription, under the lock for configuration.
type Consumer interface {
	// Apply may apply the good part of an update that it rejects. The error is sent to
	// the server, so it must quote no secret.
	Apply(Update) error
}

// Observer is a [Consumer] that wants to know why updates do not arrive.
type Observer interface {
	// Rejected follows every rejection, whether by Apply or before it.
	Rejected(version string, err error)
	// Stalled says why no update is coming for now. What was applied stays good.
	Stalled(err error)
}

// Watch says what to subscribe to, and for whom.
type Watch struct {
	Type Type
	// Names is empty for a wildcard.
	Names []string
	// OnDemand starts with no resources, and takes whatever the server sends for the names
	// given to [Subscription.Demand]. It needs a [ForeignType], and no Names.
	OnDemand bool
	Consumer Consumer
	// Stats gets update_attempt, update_success and their like.
	Stats stats.Scope
	// Fresh is how long to wait for the server to send something newer, before the
	// consumer is given what the stream already holds.
	Fresh time.Duration
}

// Subscription is a standing request for some resources of one type.
type Subscription struct {
	watch  Watch
	source *Source
	topic  *topic
	gate   *warmup.Gate
	stats  watchStats

	released bool
	// waits end with the first update.
	waits []waiter
	// seniority orders the subscriptions of a topic.
	seniority uint64
	// place is on the client's board, from the start.
	place uint64

	// caughtUp is true once the consumer has been offered all that is held for it.
	caughtUp bool
	// offered has the names that the consumer may hold: it was given them, and has not accepted their removal.
	offered map[string]bool
	// behind is true while a removal that the consumer rejected is outstanding.
	behind bool

	outcome
	// lastComplaint keeps a rejection that repeats out of the log.
	lastComplaint string
}

// Subscribe returns a subscription that lasts from the start of s, the ConfigSource's
// position, to its release. A file is read and applied at once, though.
func (src *Source) Subscribe(s compile.Scope, watch Watch) *Subscription {
	watch.Names = slices.Compact(slices.Sorted(slices.Values(watch.Names)))
	sub := &Subscription{
		watch: watch, source: src, gate: warmup.NewGate(watch.subject()),
		stats: newWatchStats(watch.Stats), offered: make(map[string]bool),
	}
	sub.gate.SetObstacle("no answer yet from " + src.String())
	if slices.Contains(watch.Names, wildcardName) {
		s.Failf("give it another name", "a %s cannot be named %q, which asks the server for all of them", watch.Type.noun, wildcardName)
	}
	if src.shared != nil {
		sub.topic = src.shared.topic(watch.Type)
	} else {
		sub.topic = src.client.newFeed(src.transport).topic(watch.Type)
		sub.topic.add(sub)
	}
	if watch.Type.foreign() || watch.OnDemand {
		sub.prepareForeign(s)
	}
	src.transport.prepare(s, sub.topic)
	s.OnStart(sub.start)
	s.OnRelease(sub.release)
	return sub
}

// subject names what is watched, as in `route configuration "main"`.
func (w Watch) subject() string {
	if len(w.Names) == 0 {
		return w.Type.noun + "s"
	}
	return w.Type.noun + " " + strings.Trim(fmt.Sprintf("%q", w.Names), "[]")
}

// Gate is opened by the first update that is accepted. It is given up at a rejection, at
// word that the resource does not exist, and at the source's fetch timeout.
func (sub *Subscription) Gate() *warmup.Gate { return sub.gate }

func (sub *Subscription) wildcard() bool { return len(sub.watch.Names) == 0 }

func (sub *Subscription) started() bool { return sub.place != 0 }

func (sub *Subscription) ended() bool { return sub.released || sub.source.client.ctx.Err() != nil }

func (sub *Subscription) start() error {
	if sub.started() {
		return nil
	}
	client, t := sub.source.client, sub.topic
	sub.place = client.board.newPlace()
	if t.feed.aggregated() {
		t.add(sub)
		// Some servers wait to be asked again, as Envoy does for a cluster that has changed.
		t.talk.repeat = t.talk.repeat || sub.watch.Fresh > 0
		sub.stats.attempts.Inc()
	}
	t.feed.nudge()
	sub.post()
	if sub.accepted {
		sub.stats.showVersion(sub.versionAt(t.round))
	}
	if sub.watch.Fresh > 0 {
		sub.await(sub.watch.Fresh, sub.catchUp)
	} else {
		sub.catchUp()
	}
	if limit := sub.source.FetchTimeout; limit > 0 && !sub.gate.IsSettled() {
		sub.await(limit, sub.timeOut)
	}
	return nil
}

// await calls after some time, unless an update or the subscription's end comes first.
func (sub *Subscription) await(length time.Duration, call func()) {
	if !sub.caughtUp && !sub.released {
		sub.waits = append(sub.waits, sub.source.client.await(length, call))
	}
}

func (sub *Subscription) stopWaiting() {
	for _, w := range sub.waits {
		w.leave()
	}
	sub.waits = nil
}

func (sub *Subscription) timeOut() {
	if sub.catchUp(); sub.gate.IsSettled() {
		return
	}
	sub.stats.timeouts.Inc()
	sub.source.client.opts.Log.Warn("nothing came within initial_fetch_timeout; going on without it",
		"waited", sub.source.FetchTimeout, "state", sub.gate.String())
	sub.gate.GiveUp()
}

func (sub *Subscription) release() {
	sub.released = true
	sub.stopWaiting()
	if sub.started() {
		sub.source.client.board.remove(sub.place)
	}
	switch t := sub.topic; {
	case !t.feed.aggregated():
		t.remove(sub)
		t.stopExpiry()
		if t.feed.running() {
			t.feed.stop()
		}
	case sub.started():
		t.remove(sub)
		t.feed.nudge()
	}
}

func (sub *Subscription) post() {
	if !sub.started() || sub.ended() {
		return
	}
	f := sub.topic.feed
	f.client.board.post(sub.place, posting{sub: sub, outcome: sub.outcome, incremental: sub.topic.incremental, connected: f.connected, obstacle: f.obstacle})
}

func (sub *Subscription) logAttrs() []any {
	return []any{"type", string(sub.watch.Type.prototype.ProtoReflect().Descriptor().Name()), "names", sub.watch.Names, "source", sub.source.String()}
}
