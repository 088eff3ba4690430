package message

import (
	"strconv"
	"sync"
)

// Response is an HTTP response. What [Request] says of framing holds here too.
type Response struct {
	Status int
	Header Header
	// ContentLength is as declared, so it may be positive without a Body after HEAD or in a 304.
	ContentLength int64
	Body          Body
	// Local marks a reply that the proxy made itself. It is never retried.
	Local bool
	// Origin is zero unless [LocalReply] made the response.
	Origin ReplyOrigin
}

// ReplyOrigin is what a local reply was made of, which its gRPC and HEAD forms do not show.
type ReplyOrigin struct {
	Status int
	Text   string
}

var responses = sync.Pool{New: func() any { return new(Response) }}

// NewResponse returns an empty response of unknown length.
func NewResponse(status int) *Response {
	resp := responses.Get().(*Response)
	resp.Status, resp.ContentLength = status, UnknownLength
	return resp
}

// Close closes the body and ends the exchange with whatever produced r, which must not
// be used again.
func (r *Response) Close() {
	if r.Status == closedStatus {
		panic("message: response closed twice")
	}
	if r.Body != nil {
		r.Body.Close()
	}
	r.Header.Reset()
	r.Status, r.Body, r.Local, r.Origin = closedStatus, nil, false, ReplyOrigin{}
	responses.Put(r)
}

const closedStatus = -1

// Lookup returns a header as configuration names it; see [Request.Lookup].
func (r *Response) Lookup(name string) (string, bool) {
	if name == ":status" {
		return strconv.Itoa(r.Status), true
	}
	return r.Header.Joined(name)
}
