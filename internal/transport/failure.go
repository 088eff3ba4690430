package transport

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"syscall"
)

// role is a party to a handshake, as logs name it.
type role string

const (
	us       role = "sendling"
	client   role = "client"
	upstream role = "upstream"
)

type failureKind uint8

const (
	// negotiation is any failure that is not of another kind.
	negotiation failureKind = iota
	untrusted
	wrongName
	wrongHash
	noCertificate
	secretMissing
	// hungUp is a connection that the peer ended without a word.
	hungUp
	timedOut
	// abandoned is a handshake that we no longer wanted.
	abandoned
)

// failure is a failed handshake.
type failure struct {
	kind      failureKind
	refusedBy role
	// reason is for the operator.
	reason string
	// alert is the one that the peer sent, if any.
	alert *alert
	cause error
}

func (f *failure) Error() string { return "TLS handshake failed: " + f.reason }

func (f *failure) Unwrap() error { return f.cause }

func missingSecret(name string) *failure {
	return &failure{kind: secretMissing, refusedBy: us, reason: fmt.Sprintf("secret %q has no value yet; check its source", name)}
}

func unusableBundle(defect string) *failure {
	return &failure{kind: untrusted, refusedBy: us, reason: "the CA bundle " + defect}
}

// transportText is Envoy's transport failure reason. Clients see it, so it is made of
// fixed words only.
func (f *failure) transportText() string {
	var detail string
	switch {
	case f.kind == secretMissing:
		return "TLS error: Secret is not supplied by SDS"
	case f.kind == untrusted || f.kind == wrongName || f.kind == wrongHash:
		detail = "268435581:SSL routines:OPENSSL_internal:CERTIFICATE_VERIFY_FAILED"
	case f.kind == hungUp:
		detail = "33554536:system library:OPENSSL_internal:Connection reset by peer"
	case f.alert != nil:
		const firstAlertCode = 268436456
		detail = fmt.Sprintf("%d:SSL routines:OPENSSL_internal:%s", firstAlertCode+int(f.alert.code), f.alert.name)
	case isNotTLS(f.cause):
		detail = "268435703:SSL routines:OPENSSL_internal:WRONG_VERSION_NUMBER"
	default:
		detail = "268435610:SSL routines:OPENSSL_internal:HANDSHAKE_FAILURE_ON_CLIENT_HELLO"
	}
	return "TLS_error:|" + detail + ":TLS_error_end"
}

// diagnose explains the error of a handshake with peer.
func diagnose(ctx context.Context, err error, peer role) *failure {
	if refusal, ok := errors.AsType[*failure](err); ok {
		return refusal
	}
	if refusal := diagnoseAlert(err, peer); refusal != nil {
		return refusal
	}
	f := &failure{refusedBy: us, cause: err}
	switch {
	case errors.Is(ctx.Err(), context.DeadlineExceeded), errors.Is(context.Cause(ctx), context.DeadlineExceeded),
		errors.Is(err, os.ErrDeadlineExceeded):
		f.kind, f.reason = timedOut, fmt.Sprintf("the %s did not finish the handshake in time", peer)
	case ctx.Err() != nil, errors.Is(err, net.ErrClosed):
		f.kind, f.reason = abandoned, "the connection was no longer wanted"
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, syscall.ECONNRESET), errors.Is(err, syscall.EPIPE):
		f.kind, f.refusedBy = hungUp, peer
		f.reason = fmt.Sprintf("the %s closed the connection without saying why; it may not expect TLS, or may want another server name", peer)
	case isNotTLS(err):
		f.reason = fmt.Sprintf("the %s does not speak TLS on this port", peer)
	// crypto/tls gives the next two no type.
	case strings.Contains(err.Error(), "client didn't provide a certificate"):
		f.kind, f.reason = noCertificate, "the client sent no certificate, and one is required; it may have none that this bundle's CAs signed"
	case peer == client && strings.Contains(err.Error(), "bad record MAC"):
		f.reason = "the client sent a record that does not decrypt, which is how some TLS 1.3 clients refuse our certificate"
	default:
		f.reason = clip(strings.TrimPrefix(err.Error(), "tls: "))
	}
	return f
}

func isNotTLS(err error) bool {
	header, ok := errors.AsType[tls.RecordHeaderError](err)
	return ok && header.Conn != nil
}
