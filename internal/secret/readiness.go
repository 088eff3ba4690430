package secret

import (
	"sync"
	"time"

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
	r.held, r.settled = true, true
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

func (r *readiness) sync() {
	for _, gate := range r.gates {
		if r.held {
			gate.Open()
			continue
		}
		if r.obstacle != "" {
			gate.SetObstacle(r.obstacle)
		}
		if r.settled {
			gate.GiveUp()
		}
	}
}
