package policy

import (
	"sync"
	"sync/atomic"
	"time"
)

// Grace is how long open connections outlast a missing policy or workload. A policy and
// the workload that lists it change in two updates, and the gap between them is no verdict.
const Grace = 5 * time.Second

// tracker has the open connections.
type tracker struct {
	rules *atomic.Pointer[ruleset]
	// cutting counts the rechecks under way.
	cutting sync.WaitGroup

	mu   sync.Mutex
	open map[*tracked]struct{}
	// graceEnds is zero unless knowledge is lacking, and timer then rechecks at that time.
	graceEnds time.Time
	timer     *time.Timer
	closed    bool
}

type tracked struct {
	facts facts
	cut   func(Verdict)
}

// Admit decides on a connection and, if it is allowed, watches it until release is called.
// No change can slip between the two. cut is called at most once, when it is no longer
// allowed, perhaps before Admit returns or while release runs. It may call release, but must
// not block. release is never nil.
func (e *Engine) Admit(conn Connection, cut func(Verdict)) (v Verdict, release func()) {
	t, c := &e.tracker, &tracked{factsOf(conn), cut}
	for {
		rules := e.rules.Load()
		if v = rules.judge(&c.facts); !v.Allowed {
			return v, func() {}
		}
		if t.add(c, rules) {
			return v, func() { t.remove(c) }
		}
	}
}

// add fails if the rules have changed. Any later change is followed by a recheck that finds c.
func (t *tracker) add(c *tracked, judgedBy *ruleset) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.rules.Load() != judgedBy {
		return false
	}
	if t.open == nil {
		t.open = make(map[*tracked]struct{})
	}
	t.open[c] = struct{}{}
	return true
}

func (t *tracker) remove(c *tracked) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.open, c)
}

func (t *tracker) recheck() {
	t.mu.Lock()
	if t.closed {
		t.mu.Unlock()
		return
	}
	t.cutting.Add(1)
	defer t.cutting.Done()
	rules := t.rules.Load()
	lenient := t.inGrace(rules.gap.provisional())
	var cuts []func()
	for c := range t.open {
		if v := rules.judge(&c.facts); !v.Allowed && (!lenient || !v.provisional()) {
			delete(t.open, c)
			cuts = append(cuts, func() { c.cut(v) })
		}
	}
	t.mu.Unlock()
	for _, cut := range cuts {
		cut()
	}
}

// inGrace starts or ends the grace period, and reports whether it lasts.
func (t *tracker) inGrace(lacking bool) bool {
	if !lacking && t.timer != nil {
		t.timer.Stop()
		t.timer, t.graceEnds = nil, time.Time{}
	} else if lacking && t.timer == nil {
		t.graceEnds = time.Now().Add(Grace)
		t.timer = time.AfterFunc(Grace, t.recheck)
	}
	return time.Now().Before(t.graceEnds)
}

func (t *tracker) close() {
	t.mu.Lock()
	t.closed = true
	t.inGrace(false)
	t.mu.Unlock()
	t.cutting.Wait()
}
