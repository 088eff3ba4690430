package bodyedit

import (
	"errors"
	"io"
	"strings"

	"github.com/sendling/sendling/internal/message"
)

// Gather reads body until it ends, or until more than limit bytes have come.
func Gather(body message.Body, limit int) (data []byte, ended bool, err error) {
	for len(data) <= limit {
		chunk, err := body.Next()
		data = append(data, chunk...)
		if IsEnd(err) {
			return data, true, nil
		} else if err != nil {
			return nil, false, err
		}
	}
	return data, false, nil
}

// Resume returns a body that gives what was gathered, and then whatever is left of rest. Closing it closes rest.
func Resume(data []byte, ended bool, rest message.Body) message.Body {
	return &resumed{Body: rest, data: data, ended: ended}
}

type resumed struct {
	message.Body
	data  []byte
	ended bool
}

func (r *resumed) Next() ([]byte, error) {
	data := r.data
	r.data = nil
	switch {
	case r.ended:
		return data, io.EOF
	case len(data) > 0:
		return data, nil
	}
	return r.Body.Next()
}

func (r *resumed) Ready() bool { return r.ended || len(r.data) > 0 || r.Body.Ready() }

// Collect reads body, which may be nil, to its end. Beyond limit bytes it fails with [message.ErrBodyTooLarge].
func Collect(body message.Body, limit int) ([]byte, error) {
	if body == nil {
		return nil, nil
	}
	data, _, err := Gather(body, limit)
	if len(data) > limit {
		return nil, message.ErrBodyTooLarge
	}
	return data, err
}

// CopyTrailer returns the trailers of a body that has ended, or nil if it had none.
func CopyTrailer(ended message.Body) *message.Header {
	if trailer := ended.Trailer(); trailer != nil && trailer.Len() > 0 {
		return new(trailer.Clone())
	}
	return nil
}

// ReplyToRequestFailure is the outcome of a request whose body could not be held because of err.
func ReplyToRequestFailure(req *message.Request, err error) (*message.Response, error) {
	if errors.Is(err, message.ErrBodyTooLarge) {
		return message.LocalReply(req, 413, "Payload Too Large", "request_payload_too_large"), nil
	}
	return nil, err
}

// ReplyToResponseFailure is the outcome of a response whose body could not be held because of err.
// The client has seen none of it, and so is told what the router would have told it.
func ReplyToResponseFailure(req *message.Request, err error) (*message.Response, error) {
	switch reset, isReset := errors.AsType[*message.UpstreamError](err); {
	case isReset:
		req.Info.Flags |= reset.Reason.Flag()
		return message.LocalReply(req, 503, "upstream connect error or disconnect/reset before headers. reset reason: "+reset.Reason.String(),
			"upstream_reset_after_response_started{"+strings.ReplaceAll(reset.Reason.String(), " ", "_")+"}"), nil
	case errors.Is(err, message.RouteTimeout), errors.Is(err, message.PerTryTimeout):
		req.Info.Flags |= message.UpstreamRequestTimeout
		return message.LocalReply(req, 504, "upstream request timeout", "response_timeout"), nil
	case errors.Is(err, message.ErrBodyTooLarge):
		return message.LocalReply(req, 500, "Internal Server Error", "response_payload_too_large"), nil
	}
	return nil, err
}
