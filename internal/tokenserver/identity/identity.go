// Package identity finds out who is calling the token server.
package identity

import (
	"crypto/x509"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/golang-jwt/jwt/v5"

	"github.com/sendling/sendling/internal/due"
	"github.com/sendling/sendling/internal/oidc"
)

// ErrUnavailable marks a credential that could not be judged, which is no word against it.
var ErrUnavailable = oidc.ErrUnavailable

// Process is the other end of a Unix socket, as the kernel gives it.
type Process struct{ UID, GID uint32 }

// Evidence is what a caller has shown.
type Evidence struct {
	// Listener is the protocol and the address that were called.
	Listener string
	// Remote is the caller's address, if it has one.
	Remote  string
	Process *Process
	// Chain is unverified, but the caller holds the key of its first certificate.
	Chain  []*x509.Certificate
	Bearer string
}

// Identity is what has been verified of a caller.
type Identity struct {
	Process *Process
	SPIFFE  string
	// Claims are the bearer token's, under the name of each provider that accepts it.
	Claims map[string]jwt.MapClaims
	// ServiceAccount is NAMESPACE/NAME.
	ServiceAccount string
	// Expires is when the first of the credentials ends. The zero time is never.
	Expires time.Time

	// bearerRules accepted the bearer token, until bearerExpires. They are zero if none did.
	bearerRules   int
	bearerExpires time.Time
}

func (id *Identity) endBy(end time.Time) { id.Expires = due.Earlier(id.Expires, end) }

// LogValue implements slog.LogValuer.
func (id Identity) LogValue() slog.Value {
	var attrs []slog.Attr
	if id.Process != nil {
		attrs = append(attrs, slog.Uint64("uid", uint64(id.Process.UID)), slog.Uint64("gid", uint64(id.Process.GID)))
	}
	if id.SPIFFE != "" {
		attrs = append(attrs, slog.String("spiffe", id.SPIFFE))
	}
	if providers := slices.Sorted(maps.Keys(id.Claims)); len(providers) > 0 {
		subject, _ := id.Claims[providers[0]].GetSubject()
		attrs = append(attrs, slog.String("jwt_provider", providers[0]), slog.String("jwt_subject", subject))
	}
	if id.ServiceAccount != "" {
		attrs = append(attrs, slog.String("service_account", id.ServiceAccount))
	}
	return slog.GroupValue(attrs...)
}
