package xds

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/compile"
)

// ForeignType is a kind outside Envoy's API, which is sent under url and decoded as prototype,
// a nil pointer. Only the aggregated delta service carries it.
//
// Its resources stand or fall one by one: one that cannot be decoded reaches the consumer
// with [Resource.Err], and the consumer must apply every removal, whatever it rejects.
func ForeignType(url, noun string, prototype proto.Message) Type {
	const afterEnvoysKinds = 10
	return Type{prototype: prototype, noun: noun, rank: afterEnvoysKinds, foreignURL: url}
}

func (t Type) foreign() bool { return t.foreignURL != "" }

func (t Type) unpackForeign(packed *anypb.Any) (proto.Message, error) {
	msg := t.prototype.ProtoReflect().New().Interface()
	if packed.GetTypeUrl() != t.foreignURL {
		return msg, fmt.Errorf("its type is %q; send %s", packed.GetTypeUrl(), t.foreignURL)
	}
	if err := proto.Unmarshal(packed.GetValue(), msg); err != nil {
		proto.Reset(msg)
		return msg, fmt.Errorf("it is not a valid %s: %w", t.noun, err)
	}
	return msg, nil
}

// markDuplicates leaves one unusable resource for each name that is given twice.
func (t Type) markDuplicates(resp *response) {
	first := make(map[string]int, len(resp.resources))
	var distinct []Resource
	repeated := func(name string) bool {
		i, seen := first[name]
		if seen {
			distinct[i].Message, distinct[i].Err = t.prototype.ProtoReflect().New().Interface(), errors.New("it is given twice; send it once")
		}
		return seen
	}
	for _, resource := range resp.resources {
		if !repeated(resource.Name) {
			first[resource.Name] = len(distinct)
			distinct = append(distinct, resource)
		}
	}
	resp.resources, resp.removed = distinct, slices.DeleteFunc(resp.removed, repeated)
}

// foreignTypes has a lock of its own, since responses are decoded without the client's.
type foreignTypes struct {
	mu    sync.Mutex
	byURL map[string]Type
}

func (f *foreignTypes) add(kind Type) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.byURL == nil {
		f.byURL = make(map[string]Type)
	}
	f.byURL[kind.URL()] = kind
}

// find returns the zero Type for an unknown URL.
func (f *foreignTypes) find(url string) Type {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.byURL[url]
}

func (sub *Subscription) prepareForeign(s compile.Scope) {
	t, watch := sub.topic, sub.watch
	if _, file := sub.source.transport.(*fileTransport); file {
		// The other transports say so themselves.
		refuseDeltaOnly(s, watch.Type)
	}
	sub.source.client.foreign.add(watch.Type)
	switch {
	case watch.OnDemand && (!watch.Type.foreign() || !sub.wildcard()):
		s.Failf("subscribe to it by name", "this %s cannot be had on demand", watch.Type.noun)
	case t.feed.aggregated() && (t.askedBefore || len(t.subscriptions) > 0) && watch.OnDemand != (t.demand != nil):
		s.Failf("use one way for all, or restart", "a stream cannot carry each %s both on demand and unasked", watch.Type.noun)
	case watch.OnDemand && t.demand == nil:
		t.demand = newDemand()
	}
}
