package discovery

import (
	"maps"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/due"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/tokenserver/access"
	"github.com/sendling/sendling/internal/tokenserver/catalog"
)

// maxNames bounds the names of one stream or call.
const maxNames = 1000

// subscriptions is the names that one caller asks for, and what it has of each.
type subscriptions struct {
	caller  *access.Caller
	empties empties
	byName  map[string]*subscription
	// changed is signalled when a granted secret changes.
	changed chan struct{}
}

type subscription struct {
	// verdict is nil until the name has been judged.
	verdict *access.Verdict
	// entry is nil unless the name is granted, and could be opened.
	entry   *catalog.Entry
	release func()

	held holding
	// sent is the last value that was sent, or nil if the next one must be, whatever it is.
	sent *source.Value
	// timed is when the first time to live that the client has not answered was sent.
	timed time.Time
	// correcting is true if sent is to go once more, with a new time to live.
	correcting bool
	// answered is true once the client has been told anything of this name.
	answered bool
}

// update is one resource of a response.
type update struct {
	name, version string
	packed        *anypb.Any
	// expires is the end of a token that has one.
	expires time.Time
}

func newSubscriptions(caller *access.Caller, empties empties) *subscriptions {
	return &subscriptions{caller: caller, empties: empties, byName: make(map[string]*subscription), changed: make(chan struct{}, 1)}
}

// add has a name that is there already sent again. The wildcard is no name, and yields nothing.
func (all *subscriptions) add(name string, held holding) error {
	switch sub := all.byName[name]; {
	case name == "*":
	case sub != nil:
		sub.sent, sub.answered = nil, false
	case len(name) > access.MaxNameLength:
		return status.Errorf(codes.InvalidArgument, "a secret's name can have at most %d bytes", access.MaxNameLength)
	case len(all.byName) == maxNames:
		return status.Errorf(codes.ResourceExhausted, "at most %d secrets can be asked for at once", maxNames)
	default:
		all.byName[name] = &subscription{held: held, release: func() {}}
	}
	return nil
}

func (all *subscriptions) remove(name string) {
	if sub := all.byName[name]; sub != nil {
		sub.release()
		delete(all.byName, name)
	}
}

func (all *subscriptions) close() {
	for name := range all.byName {
		all.remove(name)
	}
}

func (all *subscriptions) names() []string { return slices.Sorted(maps.Keys(all.byName)) }

// authorise judges every name, or just the new ones, and records each verdict that is news.
// It tries again to open what it could not before.
func (all *subscriptions) authorise(every bool) {
	for _, name := range all.names() {
		sub := all.byName[name]
		if sub.verdict != nil && !every && !sub.unopened() {
			continue
		}
		verdict := all.caller.Judge(name)
		if sub.verdict == nil || sub.verdict.Granted != verdict.Granted {
			all.caller.Record(verdict)
		}
		failedBefore := sub.unopened()
		if err := all.follow(sub, verdict); err != nil && !failedBefore && !all.caller.IsSuperseded() {
			all.caller.Refuse(verdict, err.Error())
		}
	}
}

func (sub *subscription) unopened() bool {
	return sub.verdict != nil && sub.verdict.Granted && sub.entry == nil
}

func (all *subscriptions) follow(sub *subscription, verdict access.Verdict) error {
	// The old is let go last, so that a watch that both need carries on.
	defer sub.release()
	sub.verdict, sub.entry, sub.release = &verdict, nil, func() {}
	if !verdict.Granted {
		return nil
	}
	entry, release, err := all.caller.Open(verdict)
	if err != nil {
		return err
	}
	stop := entry.Wake(all.changed)
	sub.entry, sub.release = entry, func() { stop(); release() }
	return nil
}

// values returns the values that the client lacks, which then count as sent.
func (all *subscriptions) values() (updates []update) {
	for _, name := range all.names() {
		sub := all.byName[name]
		if sub.entry == nil || sub.holdsOtherKind() {
			continue
		}
		edition := sub.entry.Edition()
		if edition == nil || edition.Value == sub.sent && !sub.correcting {
			continue
		}
		isCorrection := edition.Value == sub.sent
		sub.correcting = false
		sub.sent, sub.answered, sub.held = edition.Value, true, holding{sub.entry.Kind(), edition.Expires()}
		u := update{name: name, version: sub.held.version(edition.ID), packed: edition.Packed}
		if sub.held.kind == source.Text {
			u.expires = sub.held.expires
		}
		if !u.expires.IsZero() && !isCorrection && sub.timed.IsZero() {
			sub.timed = time.Now()
		}
		updates = append(updates, u)
	}
	return updates
}

// acknowledge takes the answer to all that was sent. A client that was slow to read a time to
// live has made it longer, and so gets it once more if it kept one.
func (all *subscriptions) acknowledge(keptTTL bool) {
	for _, sub := range all.byName {
		sub.correcting = keptTTL && !sub.timed.IsZero() && time.Since(sub.timed) >= lateAnswer
		sub.timed = time.Time{}
	}
}

// holdsOtherKind is true if the name has changed its meaning while the client was away.
func (sub *subscription) holdsOtherKind() bool {
	return sub.held.kind != "" && sub.held.kind != sub.entry.Kind()
}

// withdrawals empties whatever of these kinds the client holds and may not keep.
func (all *subscriptions) withdrawals(kinds ...source.Kind) (updates []update) {
	for name, sub := range all.byName {
		if slices.Contains(kinds, sub.held.kind) && sub.mustGiveUp() {
			updates = append(updates, update{name: name, version: emptyVersion, packed: all.empties.of(sub.held.kind, name)})
			sub.held, sub.sent, sub.answered, sub.timed = holding{}, nil, true, time.Time{}
		}
	}
	slices.SortFunc(updates, func(a, b update) int { return strings.Compare(a.name, b.name) })
	return updates
}

// mustGiveUp lets a client keep what it got before a restart, while the source cannot yet say better.
func (sub *subscription) mustGiveUp() bool {
	if sub.entry == nil {
		return sub.verdict != nil && !sub.verdict.Granted
	}
	if sub.holdsOtherKind() {
		return true
	}
	if _, ok := sub.entry.Load(); ok {
		return false
	}
	state := sub.entry.Status()
	return state.Withdrawn() || !state.Held && !sub.held.expires.IsZero() && time.Until(sub.held.expires) <= 0
}

// nextExpiry returns the first end, still to come, of anything that the client holds.
func (all *subscriptions) nextExpiry(after time.Time) (next time.Time) {
	for _, sub := range all.byName {
		if sub.held.expires.After(after) {
			next = due.Earlier(next, sub.held.expires)
		}
	}
	return next
}

// refusals returns the refused names of which the client has not been told, which then count as told.
func (all *subscriptions) refusals() (names []string) {
	for name, sub := range all.byName {
		if sub.verdict != nil && !sub.verdict.Granted && !sub.answered && sub.held.kind == "" {
			names, sub.answered = append(names, name), true
		}
	}
	slices.Sort(names)
	return names
}

// pending reports whether a granted secret's source has yet to answer.
func (sub *subscription) pending() bool { return sub.entry != nil && sub.entry.Status().Pending }

func (all *subscriptions) any(holds func(*subscription) bool) bool {
	for _, sub := range all.byName {
		if holds(sub) {
			return true
		}
	}
	return false
}
