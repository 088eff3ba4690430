package secret

import (
	"context"
	"errors"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/secret/renewal"
	"github.com/sendling/sendling/internal/telemetry/logging"
)

const (
	// fetchBound is how long readiness waits for a source's first token.
	fetchBound = 15 * time.Second
	// failureLogInterval spaces out the warnings of a source that keeps failing.
	failureLogInterval = 30 * time.Second
)

// TokenSource fetches tokens, and renews them before they expire.
type TokenSource interface {
	// Run reports to sink until ctx ends.
	Run(ctx context.Context, sink TokenSink)
}

// TokenSink takes what a [TokenSource] fetches. It is safe for concurrent use.
type TokenSink interface {
	// Set replaces the token. One that is nil or empty withdraws it. One that has expired,
	// or cannot be a header's value, counts as a failure.
	Set(token *Token)
	// Fail reports a failed fetch, and leaves the last token in place until it expires.
	// err must quote no secret.
	Fail(err error)
	// Demand says when a peer has refused the token.
	Demand() *renewal.Demand
}

// FetchedToken returns the token that source keeps fresh. Users that give the same key
// share the first one's name and source, which runs until the last of them is released.
// The name is shown in logs; the key is shown nowhere.
func (st *Store) FetchedToken(s compile.Scope, name, key string, source TokenSource) *Handle[Token] {
	id := identity{origin: fetched, kind: tokenKind{}.Field(), name: name, detail: key}
	e := acquire[Token](st, s, tokenKind{}, id, func(e *entry[Token]) bool {
		sink := &tokenSink{entry: e, demand: renewal.NewDemand()}
		e.handle.refresh = func(refused *Token) <-chan struct{} {
			if e.handle.value.Load() != refused {
				return nil
			}
			return sink.demand.Ask()
		}
		st.tasks.Spawn(e.ctx, func(ctx context.Context) { sink.run(ctx, source) })
		return true
	})
	e.await(s, fetchBound)
	return &e.handle
}

// tokenSink feeds an entry.
type tokenSink struct {
	demand *renewal.Demand

	// entry's mutex guards the other fields.
	entry    *entry[Token]
	expiry   *time.Timer
	warnings logging.Throttle
}

func (k *tokenSink) Demand() *renewal.Demand { return k.demand }

func (k *tokenSink) Set(token *Token) {
	switch {
	case token == nil || token.Value() == "":
		token = nil
	case token.expired():
		k.Fail(errors.New("the token had expired when it came"))
		return
	case !httpguts.ValidHeaderFieldValue(token.Value()):
		k.Fail(errors.New(unfitToken))
		return
	}
	e := k.entry
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.ctx.Err() != nil {
		return
	}
	k.warnings.Reset()
	k.stopExpiry()
	if token != nil && !token.expires.IsZero() {
		k.expiry = time.AfterFunc(time.Until(token.expires), k.dropExpired)
	}
	e.set(token)
}

func (k *tokenSink) Fail(err error) {
	e := k.entry
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.ctx.Err() != nil {
		return
	}
	e.recordFailure("", err)
	e.ready.stall(err.Error())
	log := e.log.Debug
	if k.warnings.Allow(failureLogInterval) {
		log = e.log.Warn
	}
	_, held := e.handle.Load()
	log("cannot fetch a token", "error", err.Error(), "last_token_usable", held)
}

// dropExpired tells those who wait for a change. Load does not depend on it.
func (k *tokenSink) dropExpired() {
	e := k.entry
	e.mu.Lock()
	defer e.mu.Unlock()
	if _, usable := e.handle.Load(); !usable && e.ctx.Err() == nil {
		e.drop("it expired before another came")
	}
}

func (k *tokenSink) stopExpiry() {
	if k.expiry != nil {
		k.expiry.Stop()
	}
}

func (k *tokenSink) run(ctx context.Context, source TokenSource) {
	source.Run(ctx, k)
	k.demand.Close()
	// A source may return early, and its token must still expire.
	<-ctx.Done()
	k.entry.mu.Lock()
	defer k.entry.mu.Unlock()
	k.stopExpiry()
}
