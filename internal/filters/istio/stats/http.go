package stats

import (
	"slices"
	"strings"
	"time"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// httpFilter counts a request when it is over, whichever filter answered it.
type httpFilter struct {
	describer
	requests, messages, custom plan
	// alone lists just the filter, which spares a request its own list.
	alone []message.Observer
}

var _ extension.Enroller = (*httpFilter)(nil)

// enrol reports whether req is new to the filter.
func (f *httpFilter) enrol(req *message.Request) bool {
	switch info := req.Info; {
	case len(info.Observers) == 0:
		info.Observers = f.alone
	case slices.Contains(info.Observers, message.Observer(f)):
		return false
	default:
		info.Observers = slices.Concat(info.Observers, f.alone)
	}
	return true
}

// watchRefusals has the filter count the requests that reach no filter at all.
func (f *httpFilter) watchRefusals(witness *extension.Witness) {
	if witness == nil {
		return
	}
	earlier := *witness
	*witness = func(req *message.Request, reply *message.Response) *message.Response {
		if f.enrol(req); earlier != nil {
			return earlier(req, reply)
		}
		return reply
	}
}

// Enrolment implements [extension.Enroller].
func (f *httpFilter) Enrolment() message.Filter { return enrolment{f} }

type enrolment struct{ filter *httpFilter }

// RoundTrip sees a response last, when the other filters have found out who sent it.
func (e enrolment) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	e.filter.enrol(req)
	resp, err := next.RoundTrip(req)
	if c := e.filter.callOf(req); c != nil && err == nil {
		c.open(&format.Input{Request: req, Response: resp, Info: req.Info})
	}
	return resp, err
}

// RoundTrip counts a gRPC call's messages, which have their own form only at this place in the chain.
func (f *httpFilter) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	// A filter that is discovered, or stands within another, has no enrolment.
	unannounced := f.enrol(req)
	if len(f.messages.groups) == 0 || !req.IsGRPC() {
		return next.RoundTrip(req)
	}
	c := f.callOf(req)
	if c == nil {
		c = &call{filter: f}
		req.Info.Observers = append(slices.Clip(req.Info.Observers), c)
		req.Body = bodyedit.CountGRPCMessages(req.Body, func(n uint64) { c.count(received, n) })
	}
	resp, err := next.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	if strings.HasPrefix(resp.Header.Get("content-type"), "application/grpc") {
		resp.Body = bodyedit.CountGRPCMessages(resp.Body, func(n uint64) { c.count(sent, n) })
	}
	if unannounced {
		c.open(&format.Input{Request: req, Response: resp, Info: req.Info})
	}
	return resp, nil
}

func (f *httpFilter) callOf(req *message.Request) *call {
	for _, observer := range req.Info.Observers {
		if c, ok := observer.(*call); ok && c.filter == f {
			return c
		}
	}
	return nil
}

// Observe implements [message.Observer].
func (f *httpFilter) Observe(req *message.Request, resp *message.Response, trailer *message.Header, end time.Time) {
	info := req.Info
	in := format.Input{Request: req, Response: resp, Trailer: trailer, Info: info, End: end}
	l := labels{flags: info.Flags}
	f.describe(&l, info, req)
	measured := amounts{
		ended:    1,
		elapsed:  uint64(max(end.Sub(info.Start), 0)),
		received: uint64(info.BytesReceived.Load()) + uint64(len(req.Method)+len(req.Authority)+len(req.Path)) + sizeOf(&req.Header),
		sent:     uint64(info.BytesSent.Load()) + sizeOf(trailer),
	}
	if resp != nil {
		l.code = uint32(resp.Status)
		measured[sent] += uint64(len("200")) + sizeOf(&resp.Header)
	}
	if l.text[requestProtocol] = "http"; req.IsGRPC() {
		status, known := in.GRPCStatus()
		l.text[requestProtocol], l.grpcStatus, l.hasGRPCStatus = "grpc", uint32(status), known
	}
	f.requests.record(&l, &in, &measured)
	f.custom.record(&l, &in, &measured)
}

// sizeOf leaves out credentials, whose length is not for a metric to tell. header may be nil.
func sizeOf(header *message.Header) (size uint64) {
	if header == nil {
		return 0
	}
	for _, field := range header.Fields() {
		if field.Secrecy != message.Credential {
			size += uint64(len(field.Name) + len(field.Value))
		}
	}
	return size
}
