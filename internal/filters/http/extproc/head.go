package extproc

import (
	"errors"
	"iter"
	"strconv"

	filterv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/ext_proc/v3"
	procv3 "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/mutation"
)

const contentLength = "content-length"

// RoundTrip holds each head back until the server has had its say in it.
func (f *filter) RoundTrip(req *message.Request, next message.Handler) (resp *message.Response, err error) {
	settings := f.settingsFor(req)
	if settings.mode == (mode{}) {
		return next.RoundTrip(req)
	}
	s := newSession(f, settings, req)
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.processRequest(); err != nil {
		return s.conclude(err)
	}
	if s.ownHead != nil {
		return s.streamedReply()
	}
	if sends := s.mode[ofResponse]; !s.over && (sends.body != unsent && (sends.body != streamed || f.streamsEarly) || f.allowsOverride) {
		bodyedit.AnnounceReadAhead(req.Info)
	}
	s.outside(func() { resp, err = next.RoundTrip(req) })
	if err != nil {
		return s.conclude(err)
	}
	if _, refused := errors.AsType[*refusal](s.stop); !refused && resp.Local && req.Err() != nil {
		// The reply to a timeout: there is no time left to process it in.
		s.release()
		return resp, nil
	}
	if err := s.processResponse(resp); err != nil {
		s.flows[ofResponse].closeSource()
		resp.Body = nil
		resp.Close()
		if resp, err = s.conclude(err); err != nil && !f.upstream {
			return bodyedit.ReplyToResponseFailure(req, err)
		}
		return resp, err
	}
	if resp.Body == nil {
		s.release()
	}
	return resp, nil
}

// head is a request or a response, as far as processing is the same for both.
type head struct {
	mutation.Head
	fields iter.Seq2[string, string]
	length *int64
	// response is nil for a request.
	response *message.Response
}

func (s *session) processRequest() error {
	f, req := &s.flows[ofRequest], s.req
	f.from = req.Body
	if err := f.processHead(head{Head: mutation.OfRequest(req), fields: s.forwarding.Request(req), length: &req.ContentLength}); err != nil {
		return err
	}
	if f.isInvolved() {
		req.Body = body{f}
	} else {
		f.done = true
		s.finishIfIdle()
	}
	return nil
}

func (s *session) processResponse(resp *message.Response) error {
	f := &s.flows[ofResponse]
	f.from = resp.Body
	if err := f.processHead(head{mutation.OfResponse(resp), s.forwarding.Response(resp), &resp.ContentLength, resp}); err != nil {
		return err
	}
	// Closing the body is what ends the session, so it is ours even if its bytes are not.
	if f.done = !f.isInvolved(); !f.done || resp.Body != nil {
		resp.Body = body{f}
	}
	s.finishIfIdle()
	return nil
}

// isInvolved reports whether the body has to be read through the flow.
func (f *flow) isInvolved() bool {
	return f.err != nil || f.pumping || len(f.output) > 0 || f.from != nil && !f.over && (f.sends.body != unsent || f.sends.trailers)
}

// processHead does all that comes before the head is passed on.
func (f *flow) processHead(h head) error {
	f.publish()
	if f.stop != nil || f.over {
		return f.stop
	}
	if f.sends = f.sendingOf(f.direction); f.sends == (sending{}) {
		return nil
	}
	f.gatherContext(h.response)
	if *h.length > 0 && !h.Header.Has(contentLength) {
		h.Header.Set(contentLength, strconv.FormatInt(*h.length, 10))
	}
	replaced := f.sends.headers && f.processHeaders(h)
	if f.stop != nil || f.ownHead != nil {
		return f.stop
	}
	switch {
	case f.from == nil || f.observes || replaced:
	case f.sends.body == buffered || f.sends.body == partial:
		f.processBuffered(h)
	case f.sends.body != unsent || f.bodySent:
		f.pumpIf(f.sends.body == duplex)
		f.unfixLength(h)
	}
	return f.stop
}

// processHeaders reports whether the server has replaced the body.
func (f *flow) processHeaders(h head) (replaced bool) {
	sent := f.sendHeaders(h.fields, f.from == nil)
	for f.stop == nil {
		f.pumpIf(f.sends.body == duplex || f.sends.body == streamed && f.streamsEarly && !f.observes)
		if sent.settled {
			break
		}
		f.changed.Wait()
	}
	replaces := sent.answer.GetStatus() == procv3.CommonResponse_CONTINUE_AND_REPLACE
	h.MayChangeMethod = replaces
	if f.applyAnswer(h, sent.answer); !replaces || f.stop != nil {
		return false
	}
	data, changed := replacement(sent.answer)
	if !changed || h.response != nil && !mayHaveBody(f.req, h.response) {
		if f.isRecoverable() {
			f.dismiss()
		} else {
			f.refuse(newRefusal(f.statusOnError, "", "ext_proc_error_body_was_not_returned"))
		}
		return false
	}
	f.skipSource()
	f.cut()
	f.output, f.held = nil, 0
	f.emit(&part{kind: bodyPart, data: data, settled: true})
	bodyedit.SetLength(h.length, h.Header, int64(len(data)))
	return true
}

// applyAnswer makes the changes to a head that has not been passed on. answer may be nil.
func (f *flow) applyAnswer(h head, answer *procv3.CommonResponse) {
	if f.publish(); f.stop != nil {
		return
	}
	changes := answer.GetHeaderMutation()
	if err := f.mutate(h.Head, changes); err != nil {
		f.refuse(newRefusal(f.statusOnError, "", err.Error()))
		return
	}
	if f.direction == ofResponse {
		return
	}
	unheeded := f.rerouteDisabled
	switch asked := answer.GetClearRouteCache(); {
	case f.upstream:
		unheeded = f.rerouteUpstream
	case changes == nil:
		unheeded = f.rerouteIgnored
	case f.reroute == filterv3.ExternalProcessor_CLEAR, f.reroute == filterv3.ExternalProcessor_DEFAULT && asked:
		f.req.Reroute()
		return
	}
	if answer.GetClearRouteCache() {
		unheeded.Inc()
	}
}

// processBuffered sends the body, or its start, in one message.
func (f *flow) processBuffered(h head) {
	whole := f.sends.body == buffered
	enough := f.limit
	if !whole {
		enough--
	}
	got := f.gather(enough)
	data, ended := got.data, got.ended
	switch {
	case f.stop != nil:
		return
	case got.err != nil:
		f.halt(got.err)
		return
	case whole && len(data) > f.limit && !f.over && f.direction == ofRequest:
		f.refuse(newRefusal(413, "Payload Too Large", "request_payload_too_large"))
		return
	case whole && len(data) > f.limit && !f.over:
		f.refuse(newRefusal(500, "Internal Server Error", "response_payload_too_large"))
		return
	}
	f.trailer = got.trailer
	sent := f.offerChunk(data, ended && f.trailer == nil)
	f.sends.body = unsent
	f.awaitAnswers()
	if f.applyAnswer(h, sent.answer); f.stop != nil {
		return
	}
	if !whole {
		f.unfixLength(h)
	} else if ended {
		f.fixLength(h, sent)
	}
	if ended {
		f.offerEnd()
		f.awaitAnswers()
		f.publish()
	}
}

func (f *flow) awaitAnswers() {
	for f.stop == nil && len(f.awaited) > 0 {
		f.changed.Wait()
	}
}

// fixLength frames a body that is at hand. As in Envoy, a server that saw content-length
// has to correct or remove it when it changes the length.
func (f *flow) fixLength(h head, whole *part) {
	declared, found := h.Header.Lookup(contentLength)
	actual := strconv.Itoa(len(whole.data))
	switch _, changed := replacement(whole.answer); {
	case !found:
		*h.length = message.UnknownLength
	case changed && declared != actual && f.mode[f.direction].headers:
		f.refuse(newRefusal(f.statusOnError, "", "mismatch between content length and the length of the mutated body"))
	default:
		bodyedit.SetLength(h.length, h.Header, int64(len(whole.data)))
	}
}

// unfixLength frames a body that may yet change. A codec resets a stream whose length turns out otherwise.
func (f *flow) unfixLength(h head) {
	declared, err := strconv.ParseUint(h.Header.Get(contentLength), 10, 63)
	if f.keepsLength && err == nil {
		*h.length = int64(declared)
		return
	}
	bodyedit.SetLength(h.length, h.Header, message.UnknownLength)
}
