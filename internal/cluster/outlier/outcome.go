package outlier

import (
	"errors"
	"strconv"

	"google.golang.org/grpc/codes"

	"github.com/sendling/sendling/internal/message"
)

// Outcome is what one attempt says about an endpoint.
type Outcome uint8

const (
	// ignored is no fault of the endpoint's, as when the client leaves.
	ignored Outcome = iota
	// Connected is the outcome of a proxied TCP connection that was made.
	Connected
	succeeded
	serverError
	// gatewayError is a 502, 503 or 504.
	gatewayError
	// unanswered is Envoy's local-origin failure: no connection, a reset or a timeout.
	unanswered
)

// Answered returns the outcome of a response's headers. As in Envoy, a gRPC status counts
// only if it is among them, and not in the trailers.
func Answered(req *message.Request, resp *message.Response) Outcome {
	if req.IsGRPC() {
		if status := resp.Header.Get("grpc-status"); status != "" {
			return grpcOutcome(status)
		}
	}
	switch {
	case resp.Status >= 502 && resp.Status <= 504:
		return gatewayError
	case resp.Status >= 500 && resp.Status <= 599:
		return serverError
	}
	return succeeded
}

// grpcOutcome follows the HTTP status that each gRPC code stands for.
func grpcOutcome(status string) Outcome {
	code, err := strconv.ParseUint(status, 10, 32)
	if err != nil || codes.Code(code) > codes.Unauthenticated {
		return serverError
	}
	switch codes.Code(code) {
	case codes.DeadlineExceeded, codes.Unavailable:
		return gatewayError
	case codes.Unknown, codes.Unimplemented, codes.Internal, codes.DataLoss:
		return serverError
	}
	return succeeded
}

// Failed returns the outcome of an error from a dial or a round trip.
// Any error may be given: those that are not the endpoint's doing are not counted.
func Failed(err error) Outcome {
	if failure, ok := errors.AsType[*message.UpstreamError](err); ok {
		if failure.Reason == message.Overflow || failure.Reason == message.LocalStreamReset {
			return ignored
		}
		return unanswered
	}
	if timeout, ok := errors.AsType[message.Timeout](err); ok && (timeout == message.RouteTimeout || timeout == message.PerTryTimeout) {
		return unanswered
	}
	return ignored
}

// WatchBody returns a response's body, and counts a failure if the endpoint cuts it short.
// As in Envoy, a stream that outlasts the route's timeout is not the endpoint's fault.
func (h *Host) WatchBody(body message.Body) message.Body {
	b, ok := h.detector.bodies.Get().(*watchedBody)
	if !ok {
		b = new(watchedBody)
	}
	*b = watchedBody{Body: body, host: h}
	return b
}

type watchedBody struct {
	message.Body
	host  *Host
	ended bool
}

func (b *watchedBody) Next() ([]byte, error) {
	chunk, err := b.Body.Next()
	if err != nil && !b.ended {
		b.ended = true
		if _, reset := errors.AsType[*message.UpstreamError](err); reset {
			b.host.Observe(Failed(err))
		}
	}
	return chunk, err
}

func (b *watchedBody) Close() {
	b.Body.Close()
	spare := &b.host.detector.bodies
	*b = watchedBody{}
	spare.Put(b)
}
