package message

import "errors"

// ErrNoHealthyUpstream means that a cluster has no endpoint to try.
var ErrNoHealthyUpstream = errors.New("no healthy upstream")

// ResetReason is why an upstream gave no response, or only part of one.
type ResetReason uint8

// The reasons that Envoy tells apart.
const (
	// ConnectFailure covers the TLS handshake too.
	ConnectFailure ResetReason = iota
	ConnectTimeout
	ConnectionTerminated
	RemoteReset
	// RefusedStream is the upstream's promise that it did not process the request.
	RefusedStream
	ProtocolError
	// Overflow is an open circuit breaker.
	Overflow
	// LocalConnectFailure is a connection that we could not attempt, as without its secret.
	LocalConnectFailure
	// LocalStreamReset is a request that we could not send, or gave up on.
	LocalStreamReset
)

var resetReasons = [...]struct {
	text string
	flag Flags
}{
	ConnectFailure:       {"remote connection failure", UpstreamConnectionFailure},
	ConnectTimeout:       {"connection timeout", UpstreamConnectionFailure},
	ConnectionTerminated: {"connection termination", UpstreamConnectionTermination},
	RemoteReset:          {"remote reset", UpstreamRemoteReset},
	RefusedStream:        {"remote refused stream reset", UpstreamRemoteReset},
	ProtocolError:        {"protocol error", UpstreamProtocolError},
	Overflow:             {"overflow", UpstreamOverflow},
	LocalConnectFailure:  {"local connection failure", UpstreamConnectionFailure},
	LocalStreamReset:     {"local reset", LocalReset},
}

// String returns Envoy's words for the reason.
func (r ResetReason) String() string { return resetReasons[r].text }

// Flag returns the response flag that goes with the reason.
func (r ResetReason) Flag() Flags { return resetReasons[r].flag }

// UpstreamError is the failure of one attempt, from RoundTrip or from the response's body.
// A cancelled attempt fails with its cause instead.
type UpstreamError struct {
	Reason ResetReason
	// Transport is Envoy's "transport failure reason". The client sees it.
	Transport string
	// Sent is true if any of the request may have reached the upstream.
	Sent bool
	// Replayable is true if another connection can safely carry the request as it is:
	// its body is untouched, and the upstream either did not process it, or closed a
	// reused connection without answering an idempotent request.
	Replayable bool
	// Err is the underlying cause, for logs. It may be nil.
	Err error
}

func (e *UpstreamError) Error() string {
	switch {
	case e.Err != nil:
		return e.Reason.String() + ": " + e.Err.Error()
	case e.Transport != "":
		return e.Reason.String() + ": " + e.Transport
	}
	return e.Reason.String()
}

func (e *UpstreamError) Unwrap() error { return e.Err }
