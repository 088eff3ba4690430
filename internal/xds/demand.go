package xds

import (
	"maps"
	"slices"
	"sync"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/protobuf/proto"
)

// Demand asks the server for a name, afresh if it was asked for before. The answer is an
// update that has it as a resource's name or alias, or among the removed. It is only for
// a watch on demand, and may be called with or without the lock.
func (sub *Subscription) Demand(name string) { sub.topic.setDemand(name, true) }

// Forget undoes Demand. The resources that came of it stay, and are kept up to date by a
// server that, like istiod, subscribes a client to all that it sends.
func (sub *Subscription) Forget(name string) { sub.topic.setDemand(name, false) }

// demand is the names that a topic asks for. Its lock is its own, so that a connection
// that looks something up does not wait for configuration to compile.
type demand struct {
	mu sync.Mutex
	// sent has what the server takes us to want, and dirty what it is yet to hear about.
	wanted, sent, dirty map[string]bool
}

func newDemand() *demand {
	return &demand{wanted: make(map[string]bool), sent: make(map[string]bool), dirty: make(map[string]bool)}
}

func (t *topic) setDemand(name string, wanted bool) {
	d := t.demand
	d.mu.Lock()
	if wanted {
		d.wanted[name] = true
	} else {
		delete(d.wanted, name)
	}
	if wanted || d.sent[name] {
		d.dirty[name] = true
	} else {
		delete(d.dirty, name)
	}
	d.mu.Unlock()
	t.feed.signal()
}

// vanished gives up a removed resource that came under another name. istiod would keep us
// subscribed to it, and so not answer if it were demanded.
func (d *demand) vanished(name string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.wanted[name] {
		d.sent[name], d.dirty[name] = true, true
	}
}

func (d *demand) pending() bool {
	if d == nil {
		return false
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return len(d.dirty) > 0
}

func (d *demand) requests(t *topic, node func() *corev3.Node) (requests []proto.Message) {
	d.mu.Lock()
	defer d.mu.Unlock()
	defer clear(d.dirty)
	if !t.talk.opened {
		t.talk.ask(interest{wildcard: true})
		d.sent = maps.Clone(d.wanted)
		// An empty first request would ask for everything, so the wildcard is taken and given up at once.
		return []proto.Message{&discoveryv3.DeltaDiscoveryRequest{
			Node: node(), TypeUrl: t.kind.URL(), InitialResourceVersions: heldVersions(t),
			ResourceNamesSubscribe:   append([]string{wildcardName}, slices.Sorted(maps.Keys(d.wanted))...),
			ResourceNamesUnsubscribe: []string{wildcardName},
		}}
	}
	var added, dropped []string
	for _, name := range slices.Sorted(maps.Keys(d.dirty)) {
		// What is held would go stale without its subscription.
		if d.sent[name] && (d.wanted[name] || t.held[name] == nil) {
			dropped = append(dropped, name)
		}
		if delete(d.sent, name); d.wanted[name] {
			added, d.sent[name] = append(added, name), true
		}
	}
	// Two requests, since a name in both lists of one would end up dropped.
	if len(dropped) > 0 {
		requests = append(requests, &discoveryv3.DeltaDiscoveryRequest{Node: node(), TypeUrl: t.kind.URL(), ResourceNamesUnsubscribe: dropped})
	}
	if len(added) > 0 {
		requests = append(requests, &discoveryv3.DeltaDiscoveryRequest{Node: node(), TypeUrl: t.kind.URL(), ResourceNamesSubscribe: added})
	}
	return requests
}
