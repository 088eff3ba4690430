package identity

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/sendling/sendling/internal/jwks"
	"github.com/sendling/sendling/internal/source"
)

const (
	keysFreshFor = 5 * time.Minute
	// keysUsableFor is how long keys outlast their provider's outage.
	keysUsableFor = 24 * time.Hour
	// fetchSpacing keeps callers who make up key IDs from flooding the provider.
	fetchSpacing    = 5 * time.Second
	fetchTimeout    = 5 * time.Second
	maxDocumentSize = 1 << 20
)

// keyOrigin is where keys are fetched. Without a URL, that is discovered at the issuer.
type keyOrigin struct{ issuer, url string }

// remoteKeys is a key set that is fetched when a caller needs it.
type remoteKeys struct {
	origin keyOrigin
	log    *slog.Logger
	// turn is held by the one caller who may fetch.
	turn  chan struct{}
	state atomic.Pointer[keyState]
}

type keyState struct {
	keys           *jwks.Set
	fetched, tried time.Time
	// err is the outcome of the last try.
	err error
}

func newRemoteKeys(origin keyOrigin, log *slog.Logger) *remoteKeys {
	r := &remoteKeys{origin: origin, log: log, turn: make(chan struct{}, 1)}
	r.state.Store(new(keyState))
	return r
}

func (s *keyState) serves(kid string) bool {
	return s.keys != nil && time.Since(s.fetched) < keysUsableFor && (kid == "" || s.keys.Has(kid) || s.keys.Has(""))
}

// get returns keys among which is kid, or else the provider's fresh word that it has no such key.
func (r *remoteKeys) get(ctx context.Context, kid string, ca *source.Feed) (*jwks.Set, error) {
	state := r.state.Load()
	if state.serves(kid) && (time.Since(state.fetched) < keysFreshFor || len(r.turn) > 0) {
		return state.keys, nil
	}
	select {
	case r.turn <- struct{}{}:
		defer func() { <-r.turn }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	asked := state
	if state = r.state.Load(); time.Since(state.tried) >= fetchSpacing {
		// Others wait for this fetch too, so it outlives a caller who gives up.
		state = r.refresh(context.WithoutCancel(ctx), *state, ca)
	}
	switch {
	case state.serves(kid):
		return state.keys, nil
	case state.err != nil:
		return nil, state.err
	case state == asked:
		return nil, errors.New("its key is unknown, and the keys were fetched a moment ago")
	}
	return state.keys, nil
}

func (r *remoteKeys) refresh(ctx context.Context, state keyState, ca *source.Feed) *keyState {
	keys, err := r.fetch(ctx, ca)
	if state.tried, state.err = time.Now(), err; err == nil {
		state.keys, state.fetched = keys, state.tried
	} else {
		r.log.Warn("keys could not be fetched", "error", err.Error())
	}
	r.state.Store(&state)
	return &state
}

func (r *remoteKeys) fetch(ctx context.Context, ca *source.Feed) (*jwks.Set, error) {
	ctx, cancel := context.WithTimeout(ctx, fetchTimeout)
	defer cancel()
	transport := &http.Transport{DisableKeepAlives: true}
	if ca != nil {
		bundle, err := ca.Need()
		if err != nil {
			return nil, err
		}
		transport.TLSClientConfig = &tls.Config{RootCAs: poolOf(bundle.Roots())}
	}
	location, err := r.locate(ctx, transport)
	if err != nil {
		return nil, fmt.Errorf("OpenID discovery: %w", err)
	}
	document, err := download(ctx, transport, location)
	if err != nil {
		return nil, fmt.Errorf("the key set: %w", err)
	}
	return jwks.Parse(document, nil)
}

func (r *remoteKeys) locate(ctx context.Context, transport *http.Transport) (string, error) {
	if r.origin.url != "" {
		return r.origin.url, nil
	}
	document, err := download(ctx, transport, strings.TrimSuffix(r.origin.issuer, "/")+"/.well-known/openid-configuration")
	if err != nil {
		return "", err
	}
	var found struct {
		Issuer string `json:"issuer"`
		Keys   string `json:"jwks_uri"`
	}
	if json.Unmarshal(document, &found) != nil || found.Issuer != r.origin.issuer {
		return "", errors.New("the reply is not this issuer's document; check the issuer, or give jwks_url")
	}
	if err := checkKeyURL(found.Keys); err != nil {
		return "", fmt.Errorf("jwks_uri: %w", err)
	}
	return found.Keys, nil
}

// download follows no redirect.
func download(ctx context.Context, transport *http.Transport, location string) ([]byte, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, location, nil)
	if err != nil {
		return nil, err
	}
	resp, err := transport.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("the server answered %d", resp.StatusCode)
	}
	return io.ReadAll(io.LimitReader(resp.Body, maxDocumentSize))
}

func checkKeyURL(text string) error {
	u, err := url.Parse(text)
	if err != nil || u.Host == "" || u.User != nil || u.Scheme != "https" && u.Scheme != "http" {
		return errors.New("it is not an https:// URL without a user name")
	}
	if ip, _ := netip.ParseAddr(u.Hostname()); u.Scheme == "http" && !ip.IsLoopback() && u.Hostname() != "localhost" {
		return errors.New("anyone on the way could replace keys that come over http://")
	}
	return nil
}
