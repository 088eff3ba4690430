package xds

import (
	"cmp"
	"maps"
	"slices"
)

// audience is the subscriptions of a topic, indexed so that a response for one of many costs
// no more than a response for the only one.
type audience struct {
	subscriptions subscriptionSet
	// wildcards are those that give no name. watched has the others under each name that they give.
	wildcards subscriptionSet
	watched   map[string][]*Subscription
	// attentive must see the next response even if it is about others. They are owed a removal
	// that they rejected, or have yet to learn that the server answers without them.
	attentive subscriptionSet
	// names are the keys of watched, sorted, or nil if they have changed.
	names []string
	// joined counts all that ever did.
	joined uint64
}

type subscriptionSet map[*Subscription]struct{}

func newAudience() audience {
	return audience{
		subscriptions: make(subscriptionSet), wildcards: make(subscriptionSet), attentive: make(subscriptionSet),
		watched: make(map[string][]*Subscription),
	}
}

func (a *audience) join(sub *Subscription) {
	a.joined++
	sub.seniority = a.joined
	a.subscriptions[sub], a.attentive[sub] = struct{}{}, struct{}{}
	if sub.wildcard() {
		a.wildcards[sub] = struct{}{}
	}
	for _, name := range sub.watch.Names {
		if !a.watches(name) {
			a.names = nil
		}
		a.watched[name] = append(a.watched[name], sub)
	}
}

func (a *audience) leave(sub *Subscription) {
	delete(a.subscriptions, sub)
	delete(a.wildcards, sub)
	delete(a.attentive, sub)
	for _, name := range sub.watch.Names {
		if a.watched[name] = slices.DeleteFunc(a.watched[name], func(other *Subscription) bool { return other == sub }); !a.watches(name) {
			delete(a.watched, name)
			a.names = nil
		}
	}
}

// attend says whether sub must see the next response, whatever that is about.
func (a *audience) attend(sub *Subscription, must bool) {
	if _, member := a.subscriptions[sub]; member && must {
		a.attentive[sub] = struct{}{}
	} else {
		delete(a.attentive, sub)
	}
}

func (a *audience) watches(name string) bool { return len(a.watched[name]) > 0 }

func (a *audience) hasWildcard() bool { return len(a.wildcards) > 0 }

// wanted returns names that are shared, and must not be changed.
func (a *audience) wanted() interest {
	if a.names == nil {
		a.names = slices.Sorted(maps.Keys(a.watched))
	}
	return interest{wildcard: a.hasWildcard(), names: a.names}
}

// everyone returns a copy, since a consumer may make and end subscriptions when it is called.
func (a *audience) everyone() []*Subscription {
	return oldestFirst(slices.Collect(maps.Keys(a.subscriptions)))
}

// addressees returns those that some news may mean anything to.
func (a *audience) addressees(n *news) []*Subscription {
	list := slices.AppendSeq(slices.Collect(maps.Keys(a.wildcards)), maps.Keys(a.attentive))
	// A map that has been large stays slow to range over, so it is not used again.
	a.attentive = make(subscriptionSet)
	for _, names := range []map[string]bool{n.mentioned, n.isRemoved, n.isLeftOut} {
		for name := range names {
			list = append(list, a.watched[name]...)
		}
	}
	return slices.Compact(oldestFirst(list))
}

func oldestFirst(list []*Subscription) []*Subscription {
	slices.SortFunc(list, func(a, b *Subscription) int { return cmp.Compare(a.seniority, b.seniority) })
	return list
}
