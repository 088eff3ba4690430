package extproc

import (
	"errors"
	"slices"
	"strings"
	"time"

	filterv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/ext_proc/v3"
	procv3 "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"

	"github.com/sendling/sendling/internal/mutation"
)

// errSpurious is for a message that answers nothing that was sent. Any other error of an
// answer is a change that cannot be made, which failure_mode_allow does not excuse.
var errSpurious = errors.New("spurious message")

// receive acts on one message of the server's.
func (s *session) receive(msg *procv3.ProcessingResponse) {
	if longer := msg.GetOverrideMessageTimeout(); longer != nil {
		s.extend(longer.AsDuration())
		return
	}
	if s.ignoresReplies && (msg.GetImmediateResponse() != nil || msg.GetStreamedImmediateResponse() != nil) {
		s.spurious.Inc()
		s.withdraw()
		return
	}
	err := s.dispatch(msg)
	if errors.Is(err, errSpurious) {
		s.spurious.Inc()
		s.fail(s.statusOnError, err.Error())
		return
	}
	s.received.Inc()
	s.accept(msg.GetDynamicMetadata().GetFields())
	if err != nil {
		s.refuse(newRefusal(s.statusOnError, "", err.Error()))
	}
}

func (s *session) dispatch(msg *procv3.ProcessingResponse) error {
	request, response := &s.flows[ofRequest], &s.flows[ofResponse]
	switch answer := msg.GetResponse().(type) {
	case *procv3.ProcessingResponse_RequestHeaders:
		return request.onHeaders(answer.RequestHeaders.GetResponse(), msg.GetModeOverride())
	case *procv3.ProcessingResponse_ResponseHeaders:
		return response.onHeaders(answer.ResponseHeaders.GetResponse(), msg.GetModeOverride())
	case *procv3.ProcessingResponse_RequestBody:
		return request.onBody(answer.RequestBody.GetResponse())
	case *procv3.ProcessingResponse_ResponseBody:
		return response.onBody(answer.ResponseBody.GetResponse())
	case *procv3.ProcessingResponse_RequestTrailers:
		return request.onTrailers(answer.RequestTrailers.GetHeaderMutation())
	case *procv3.ProcessingResponse_ResponseTrailers:
		return response.onTrailers(answer.ResponseTrailers.GetHeaderMutation())
	case *procv3.ProcessingResponse_ImmediateResponse:
		s.refuse(&refusal{answer.ImmediateResponse})
		return nil
	case *procv3.ProcessingResponse_StreamedImmediateResponse:
		return s.onStreamedReply(answer.StreamedImmediateResponse)
	}
	return request.onLoneOverride(msg.GetModeOverride())
}

// extend gives the server more time, once for each answer.
func (s *session) extend(timeout time.Duration) {
	counter := s.notExtended
	for d := range s.flows {
		if f := &s.flows[d]; !f.deadline.IsZero() && !f.extendedOnce && timeout >= time.Millisecond && timeout <= s.maxMessageTimeout {
			f.arm(timeout)
			f.extendedOnce, counter = true, s.extended
		}
	}
	counter.Inc()
}

// overridden returns the mode that cfg asks for, and whether the server may have it.
func (s *session) overridden(cfg *filterv3.ProcessingMode) (m mode, allowed bool) {
	if cfg == nil || !s.allowsOverride || s.mode.hasDuplex() {
		return m, false
	}
	after := func(cfg *filterv3.ProcessingMode) mode {
		m := s.mode.with(cfg)
		m[ofRequest].headers = s.mode[ofRequest].headers // It is too late for those.
		return m
	}
	m = after(cfg)
	listed := slices.ContainsFunc(s.overrideModes, func(other *filterv3.ProcessingMode) bool { return after(other) == m })
	return m, m[ofRequest].isPossible() && m[ofResponse].isPossible() && (listed || len(s.overrideModes) == 0)
}

func (f *flow) onHeaders(answer *procv3.CommonResponse, override *filterv3.ProcessingMode) error {
	if !f.awaits(headersPart) {
		return errSpurious
	}
	if m, allowed := f.overridden(override); allowed {
		f.mode = m
		f.sends = f.sendingOf(f.direction)
	}
	f.settle(answer)
	return nil
}

// onLoneOverride lets a server ask for the request's body in duplex mode before it answers the headers.
func (f *flow) onLoneOverride(override *filterv3.ProcessingMode) error {
	m, allowed := f.overridden(override)
	before, after := f.mode[ofRequest].body, m[ofRequest].body
	if !allowed || !f.awaits(headersPart) || after != before && (after != duplex || before > streamed) {
		return errSpurious
	}
	f.mode = m
	if f.sends = f.sendingOf(ofRequest); f.sends.body == duplex {
		f.disarm()
	}
	return nil
}

func (f *flow) onBody(answer *procv3.CommonResponse) error {
	chunk := answer.GetBodyMutation().GetStreamedResponse()
	switch {
	case f.dismissed:
	case chunk != nil && f.duplexOpen && !f.awaits(headersPart) && f.ownHead == nil:
		f.onDuplexChunk(chunk)
	case chunk == nil && f.awaits(bodyPart):
		p := f.settle(answer)
		if data, changed := replacement(answer); changed {
			f.held += len(data) - len(p.data)
			p.data = data
		}
	default:
		return errSpurious
	}
	return nil
}

func replacement(answer *procv3.CommonResponse) (data []byte, changed bool) {
	_, changed = answer.GetBodyMutation().GetMutation().(*procv3.BodyMutation_Body)
	return answer.GetBodyMutation().GetBody(), changed || answer.GetBodyMutation().GetClearBody()
}

func (f *flow) onDuplexChunk(chunk *procv3.StreamedBodyResponse) {
	f.originals, f.lost = nil, true
	if len(chunk.GetBody()) > 0 {
		f.emit(&part{kind: bodyPart, data: chunk.GetBody(), settled: true})
	}
	if chunk.GetEndOfStream() {
		f.cut()
	}
}

func (f *flow) onTrailers(changes *procv3.HeaderMutation) error {
	if f.dismissed {
		return nil
	}
	if !f.awaits(trailersPart) {
		return errSpurious
	}
	f.settle(nil)
	f.duplexOpen, f.originals = false, nil
	return f.mutate(mutation.Head{Header: f.trailer}, changes)
}

// mutate applies a server's changes under the rules.
func (f *filter) mutate(head mutation.Head, asked *procv3.HeaderMutation) error {
	var changes []mutation.Change
	for _, name := range asked.GetRemoveHeaders() {
		changes = append(changes, mutation.Change{Action: mutation.Remove, Name: name})
	}
	for _, option := range asked.GetSetHeaders() {
		if option.GetHeader() != nil {
			changes = append(changes, mutation.FromOption(option, mutation.Add, mutation.Set))
		}
	}
	if err := mutation.CheckSize(changes); err != nil {
		f.rejected.Inc()
		return err
	}
	refused, err := f.rules.Apply(head, changes)
	f.rejected.Add(uint64(refused))
	return err
}

// oneWord returns a server's text as the details of a reply.
func oneWord(text string) string { return strings.Join(strings.Fields(text), "_") }
