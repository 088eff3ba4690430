package controlplane

import (
	"context"
	"math/rand/v2"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/sendling/sendling/internal/compile"
)

const (
	// For eagerTime after a credential changes, attempts are at most eagerDelay apart: a
	// server that is restarted to accept a new token may be back only after the token has come.
	eagerTime  = 20 * time.Second
	eagerDelay = 500 * time.Millisecond
	// acceptanceTime is how long a call must stand to count as accepted without an answer.
	// A server sends nothing to a client that is up to date.
	acceptanceTime = 5 * time.Second
)

// Session paces the attempts of one stream or poller. Its methods may be called from any goroutine.
type Session struct {
	service *Service
	// supplies names the secrets that its attempts are to bring.
	supplies []string

	mu sync.Mutex
	// unfollow is nil until the first attempt.
	unfollow context.CancelFunc
	own      []compile.Credential
	// watched are the credentials of the latest attempt.
	watched []watched
	// unanswered is true from Begin until the attempt's outcome is known.
	unanswered bool
	// acceptance is nil unless an unanswered attempt has been sent.
	acceptance *time.Timer
	// sent is closed when acceptance is set.
	sent       chan struct{}
	failures   int
	eagerUntil time.Time
	lockout    *lockout
	closed     bool
}

// watched is a credential, and the sign that it is no longer what an attempt began with.
type watched struct {
	compile.Credential
	changed <-chan struct{}
}

// Session returns a session, which holds nothing before its first attempt. If it is to
// bring secrets, it does not back off while another session is waiting for one of them.
func (s *Service) Session(secrets ...string) *Session { return &Session{service: s, supplies: secrets} }

// Begin is called before each attempt, so that a credential that changes during it is noticed.
// sent is closed if an unanswered gRPC call gets a connection.
func (s *Session) Begin() (sent <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil
	}
	if s.unfollow == nil {
		s.open()
	}
	credentials := s.credentials()
	next := make([]watched, len(credentials))
	for i, c := range credentials {
		next[i] = watched{c, c.Changed()}
	}
	s.noteChanges()
	s.endAttempt()
	s.watched, s.unanswered, s.sent = next, true, make(chan struct{})
	s.demand()
	return s.sent
}

// demand asks for the credentials that are missing or, in a lock-out, for all of them.
func (s *Session) demand() {
	var names []string
	for _, w := range s.watched {
		if s.lockout != nil || !w.State().Held {
			names = append(names, w.Name())
		}
	}
	s.service.dialer.demands.set(s, names)
}

func (s *Session) credentials() []compile.Credential {
	if s.service.cluster == "" {
		return s.own
	}
	return slices.Concat(s.service.dialer.opts.Clusters.Credentials(s.service.cluster), s.own)
}

func (s *Session) open() {
	service := s.service
	ctx, cancel := context.WithCancel(service.dialer.ctx)
	s.unfollow = cancel
	for _, c := range service.own {
		s.own = append(s.own, service.dialer.follow(ctx, c))
	}
	service.mu.Lock()
	defer service.mu.Unlock()
	service.sessions[s] = true
}

// noteChanges starts the back-off afresh if a watched credential has changed, and reports whether one has.
func (s *Session) noteChanges() (changed bool) {
	for _, w := range s.watched {
		select {
		case <-w.changed:
			changed, s.failures = true, 0
			if until := w.State().Since.Add(eagerTime); until.After(s.eagerUntil) {
				s.eagerUntil = until
			}
		default:
		}
	}
	return changed
}

// Answered is called when the server has sent something. It ends a lock-out, and resets the back-off.
func (s *Session) Answered() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.accepted()
}

func (s *Session) accepted() {
	s.endAttempt()
	s.failures = 0
	s.service.dialer.lockouts.recover(s.lockout)
	s.service.dialer.demands.set(s, nil)
	s.lockout = nil
}

func (s *Session) callSent() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.unanswered || s.acceptance != nil {
		return
	}
	var timer *time.Timer
	timer = time.AfterFunc(acceptanceTime, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.acceptance == timer {
			s.accepted()
		}
	})
	s.acceptance = timer
	close(s.sent)
}

func (s *Session) endAttempt() {
	if s.acceptance != nil {
		s.acceptance.Stop()
	}
	s.unanswered, s.acceptance = false, nil
}

// Retry is called with the error that ended an attempt, which it may find wrapped. It
// records a lock-out if err is one, and waits until the back-off is over or a credential
// changes. If ctx ends first, it returns the cause.
func (s *Session) Retry(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	delay, credentials := s.failed(err)
	for start := time.Now(); ; {
		wanted, raised := s.service.dialer.demands.check(s, s.service.dialer.opts.Clusters)
		if wanted {
			delay = min(delay, s.eagerWait())
		}
		cases := []reflect.SelectCase{receiving(raised), receiving(ctx.Done()), receiving(time.After(delay - time.Since(start)))}
		for _, w := range credentials {
			cases = append(cases, receiving(w.changed))
		}
		if chosen, _, _ := reflect.Select(cases); chosen > 0 {
			return context.Cause(ctx)
		}
	}
}

func (s *Session) eagerWait() time.Duration {
	return min(s.service.backOff.Max, eagerDelay/2+rand.N(eagerDelay/2))
}

func receiving[T any](from <-chan T) reflect.SelectCase {
	return reflect.SelectCase{Dir: reflect.SelectRecv, Chan: reflect.ValueOf(from)}
}

// failed returns how long to wait, and what may end the wait sooner.
func (s *Session) failed(err error) (time.Duration, []watched) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.endAttempt()
	// The cluster itself may have come, or been replaced, during the attempt.
	same := slices.EqualFunc(s.watched, s.credentials(), func(w watched, c compile.Credential) bool { return w.Credential == c })
	if s.noteChanges() || !same {
		// Whatever the server thought of the old credential is of no interest now.
		return 0, nil
	}
	if found := diagnose(s.service.name, err, s.watched); found != nil && !s.closed {
		s.lockout = s.service.dialer.lockouts.replace(s.lockout, found)
		s.demand()
	}
	if time.Now().Before(s.eagerUntil) {
		return s.eagerWait(), s.watched
	}
	s.failures++
	return s.service.backOff.Delay(s.failures), s.watched
}

// Close withdraws the session's lock-out, and stops watching its files.
func (s *Session) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.endAttempt()
	s.service.dialer.lockouts.withdraw(s.lockout)
	s.service.dialer.demands.set(s, nil)
	s.lockout, s.closed = nil, true
	if s.unfollow != nil {
		s.unfollow()
	}
	s.service.mu.Lock()
	defer s.service.mu.Unlock()
	delete(s.service.sessions, s)
}
