package xds

import (
	"errors"
	"fmt"
	"maps"
	"slices"
)

// errNotSent is the obstacle of a consumer whose server answers with other resources, or none.
var errNotSent = errors.New("the server's answer does not include it; check the name, and that this node may have it")

// sees returns what is held under a name that the subscription watches, or nil.
func (sub *Subscription) sees(name string) *holding {
	h := sub.topic.held[name]
	if h == nil || h.expired || h.leftOut && sub.wildcard() {
		return nil
	}
	return h
}

// scope returns the names that the subscription may see now.
func (sub *Subscription) scope() []string {
	if sub.wildcard() {
		return slices.Sorted(maps.Keys(sub.topic.held))
	}
	return sub.watch.Names
}

// gone returns what the consumer may hold and should not. A removal that it rejected is
// thus offered again, although a delta server says it only once.
func (sub *Subscription) gone() []string {
	var names []string
	for name := range sub.offered {
		if sub.sees(name) == nil {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// goneWith is gone after some news. For a delta response it looks at no more than that
// mentions, so that a small update of many resources stays cheap.
func (sub *Subscription) goneWith(n *news) []string {
	if !n.incremental || sub.behind {
		return sub.gone()
	}
	var names []string
	for name := range n.isRemoved {
		if sub.offered[name] || sub.watch.OnDemand {
			names = append(names, name)
		}
	}
	if sub.watch.OnDemand {
		for name := range n.mentioned {
			// A resource without a body is a miss too.
			if sub.topic.held[name] == nil {
				names = append(names, name)
			}
		}
	}
	slices.Sort(names)
	return names
}

// updateFor returns the subscription's part of the news, and whether it has one.
func (sub *Subscription) updateFor(n *news) (update Update, concerned bool) {
	update = Update{Version: n.version, Removed: sub.goneWith(n)}
	changed := n.changed
	if !sub.wildcard() {
		changed = nil
		for _, name := range sub.watch.Names {
			if n.isChanged[name] {
				changed = append(changed, name)
			} else if n.isRemoved[name] && !sub.offered[name] {
				update.Removed = append(update.Removed, name)
			}
		}
	}
	if len(changed)+len(update.Removed) == 0 && (!sub.wildcard() || !n.forAll) {
		return update, false
	}
	if !sub.caughtUp {
		changed = slices.Concat(changed, slices.DeleteFunc(slices.Clone(sub.scope()), func(name string) bool { return n.isChanged[name] }))
	}
	for _, name := range changed {
		if h := sub.sees(name); h != nil {
			update.Changed = append(update.Changed, *h.latest)
		}
	}
	return update, true
}

// catchUp gives a new consumer what the server will not send again. It goes the way that
// the others went: first what was accepted, and then whatever was rejected since.
func (sub *Subscription) catchUp() {
	if sub.caughtUp {
		return
	}
	t := sub.topic
	good, disputed := Update{Version: t.latestVersion}, Update{Version: t.latestVersion}
	for _, name := range sub.scope() {
		h := sub.sees(name)
		if h != nil && h.good != nil {
			good.Changed = append(good.Changed, *h.good)
		}
		if h != nil && !h.confirmed() {
			disputed.Changed, good.Version = append(disputed.Changed, *h.latest), t.version
		}
	}
	if len(good.Changed) > 0 || len(disputed.Changed) == 0 && sub.wildcard() && t.whole {
		_ = sub.deliver(good) // A rejection is recorded, and no response is waiting for it.
	}
	if len(disputed.Changed) > 0 && !sub.ended() {
		_ = sub.deliver(disputed)
	}
}

// apply calls the consumer, and keeps track of what it may hold.
func (sub *Subscription) apply(update Update) error {
	for _, resource := range update.Changed {
		sub.offered[resource.Name] = true
	}
	err := sub.watch.Consumer.Apply(update)
	sub.behind = err != nil && !sub.watch.Type.foreign()
	sub.topic.attend(sub, sub.behind)
	if !sub.behind {
		for _, name := range update.Removed {
			delete(sub.offered, name)
		}
	}
	return err
}

// deliver returns the consumer's reason to reject the update.
func (sub *Subscription) deliver(update Update) error {
	sub.caughtUp = true
	sub.stopWaiting()
	if err := sub.apply(update); err != nil {
		sub.reject(update.Version, err)
		return err
	}
	sub.countOutcome(sub.stats.successes)
	sub.outcome, sub.lastComplaint = outcome{accepted: true, version: update.Version, round: sub.topic.round.number}, ""
	if sub.started() {
		sub.stats.showVersion(update.Version)
	}
	if sub.wildcard() || len(update.Changed) > 0 {
		sub.gate.Open()
	} else {
		sub.gate.SetObstacle(sub.source.String() + " says that it does not exist")
		sub.gate.GiveUp()
	}
	sub.post()
	return nil
}

// passOver deals with a response that had nothing new for the consumer.
func (sub *Subscription) passOver(n *news) {
	if sub.ended() {
		return
	}
	mentioned := sub.wildcard() || slices.ContainsFunc(sub.watch.Names, func(name string) bool { return n.mentioned[name] })
	// On the aggregated stream, most responses are meant for others.
	alone := !sub.topic.feed.aggregated()
	if mentioned || alone {
		sub.countOutcome(sub.stats.successes)
	}
	if !mentioned && (alone || !sub.caughtUp) {
		sub.stall(errNotSent)
	}
	if !mentioned && alone && len(sub.offered) > 0 && !n.incremental {
		// Whoever deleted it on the server may believe that it is revoked.
		sub.complain("the server's answer leaves out a resource, which does not remove it; what was last accepted stays in use", errNotSent)
	}
	sub.topic.attend(sub, sub.behind)
}

// expire removes the resources whose time to live has ended.
func (sub *Subscription) expire() {
	names := sub.gone()
	if len(names) == 0 || sub.ended() {
		return
	}
	log := sub.source.client.opts.Log.With(sub.logAttrs()...)
	log.Info("time to live ended", "resources", names)
	if err := sub.apply(Update{Version: sub.versionAt(sub.topic.round), Removed: names, Expired: true}); err != nil {
		log.Warn("cannot remove resources whose time to live ended", "error", err.Error())
	}
}

func (sub *Subscription) reject(version string, err error) {
	if sub.ended() {
		return
	}
	sub.countOutcome(sub.stats.rejections)
	sub.version, sub.rejection = sub.versionAt(sub.topic.round), &Rejection{Version: version, Err: err}
	if sub.started() {
		// Before that, it is a problem of the configuration that names the source.
		sub.complain("update rejected; what was last accepted stays in use", err, "version", version)
	}
	if observer, ok := sub.watch.Consumer.(Observer); ok {
		observer.Rejected(version, err)
	}
	sub.gate.SetObstacle(fmt.Sprintf("the update from %s was rejected: %v", sub.source, err))
	sub.gate.GiveUp()
	sub.post()
}

func (sub *Subscription) stall(err error) {
	sub.gate.SetObstacle(fmt.Sprintf("%s: %v", sub.source, err))
	if observer, ok := sub.watch.Consumer.(Observer); ok && !sub.ended() {
		observer.Stalled(err)
	}
}

func (sub *Subscription) complain(text string, err error, attrs ...any) {
	log := sub.source.client.opts.Log.Warn
	complaint := fmt.Sprint(text, err, attrs)
	if complaint == sub.lastComplaint {
		log = sub.source.client.opts.Log.Debug
	}
	sub.lastComplaint = complaint
	log(text, slices.Concat(sub.logAttrs(), attrs, []any{"error", err.Error()})...)
}
