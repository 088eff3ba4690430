package peering

import (
	"context"
	"errors"
	"strings"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/tunnel"
)

// ErrNoToken means that no CONNECT was sent.
var ErrNoToken = errors.New("the bearer token is missing or expired")

// Open opens a tunnel with the token in its Authorization header, or with none if handle is
// nil. It tries once more if the peer refuses a token that its source then replaces.
func Open(ctx context.Context, pool *tunnel.Pool, req tunnel.Request, handle *secret.Handle[secret.Token]) (*tunnel.Conn, error) {
	if handle == nil {
		return pool.Open(ctx, req)
	}
	token, ok := handle.Load()
	if !ok {
		return nil, ErrNoToken
	}
	conn, err := pool.Open(ctx, bearing(req, token))
	if refusal, ok := errors.AsType[*tunnel.RefusedError](err); !ok || refusal.Status != 401 {
		return conn, err
	}
	if fetched := handle.Refresh(token); fetched != nil {
		select {
		case <-fetched:
		case <-ctx.Done():
		}
	}
	if latest, ok := handle.Load(); ok && latest.Value() != token.Value() {
		return pool.Open(ctx, bearing(req, latest))
	}
	return nil, err
}

func bearing(req tunnel.Request, token *secret.Token) tunnel.Request {
	// A secret that credential_injector shares may have the scheme already.
	const scheme = "Bearer "
	value := token.Value()
	if len(value) < len(scheme) || !strings.EqualFold(value[:len(scheme)], scheme) {
		value = scheme + value
	}
	req.Header = req.Header.Clone()
	req.Header.SetField(message.Field{Name: "authorization", Value: value, Secrecy: message.Credential})
	return req
}
