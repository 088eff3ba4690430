package extproc

import (
	"io"
	"iter"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	procv3 "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/message"
)

type partKind uint8

const (
	headersPart partKind = iota
	bodyPart
	trailersPart
)

// part is one message's worth of a request or response.
type part struct {
	kind partKind
	data []byte
	// settled is true once the part may go on. answer is then nil if the server gave none.
	settled bool
	answer  *procv3.CommonResponse
}

// flow is one direction of a session: what has been sent of it, and what may be passed on.
type flow struct {
	*session
	direction direction
	sends     sending
	// attributes go with the first message.
	attributes *structpb.Struct

	// awaited are the parts whose answers are due, in order.
	awaited []*part
	// deadline is zero unless timer is to fail the first of them. extendedOnce says that the server has moved it.
	deadline     time.Time
	timer        *time.Timer
	extendedOnce bool

	// output is the body for its consumer, and held the bytes in it.
	output  []*part
	held    int
	trailer *message.Header

	// duplexOpen is true while the server owes the end of a body that it streams back.
	duplexOpen bool
	// originals are the chunks that it was sent, until it answers one or they exceed the limit. Then they are lost.
	originals     [][]byte
	originalsSize int
	lost          bool

	// dismissed is true if answers that are still to come no longer count.
	dismissed bool
	// done is true once there is nothing left to send or to wait for.
	done bool

	source
}

// sendingOf returns the current mode, as far as it can apply to this exchange.
func (s *session) sendingOf(d direction) sending {
	sends := s.mode[d]
	switch {
	case s.observes && sends.body != streamed:
		sends.body = unsent
	case s.tunnel && (sends.body == buffered || sends.body == partial):
		// A tunnel's bytes follow its handshake, so the head cannot wait for them.
		sends.body = streamed
	}
	return sends
}

func (f *flow) sendHeaders(fields iter.Seq2[string, string], last bool) *part {
	headers, msg := &procv3.HttpHeaders{Headers: headerMap(fields), EndOfStream: last}, new(procv3.ProcessingRequest)
	if f.direction == ofRequest {
		msg.Request = &procv3.ProcessingRequest_RequestHeaders{RequestHeaders: headers}
	} else {
		msg.Request = &procv3.ProcessingRequest_ResponseHeaders{ResponseHeaders: headers}
	}
	f.send(msg)
	return f.expect(&part{kind: headersPart})
}

// offerChunk keeps data, and sends it if the mode says so. It returns nil in duplex mode.
func (f *flow) offerChunk(data []byte, last bool) *part {
	p := &part{kind: bodyPart, data: data, settled: true}
	if f.over || f.sends.body == unsent {
		return f.emit(p)
	}
	body, msg := &procv3.HttpBody{Body: data, EndOfStream: last}, new(procv3.ProcessingRequest)
	if f.direction == ofRequest {
		msg.Request = &procv3.ProcessingRequest_RequestBody{RequestBody: body}
	} else {
		msg.Request = &procv3.ProcessingRequest_ResponseBody{ResponseBody: body}
	}
	f.send(msg)
	if f.sends.body != duplex {
		return f.emit(f.expect(p))
	}
	f.duplexOpen = true
	if f.originalsSize += len(data); f.lost || f.originalsSize > f.limit {
		f.originals, f.lost = nil, true
	} else {
		f.originals = append(f.originals, data)
	}
	return nil
}

// offerEnd follows the last chunk, and sends any trailers if the mode says so.
func (f *flow) offerEnd() {
	f.err = io.EOF
	if f.trailer == nil || f.over || !f.sends.trailers {
		return
	}
	trailers, msg := &procv3.HttpTrailers{Trailers: headerMap(f.forwarding.Trailer(f.trailer))}, new(procv3.ProcessingRequest)
	if f.direction == ofRequest {
		msg.Request = &procv3.ProcessingRequest_RequestTrailers{RequestTrailers: trailers}
	} else {
		msg.Request = &procv3.ProcessingRequest_ResponseTrailers{ResponseTrailers: trailers}
	}
	f.send(msg)
	f.expect(&part{kind: trailersPart})
	f.duplexOpen = f.sends.body == duplex
}

func headerMap(fields iter.Seq2[string, string]) *corev3.HeaderMap {
	headers := new(corev3.HeaderMap)
	for name, value := range fields {
		headers.Headers = append(headers.Headers, &corev3.HeaderValue{Key: name, RawValue: []byte(value)})
	}
	return headers
}

func (f *flow) send(msg *procv3.ProcessingRequest) {
	msg.ObservabilityMode, msg.MetadataContext = f.observes, f.shared.context
	if f.attributes != nil {
		msg.Attributes, f.attributes = map[string]*structpb.Struct{attributesKey: f.attributes}, nil
	}
	f.link.send(msg)
}

// expect has p wait for its answer, unless the server only observes.
func (f *flow) expect(p *part) *part {
	if p.settled = f.observes; !p.settled {
		f.awaited = append(f.awaited, p)
		f.rearm()
	}
	return p
}

func (f *flow) emit(p *part) *part {
	f.output, f.held = append(f.output, p), f.held+len(p.data)
	return p
}

func (f *flow) awaits(kind partKind) bool { return len(f.awaited) > 0 && f.awaited[0].kind == kind }

// settle gives the first awaited part its answer.
func (f *flow) settle(answer *procv3.CommonResponse) *part {
	p := shift(&f.awaited)
	p.settled, p.answer = true, answer
	f.rearm()
	return p
}

// rearm starts the message timeout afresh, if one applies.
func (f *flow) rearm() {
	if f.extendedOnce = false; len(f.awaited) == 0 || f.sends.body == duplex {
		f.disarm()
	} else {
		f.arm(f.messageTimeout)
	}
}

func (f *flow) arm(timeout time.Duration) {
	f.deadline = time.Now().Add(timeout)
	if f.timer == nil {
		f.timer = time.AfterFunc(timeout, f.checkDeadline)
	} else {
		f.timer.Reset(timeout)
	}
}

func (f *flow) disarm() {
	if f.deadline = (time.Time{}); f.timer != nil {
		f.timer.Stop()
	}
}

// checkDeadline takes the lock itself.
func (f *flow) checkDeadline() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.deadline.IsZero() && !time.Now().Before(f.deadline) {
		f.timedOut.Inc()
		f.fail(504, "ext_proc_error_per-message_timeout_exceeded")
		f.link.cancel()
	}
}

// isRecoverable reports whether the body can still be passed on whole without the server.
func (f *flow) isRecoverable() bool { return !f.duplexOpen || !f.lost || f.givenUp }

// dismiss lets what was sent go on as it is, and sends no more. The flow must be recoverable.
func (f *flow) dismiss() {
	if f.duplexOpen {
		for _, data := range f.originals {
			f.emit(&part{kind: bodyPart, data: data, settled: true})
		}
	}
	for _, p := range f.awaited {
		p.settled = true
	}
	f.awaited, f.originals, f.duplexOpen, f.dismissed, f.sends = nil, nil, false, true, sending{}
	f.disarm()
}

// cut ends the body after the output that there is, whatever its source still holds.
func (f *flow) cut() {
	f.originals = nil
	f.dismiss()
	f.trailer, f.err = nil, io.EOF
}
