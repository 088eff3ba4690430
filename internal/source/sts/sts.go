// Package sts makes google_grpc's sts_service credential out of the token_exchange source.
package sts

import (
	"context"
	"log/slog"
	"strings"
	"sync/atomic"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/controlplane"
	"github.com/sendling/sendling/internal/source"
)

// Exchanger runs exchanges in a pool that knows the kinds file and token_exchange.
type Exchanger struct{ Pool *source.Pool }

// Compile implements [controlplane.Exchanger].
func (e Exchanger) Compile(s compile.Scope, name string, cfg *controlplane.STS) func() controlplane.Exchanged {
	exchange := &secretsv1.TokenExchange{
		Url: cfg.GetTokenExchangeServiceUri(), Audience: cfg.GetAudience(), Resource: cfg.GetResource(),
		Scopes: strings.Fields(cfg.GetScope()), RequestedTokenType: cfg.GetRequestedTokenType(),
		SubjectToken: file(cfg.GetSubjectTokenPath()), SubjectTokenType: cfg.GetSubjectTokenType(),
		ActorTokenType: cfg.GetActorTokenType(),
	}
	if path := cfg.GetActorTokenPath(); path != "" {
		exchange.ActorToken = file(path)
	}
	definition := &secretsv1.Source{Kind: &secretsv1.Source_TokenExchange{TokenExchange: exchange}}

	trial := e.compile(name, definition)
	defer trial.Close()
	for _, problem := range trial.resource.Problems() {
		// There is no connection field here that could allow plaintext.
		fix, _, _ := strings.Cut(problem.Fix, ", or set connection.")
		s.Field(fieldAt(problem.Path)).Fail(problem.Cause, fix)
	}
	return func() controlplane.Exchanged {
		t := e.compile(name, definition)
		_ = t.resource.Start() // Starting a source cannot fail.
		return t
	}
}

func file(path string) *secretsv1.Source {
	return &secretsv1.Source{Kind: &secretsv1.Source_File{File: path}}
}

// fieldAt returns the field of sts_service that became the given part of a source.
func fieldAt(path compile.Path) string {
	field, _, _ := strings.Cut(strings.TrimPrefix(string(path), "token_exchange."), ".")
	switch field {
	case "url":
		return "token_exchange_service_uri"
	case "subject_token", "actor_token":
		return field + "_path"
	}
	return field
}

// compile gives the source a resource of its own, since a service outlives the one that it came in.
func (e Exchanger) compile(name string, definition *secretsv1.Source) token {
	resource := compile.NewResource(compile.Env{Log: slog.New(slog.DiscardHandler)}, "")
	return token{resource, e.Pool.Compile(resource.Scope(), nil, "").Inline(resource.Scope(), name, definition)}
}

type token struct {
	resource *compile.Resource
	feed     *source.Feed
}

func (t token) Token(ctx context.Context) (string, error) {
	if t.feed.Answer(ctx) != nil && ctx.Err() != nil {
		return "", context.Cause(ctx)
	}
	return t.feed.NeedText()
}

func (t token) Refused(text string) { t.feed.Refresh(text) }

func (t token) State() compile.CredentialState {
	status := t.feed.Status()
	return compile.CredentialState{Kind: compile.TokenCredential, Held: status.Held, Expires: status.Expires}
}

// Watch passes over a new reason for having no token, which is no cause to call the server again.
func (t token) Watch(changed func()) (stop func()) {
	var last atomic.Pointer[source.Value]
	value, _ := t.feed.Load()
	last.Store(value)
	return t.feed.Watch(func() {
		if value, _ := t.feed.Load(); last.Swap(value) != value {
			changed()
		}
	})
}

func (t token) Close() { t.resource.Release() }
