package http3

import (
	"errors"
	"fmt"

	"github.com/quic-go/quic-go"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/codec/section"
)

// errorCode ends a stream or a connection (RFC 9114, section 8.1, and RFC 9204, section 6).
type errorCode uint64

const (
	codeNoError              errorCode = 0x100
	codeInternalError        errorCode = 0x102
	codeStreamCreationError  errorCode = 0x103
	codeClosedCriticalStream errorCode = 0x104
	codeFrameUnexpected      errorCode = 0x105
	codeFrameError           errorCode = 0x106
	codeExcessiveLoad        errorCode = 0x107
	codeIDError              errorCode = 0x108
	codeSettingsError        errorCode = 0x109
	codeMissingSettings      errorCode = 0x10a
	codeRequestRejected      errorCode = 0x10b
	codeRequestCancelled     errorCode = 0x10c
	codeRequestIncomplete    errorCode = 0x10d
	codeMessageError         errorCode = 0x10e
	codeConnectError         errorCode = 0x10f
	codeDecompressionFailed  errorCode = 0x200
	codeEncoderStreamError   errorCode = 0x201
)

var (
	errGoingAway    = errors.New("http3: the upstream sent GOAWAY")
	errNoResponse   = errors.New("http3: the stream ended without a response")
	errInterimFlood = errors.New("http3: there are too many 1xx responses")
	errNoUpgrades   = errors.New("http3: the upstream does not accept extended CONNECT; enable it there, or use HTTP/1.1 for upgrades")

	errTruncated   = &connError{codeFrameError, "a stream ends within a frame"}
	errUnexpected  = &connError{codeFrameUnexpected, "a frame is out of place"}
	errResetFlood  = &connError{codeExcessiveLoad, "too many premature resets"}
	errUndecodable = &connError{codeDecompressionFailed, "a field section cannot be decoded"}
)

// connError is a breach by the peer that ends the connection. The peer is told the reason.
type connError struct {
	code   errorCode
	reason string
}

func (e *connError) Error() string { return fmt.Sprintf("http3: %s (%#x)", e.reason, uint64(e.code)) }

func (*connError) Unwrap() error { return codec.ErrBreach }

// malformed is a breach by the peer that ends one stream. It never quotes the message.
type malformed section.Fault

func (m malformed) Error() string { return m.badRequest().Details }

func (m malformed) isOverLimit() bool {
	return section.Fault(m) == section.TooLarge || section.Fault(m) == section.TooMany
}

func (m malformed) code() errorCode {
	if m.isOverLimit() {
		return codeExcessiveLoad
	}
	return codeMessageError
}

func (m malformed) badRequest() *codec.BadRequest {
	const tooLarge = "Request Header Fields Too Large"
	switch section.Fault(m) {
	case section.TooLarge:
		return &codec.BadRequest{Status: 431, Body: tooLarge, Details: "http3.headers_too_large"}
	case section.TooMany:
		return &codec.BadRequest{Status: 431, Body: tooLarge, Details: "http3.too_many_headers"}
	case section.BadContentLength:
		return &codec.BadRequest{Status: 400, Body: "Bad Request", Details: "http3.inconsistent_content_length"}
	}
	return &codec.BadRequest{Status: 400, Body: "Bad Request", Details: "http3.invalid_header_field"}
}

// reset ends both directions of a stream, without blocking.
func reset(stream *quic.Stream, code errorCode) {
	stream.CancelWrite(quic.StreamErrorCode(code))
	stream.CancelRead(quic.StreamErrorCode(code))
}

// peerReset returns the code with which the peer ended a direction of a stream, if err says so.
func peerReset(err error) (errorCode, bool) {
	if ended, ok := errors.AsType[*quic.StreamError](err); ok && ended.Remote {
		return errorCode(ended.ErrorCode), true
	}
	return 0, false
}

// closedInOrder reports whether err is the end of a connection that had no fault, and if so whether the peer chose it.
func closedInOrder(err error) (orderly, byPeer bool) {
	if closed, ok := errors.AsType[*quic.ApplicationError](err); ok {
		return errorCode(closed.ErrorCode) == codeNoError || closed.ErrorCode == 0, closed.Remote
	}
	return false, false
}
