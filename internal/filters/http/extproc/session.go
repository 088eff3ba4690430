package extproc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"

	procv3 "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"google.golang.org/grpc/status"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/panics"
)

// defaultBufferLimit is for the proxy's own requests, which have none.
const defaultBufferLimit = 1 << 20

// session is the processing of one exchange.
//
// The goroutine of the filter chain takes it through each head. Whoever consumes a body takes
// it through that, and may be another goroutine, so only the former uses req and its Info.
// Unless they say otherwise, the methods of a session and its flows are called with mu held.
type session struct {
	*filter
	settings
	req *message.Request
	// limit bounds each buffer.
	limit   int
	tunnel  bool
	unwatch func() bool

	mu sync.Mutex
	// changed is signalled after anything that any goroutine may be waiting for.
	changed sync.Cond
	flows   [2]flow
	link    link
	shared  sharedMetadata

	// over is true once the server has no more say. What it has not seen then passes as it
	// is, unless stop is set: a [*refusal], or whatever else ended the exchange.
	over bool
	stop error
	// away counts the waits that only cancelling the request can end.
	away int
	// released is true once req may belong to another exchange.
	released bool
	// ownHead is nil unless the server streams the response, in the upstream's place.
	ownHead *procv3.HttpHeaders
}

// refusal ends an exchange with a local reply or, if the response has begun, a reset.
type refusal struct{ *procv3.ImmediateResponse }

func (r *refusal) Error() string { return "ended by external processing" }

func newRefusal(status int, body, details string) *refusal {
	return &refusal{&procv3.ImmediateResponse{Status: &typev3.HttpStatus{Code: typev3.StatusCode(status)}, Body: []byte(body), Details: details}}
}

func newSession(f *filter, settings settings, req *message.Request) *session {
	s := &session{filter: f, settings: settings, req: req, limit: cmp.Or(req.Info.BufferLimit, defaultBufferLimit), tunnel: req.IsTunnel()}
	s.changed.L = &s.mu
	for d := range s.flows {
		s.flows[d] = flow{session: s, direction: direction(d)}
	}
	s.link.prepare(s)
	ctx := req.Context()
	s.unwatch = context.AfterFunc(ctx, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if !s.over {
			s.halt(context.Cause(ctx))
		}
	})
	return s
}

// finish ends the server's part.
func (s *session) finish() {
	s.over = true
	for d := range s.flows {
		s.flows[d].disarm()
	}
	s.link.close()
	s.changed.Broadcast()
}

// finishIfIdle closes the stream as soon as nothing more can be sent on it.
func (s *session) finishIfIdle() {
	if !s.observes && s.flows[ofRequest].done && (s.flows[ofResponse].done || s.mode[ofResponse] == sending{}) {
		s.finish()
	}
}

// halt lets nothing more through. The first cause stands.
func (s *session) halt(cause error) {
	if s.stop == nil {
		s.stop = cause
	}
	s.finish()
}

func (s *session) refuse(r *refusal) {
	s.halt(r)
	if s.away > 0 && !s.released {
		s.req.Cancel(r)
	}
}

// crash follows a panic on a goroutine of the session's, and never fails open.
func (s *session) crash(fault error) {
	if s.panics.Report(fault); !s.over {
		s.refuse(newRefusal(500, "", "internal_error"))
	}
}

// bypass lets the rest through unprocessed, unless the server has swallowed a part of it.
func (s *session) bypass() bool {
	request, response := &s.flows[ofRequest], &s.flows[ofResponse]
	if s.ownHead != nil || !request.isRecoverable() || !response.isRecoverable() {
		return false
	}
	request.dismiss()
	response.dismiss()
	s.finish()
	return true
}

// fail applies failure_mode_allow.
func (s *session) fail(status int, details string) {
	if s.failOpen && s.bypass() {
		s.failedOpen.Inc()
	} else {
		s.refuse(newRefusal(status, "", details))
	}
}

// withdraw is for a server that wants, or is given, no more say.
func (s *session) withdraw() {
	if !s.bypass() {
		s.refuse(newRefusal(s.statusOnError, "", "ext_proc_error_stream_closed_before_the_body_ended"))
	}
}

// streamEnded takes io.EOF for a good end.
func (s *session) streamEnded(err error) {
	switch ended := status.Convert(err); {
	case panics.Is(err):
		s.crash(err)
	case s.over:
	case err == io.EOF: //nolint:errorlint // a lost connection's error may wrap io.EOF
		s.withdraw()
	case errors.Is(err, errHTTP):
		s.httpFailed.Inc()
		s.log.Debug("a call failed", "error", err)
		s.fail(s.statusOnError, "ext_proc_error_HTTP_ERROR")
	default:
		s.failed.Inc()
		s.link.broken = true
		s.log.Debug("a stream failed", "error", err)
		s.fail(s.statusOnError, fmt.Sprintf("ext_proc_error_gRPC_error_%d{%.200s}", ended.Code(), ended.Message()))
	}
}

// outside runs wait without the lock, such that a refusal interrupts it.
func (s *session) outside(wait func()) {
	s.away++
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		s.away--
	}()
	wait()
}

// release ends the session, on the goroutine of the filter chain.
func (s *session) release() {
	if !s.over {
		s.halt(message.ErrExchangeOver)
	}
	s.publish()
	s.released = true
	s.unwatch()
}
