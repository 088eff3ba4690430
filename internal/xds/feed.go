package xds

import (
	"cmp"
	"context"
	"slices"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/filewatch"
)

// transport is one way of getting resources.
type transport interface {
	// String says where they come from.
	String() string
	// prepare does for a subscription's topic what can be done while compiling, and reports
	// at s, the ConfigSource's position, why the transport cannot serve it.
	prepare(s compile.Scope, t *topic)
	// run serves f until ctx ends. It is called without the lock.
	run(ctx context.Context, f *feed)
}

// feed is a transport at work: a stream that is kept open, a poller or a followed file.
type feed struct {
	client    *Client
	transport transport
	// topics are in the order of their ranks. Only the aggregated feed has more than one.
	topics []*topic
	// wake tells the transport that a topic may have something to ask.
	wake chan struct{}
	stop context.CancelFunc
	// file is what a followed file held when it was first read.
	file *filewatch.Snapshot

	connected bool
	obstacle  string
}

func (c *Client) newFeed(transport transport) *feed {
	return &feed{client: c, transport: transport, wake: make(chan struct{}, 1), obstacle: "no answer yet"}
}

func (f *feed) aggregated() bool { return f == f.client.ads }

func (f *feed) running() bool { return f.stop != nil }

// find returns the topic of a type, or nil.
func (f *feed) find(kind Type) *topic {
	for _, t := range f.topics {
		if t.kind == kind {
			return t
		}
	}
	return nil
}

func (f *feed) topic(kind Type) *topic {
	t := f.find(kind)
	if t == nil {
		t = newTopic(f, kind)
		f.topics = append(slices.Clone(f.topics), t)
		slices.SortFunc(f.topics, func(a, b *topic) int { return cmp.Compare(a.kind.rank, b.kind.rank) })
	}
	return t
}

// nudge has the transport look at the topics, and starts it if need be. It cannot look
// before the lock is free, which is what makes one request of many changes.
func (f *feed) nudge() {
	if !f.running() {
		var ctx context.Context
		ctx, f.stop = context.WithCancel(f.client.ctx)
		f.client.tasks.Spawn(ctx, func(ctx context.Context) { f.transport.run(ctx, f) })
	}
	f.signal()
}

// signal wakes a transport that runs. It needs no lock.
func (f *feed) signal() {
	select {
	case f.wake <- struct{}{}:
	default:
	}
}

// subscriptions returns a copy, since a consumer may make and end others when it is called.
func (f *feed) subscriptions() []*Subscription {
	var all []*Subscription
	for _, t := range f.topics {
		all = append(all, t.everyone()...)
	}
	return all
}

// secrets names those that the feed exists to bring. The caller does not hold the lock.
func (f *feed) secrets() (names []string) {
	f.client.Update(func() {
		if t := f.find(SecretType()); t != nil && !f.aggregated() {
			names = t.wanted().names
		}
	})
	return names
}

func (f *feed) countAttempt() {
	for _, sub := range f.subscriptions() {
		sub.stats.attempts.Inc()
	}
}

// reach records that the source answers.
func (f *feed) reach() {
	if f.connected {
		return
	}
	f.connected, f.obstacle = true, ""
	for _, sub := range f.subscriptions() {
		sub.post()
	}
}

// fail records why the source does not answer. What it gave stays in use.
func (f *feed) fail(err error) {
	log := f.client.opts.Log.Warn
	if f.obstacle == err.Error() {
		log = f.client.opts.Log.Debug
	}
	attrs := []any{"source", f.transport.String(), "error", err.Error()}
	if !f.aggregated() {
		attrs = append(f.topics[0].everyone()[0].logAttrs(), "error", err.Error())
	}
	log("cannot get updates; what was last accepted stays in use", attrs...)
	f.connected, f.obstacle = false, err.Error()
	for _, sub := range f.subscriptions() {
		sub.stats.failures.Inc()
		sub.stall(err)
		sub.topic.attend(sub, !sub.caughtUp || sub.behind)
		sub.post()
	}
}
