package secret

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/warmup"
)

// readiness keeps the gates of one secret in step. Its users may each wait a different
// time, so there is a gate for each limit.
type readiness struct {
	subject string

	mu            sync.Mutex
	gates         map[time.Duration]*warmup.Gate
	held, settled bool
	obstacle      string
	// users counts the resources that wait, by name. It and causes are told once the secret is overdue.
	users   map[string]int
	causes  []string
	overdue bool
}

// gate returns the gate for a limit, and whether it is new and still waiting.
func (r *readiness) gate(limit time.Duration) (gate *warmup.Gate, needsTimer bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if gate := r.gates[limit]; gate != nil {
		return gate, false
	}
	if r.gates == nil {
		r.gates = make(map[time.Duration]*warmup.Gate)
	}
	r.gates[limit] = warmup.NewCredentialGate(r.subject)
	r.sync()
	return r.gates[limit], !r.settled
}

func (r *readiness) open() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.held, r.settled, r.users, r.causes = true, true, nil, nil
	r.sync()
}

// stall says why the wait goes on.
func (r *readiness) stall(why string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.obstacle = why
	r.sync()
}

// giveUp ends the wait, since an answer came and was of no use.
func (r *readiness) giveUp(why string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.obstacle, r.settled = why, true
	r.sync()
}

// addUser lists s's resource among those that wait, until it is released.
func (r *readiness) addUser(s compile.Scope) {
	if name := s.Subject(); name != "" && r.countUser(name, 1) {
		s.OnRelease(func() { r.countUser(name, -1) })
	}
}

func (r *readiness) countUser(name string, change int) (waiting bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.held {
		return false
	}
	if r.users == nil {
		r.users = make(map[string]int)
	}
	before := len(r.users)
	if r.users[name] += change; r.users[name] == 0 {
		delete(r.users, name)
	}
	if r.overdue && len(r.users) != before {
		r.sync()
	}
	return true
}

func (r *readiness) markOverdue(causes []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.overdue, r.causes = true, causes
	r.sync()
}

func (r *readiness) isHeld() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.held
}

// state says why there is no first value, and whether an answer is still awaited.
func (r *readiness) state() (why string, pending bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.describe(), !r.settled
}

func (r *readiness) describe() string {
	if !r.overdue || r.held {
		return r.obstacle
	}
	return describeAbsence(r.obstacle, slices.Sorted(maps.Keys(r.users)), r.causes)
}

func (r *readiness) sync() {
	why := r.describe()
	for _, gate := range r.gates {
		if r.held {
			gate.Open()
			continue
		}
		if why != "" {
			gate.SetObstacle(why)
		}
		if r.settled {
			gate.GiveUp()
		}
	}
}
