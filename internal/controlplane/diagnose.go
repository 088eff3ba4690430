package controlplane

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/sendling/sendling/internal/compile"
)

// refusal is why a server is out of reach for want of a credential. It holds none of the
// server's own words, which may quote one.
type refusal struct {
	server string
	// answer is how the server refused. It is empty if there was nothing to present.
	answer      string
	credentials []blamed
}

// blamed is a credential that was refused, or is missing.
type blamed struct {
	kind    compile.CredentialKind
	name    string
	expires time.Time
}

// httpRefusal is status 401 or 403.
type httpRefusal int

func (r httpRefusal) Error() string { return fmt.Sprintf("HTTP status %d", int(r)) }

// diagnose returns nil unless credentials are why an attempt ended in err.
func diagnose(server string, err error, credentials []watched) *refusal {
	held, missing := make(map[compile.CredentialKind][]blamed), make(map[compile.CredentialKind][]blamed)
	for _, c := range credentials {
		state, group := c.State(), missing
		if state.Held {
			group = held
		}
		group[state.Kind] = append(group[state.Kind], blamed{state.Kind, c.Name(), state.Expires})
	}
	const token, certificate = compile.TokenCredential, compile.CertificateCredential
	switch alert, denial := certificateAlertIn(err), denialIn(err); {
	case len(missing[certificate]) > 0:
		// No handshake is tried without it.
		return &refusal{server, "", missing[certificate]}
	case alert != "":
		return &refusal{server, alert, held[certificate]}
	case denial == "":
		return nil
	case len(missing[token]) > 0:
		// The denial is our own, or else that of a call without the token.
		return &refusal{server, "", missing[token]}
	default:
		return &refusal{server, denial, slices.Concat(held[token], held[certificate])}
	}
}

func denialIn(err error) string {
	if refused, ok := errors.AsType[httpRefusal](err); ok {
		return refused.Error()
	}
	if code := status.Code(err); code == codes.Unauthenticated || code == codes.PermissionDenied {
		return "gRPC status " + code.String()
	}
	return ""
}

// certificateAlertIn goes by text: crypto/tls does not export the type of a peer's alert,
// and grpc-go keeps nothing else of it.
func certificateAlertIn(err error) string {
	if remote, ok := errors.AsType[*net.OpError](err); ok {
		err = remote
	}
	// From RFC 8446, section 6.2: those that concern a certificate, or access by it.
	for _, alert := range []tls.AlertError{42, 43, 44, 45, 46, 48, 49, 51, 116} {
		if strings.Contains(fmt.Sprint(err), "remote error: "+alert.Error()) {
			return "TLS alert: " + strings.TrimPrefix(alert.Error(), "tls: ")
		}
	}
	return ""
}

// describe words r as it stands at a time.
func (r *refusal) describe(now time.Time) string {
	var names []string
	for _, c := range r.credentials {
		names = append(names, fmt.Sprintf("%s %q (%s)", c.kind, c.name, c.describeExpiry(now, r.answer == "")))
	}
	switch list := strings.Join(names, " and "); {
	case r.answer == "":
		return fmt.Sprintf("%s cannot be called without %s", r.server, list)
	case list == "":
		return fmt.Sprintf("%s answered %s, and may want a credential that is not configured", r.server, r.answer)
	default:
		return fmt.Sprintf("%s rejected %s with %s", r.server, list, r.answer)
	}
}

func (c blamed) describeExpiry(now time.Time, missing bool) string {
	switch at := c.expires.UTC().Format(time.RFC3339); {
	case !c.expires.IsZero() && !c.expires.After(now):
		return "expired at " + at
	case missing:
		return "it has not arrived, or is empty or unusable"
	case c.expires.IsZero():
		return "expiry unknown"
	default:
		return "expires at " + at
	}
}
