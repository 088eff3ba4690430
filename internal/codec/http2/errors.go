package http2

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/net/http2"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/codec/section"
)

var (
	errDrained     = errors.New("http2: the connection was drained")
	errClosed      = errors.New("http2: the connection was closed")
	errKeepalive   = errors.New("http2: the peer did not answer a keepalive PING in time")
	errBodyClosed  = errors.New("http2: the body was closed")
	errNoUpgrades  = errors.New("http2: the upstream does not accept extended CONNECT; enable it there, or use HTTP/1.1 for upgrades")
	errStreamLimit = errors.New("http2: the upstream lowered its limit on streams")
	errGoingAway   = errors.New("http2: the upstream sent GOAWAY")
)

// connError is a breach by the peer that ends the connection. The peer is told the reason.
type connError struct {
	code   http2.ErrCode
	reason string
}

func (e *connError) Error() string { return fmt.Sprintf("http2: %s (%v)", e.reason, e.code) }

func (*connError) Unwrap() error { return codec.ErrBreach }

func protocolError(reason string) error { return &connError{http2.ErrCodeProtocol, reason} }

func floodError(of string) error { return &connError{http2.ErrCodeEnhanceYourCalm, "too many " + of} }

// violation is a breach by the peer that ends one stream. It never quotes the message.
type violation uint8

const (
	noViolation      = violation(section.NoFault)
	badField         = violation(section.BadField)
	badPseudoHeader  = violation(section.BadPseudoHeader)
	badHost          = violation(section.BadHost)
	connectionField  = violation(section.ConnectionField)
	badContentLength = violation(section.BadContentLength)
	headersTooLarge  = violation(section.TooLarge)
	tooManyHeaders   = violation(section.TooMany)
)

const (
	badSequence = violation(section.NumFaults) + iota
	badFraming
	afterEnd
	flowViolation
	tooManyInterims
)

var violations = [...]struct {
	code http2.ErrCode
	// details are Envoy's, for the access log.
	details, text string
}{
	badField:         {http2.ErrCodeProtocol, "http2.invalid.header.field", "a field has a forbidden character"},
	badPseudoHeader:  {http2.ErrCodeProtocol, "http2.invalid.header.field", "a pseudo-header is missing, misplaced, repeated or invalid"},
	badHost:          {http2.ErrCodeProtocol, "http2.invalid.header.field", "the host is invalid or ambiguous"},
	connectionField:  {http2.ErrCodeProtocol, "http2.invalid.header.field", "a field is specific to HTTP/1 connections"},
	badContentLength: {http2.ErrCodeProtocol, "http2.violation.of.messaging.rule", "content-length is invalid or differs from the body's length"},
	badSequence:      {http2.ErrCodeProtocol, "http2.violation.of.messaging.rule", "HEADERS and DATA frames are out of order"},
	badFraming:       {http2.ErrCodeProtocol, "http2.violation.of.messaging.rule", "a frame is invalid"},
	afterEnd:         {http2.ErrCodeStreamClosed, "http2.violation.of.messaging.rule", "a frame follows the end of the stream"},
	flowViolation:    {http2.ErrCodeFlowControl, "http2.violation.of.messaging.rule", "a flow-control window was exceeded"},
	tooManyInterims:  {http2.ErrCodeEnhanceYourCalm, "http2.violation.of.messaging.rule", "there are too many 1xx responses"},
	headersTooLarge:  {http2.ErrCodeEnhanceYourCalm, "http2.header_list_size_too_large", "the headers are too large"},
	tooManyHeaders:   {http2.ErrCodeEnhanceYourCalm, "http2.too_many_headers", "there are too many headers"},
}

func (v violation) Error() string { return "http2: " + violations[v].text }

func (v violation) isOverLimit() bool { return v == headersTooLarge || v == tooManyHeaders }

// peerReset is the peer's RST_STREAM.
type peerReset http2.ErrCode

func (r peerReset) Error() string {
	return "http2: the peer reset the stream with " + http2.ErrCode(r).String()
}

// connLost is the end of a stream's connection.
type connLost struct{ cause error }

func (e *connLost) Error() string { return e.cause.Error() }

func isTimeout(err error) bool { return errors.Is(err, os.ErrDeadlineExceeded) }
