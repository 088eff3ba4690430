package discovery

import (
	"context"
	"errors"
	"io"
	"strconv"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/sendling/sendling/internal/due"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/tokenserver/identity"
)

const (
	// lateAnswer is the delay after which a client is taken to have started a time to live too late.
	lateAnswer = 500 * time.Millisecond
	// answerPatience is how long a new value waits for the answer to the last response.
	answerPatience = time.Second
	// reopenInterval spaces the tries to watch an object for which there was no room.
	reopenInterval = 5 * time.Second
	// reviewInterval is how soon a stream ends after its bearer token is revoked, as a deleted Pod's is.
	reviewInterval = 5 * time.Minute
	// farewellPatience is how long a caller with a bad credential has to say what it holds.
	farewellPatience    = time.Second
	rejectionLogSpacing = time.Second
)

var (
	errStopping = status.Error(codes.Unavailable, "the token server is stopping")
	errPanicked = status.Error(codes.Internal, "the token server has run into a bug; its log says where")
)

// stream serves one client. Only its own goroutine ever waits for that client.
type stream[Request request] struct {
	*Service
	*visit
	wire       wire[Request]
	aggregated bool
	all        *subscriptions
	requests   chan Request
	broken     chan error

	started, withTTL bool
	responses        uint64
	// awaited is the nonce of the last response, until the client has answered it. New values wait
	// a moment for that, so that a slow client gets the latest rather than a backlog.
	awaited string
	sentAt  time.Time
	// lastSent names the secrets of the last response.
	lastSent []string
}

func serveStream[Request request](ctx context.Context, service *Service, w wire[Request], aggregated bool) (err error) {
	defer service.panics.Recover(func(error) { err = errPanicked })
	v, refusal := service.admit(ctx)
	if v == nil {
		return refusal
	}
	defer v.caller.Leave()
	s := &stream[Request]{
		Service: service, visit: v, wire: w, aggregated: aggregated, all: newSubscriptions(v.caller, service.empties),
		requests: make(chan Request), broken: make(chan error, 1),
	}
	defer s.all.close()
	service.helpers.Go(func() { s.read(ctx) })
	if refusal != nil {
		return s.turnAway(refusal)
	}
	if err := s.run(ctx); !errors.Is(err, io.EOF) {
		return err
	}
	return nil
}

func (s *stream[Request]) read(ctx context.Context) {
	defer s.panics.Recover(func(error) { s.broken <- errPanicked })
	for {
		req, err := s.wire.Recv()
		if err != nil {
			s.broken <- err
			return
		}
		select {
		case s.requests <- req:
		case <-ctx.Done():
			return
		}
	}
}

// turnAway first empties whatever the client says that it holds.
func (s *stream[Request]) turnAway(refusal error) error {
	for limit := time.After(farewellPatience); ; {
		select {
		case req := <-s.requests:
			if s.aggregated && req.GetTypeUrl() != secretType {
				continue
			}
			if s.take(req) == nil {
				_ = s.withdraw()
			}
		case <-s.broken:
		case <-limit:
		case <-s.stopping:
		}
		return refusal
	}
}

func (s *stream[Request]) run(ctx context.Context) error {
	trustChanged := make(chan struct{}, 1)
	stopTrust := s.caller.WakeOnTrustChange(trustChanged)
	defer func() { stopTrust() }()
	// Each verdict may come from a new policy, with another CA bundle.
	judge := func(how func(context.Context) error) error {
		stopTrust()
		err := how(ctx)
		stopTrust = s.caller.WakeOnTrustChange(trustChanged)
		return err
	}
	var reviews <-chan time.Time
	revoked := make(chan error, 1)
	if s.bearer {
		reviews = time.Tick(reviewInterval)
	}
	alarm := time.NewTimer(0)
	defer alarm.Stop()
	for {
		var err error
		select {
		case req := <-s.requests:
			err = s.take(req)
		case <-s.all.changed:
		case <-alarm.C:
			s.all.authorise(false)
		case <-s.caller.Superseded():
			err = judge(s.reconsider)
		case <-trustChanged:
			err = judge(s.recheck)
		case <-reviews:
			s.review(ctx, revoked)
		case refusal := <-revoked:
			err = s.explain(refusal)
		case err = <-s.broken:
		case <-ctx.Done():
			err = status.FromContextError(ctx.Err()).Err()
		case <-s.stopping:
			err = errStopping
		}
		now := time.Now()
		if err == nil {
			err = s.push()
		}
		if err != nil {
			return err
		}
		if next := s.nextAlarm(now); next.IsZero() {
			alarm.Stop()
		} else {
			alarm.Reset(time.Until(next))
		}
	}
}

// nextAlarm returns when there is next something to do unprompted, or the zero time.
func (s *stream[Request]) nextAlarm(after time.Time) time.Time {
	next := due.Earlier(s.all.nextExpiry(after), s.caller.Identity().Expires)
	if end := s.sentAt.Add(answerPatience); s.awaited != "" && end.After(after) {
		next = due.Earlier(next, end)
	}
	if s.all.any((*subscription).unopened) {
		next = due.Earlier(next, after.Add(reopenInterval))
	}
	return next
}

// review asks about the bearer token on the side, since pushes must not wait for its issuer.
func (s *stream[Request]) review(ctx context.Context, revoked chan<- error) {
	ask := s.caller.Review()
	s.helpers.Go(func() {
		if refusal := s.panics.Do(func() error { return ask(ctx) }); refusal != nil {
			select {
			case revoked <- refusal:
			default:
			}
		}
	})
}

func (s *stream[Request]) take(req Request) error {
	if !s.started {
		s.started, s.withTTL = true, s.wire.ttlSupported(req.GetNode().GetClientFeatures())
	}
	if s.aggregated && req.GetTypeUrl() != secretType {
		return nil
	}
	if err := checkType(req.GetTypeUrl()); err != nil {
		return err
	}
	if req.GetErrorDetail() != nil {
		s.rejections.Inc()
		if s.rejectionLog.Allow(rejectionLogSpacing) {
			// The client's words are left out, since they may quote anything that it was ever sent.
			s.log.Warn("a client rejected a secret; its own log says why", "caller", s.caller.Identity(), "last_sent", s.lastSent)
		}
	}
	if s.awaited != "" && req.GetResponseNonce() == s.awaited {
		s.awaited = ""
		s.all.acknowledge(s.withTTL && req.GetErrorDetail() == nil)
	}
	asks, err := s.wire.subscribe(s.all, req)
	if err != nil || !asks {
		return err
	}
	s.awaited = ""
	s.all.authorise(false)
	return nil
}

// reconsider applies a new policy.
func (s *stream[Request]) reconsider(ctx context.Context) error {
	if s.expired() {
		return s.lapse()
	}
	refusal := s.caller.Verify(ctx)
	s.all.authorise(true)
	if refusal != nil {
		_ = s.withdraw()
		return s.explain(refusal)
	}
	return nil
}

// recheck ends a stream whose certificate has stopped being good. The client keeps its secrets,
// since it may have a better credential by now. If not, it is told when it comes back.
func (s *stream[Request]) recheck(ctx context.Context) error {
	if s.caller.IsSuperseded() {
		return nil
	}
	before := s.caller.Superseded()
	refusal := s.caller.Verify(ctx)
	if refusal != nil && (!errors.Is(refusal, identity.ErrUnavailable) || before != s.caller.Superseded()) {
		return s.explain(refusal)
	}
	s.all.authorise(true)
	return nil
}

func (s *stream[Request]) push() error {
	select {
	case <-s.stopping:
		return errStopping
	default:
	}
	switch {
	case s.expired():
		return s.lapse()
	case s.caller.IsSuperseded():
		// Nothing is sent on the word of an old policy.
		return nil
	}
	ready := s.awaited == "" || time.Since(s.sentAt) >= answerPatience
	if err := s.withdraw(); err != nil || !ready {
		return err
	}
	updates := s.all.values()
	s.pushes.Add(uint64(len(updates)))
	return s.respond(updates, s.all.refusals())
}

// withdraw waits for no answer. Clients reject an empty certificate, and with it the rest of its
// response, so certificates go by themselves.
func (s *stream[Request]) withdraw() error {
	for _, kinds := range [][]source.Kind{{source.Text, source.Bundle}, {source.Certificate}} {
		updates := s.all.withdrawals(kinds...)
		s.emptied.Add(uint64(len(updates)))
		if err := s.respond(updates, nil); err != nil {
			return err
		}
	}
	return nil
}

func (s *stream[Request]) respond(updates []update, refused []string) error {
	nonce, now := strconv.FormatUint(s.responses+1, 10), time.Now()
	sent, err := s.wire.send(s.all, response{nonce: nonce, updates: updates, refused: refused, withTTL: s.withTTL})
	if sent {
		s.responses, s.awaited, s.sentAt = s.responses+1, nonce, now
		s.lastSent = s.lastSent[:0]
		for _, u := range updates {
			s.lastSent = append(s.lastSent, u.name)
		}
	}
	return err
}

func checkType(url string) error {
	if url != "" && url != secretType {
		return status.Error(codes.InvalidArgument, "only secrets are served here; ask for "+secretType)
	}
	return nil
}
