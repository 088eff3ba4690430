package oidc

import (
	"context"
	"crypto/tls"
	"crypto/x509"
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
	"github.com/sendling/sendling/internal/telemetry/logging"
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

// Origin is where keys are fetched. Without a URL, that is discovered at the issuer.
type Origin struct{ Issuer, URL string }

// Roots gives the CAs of an issuer's server. A nil Roots stands for the system's.
type Roots func() (*x509.CertPool, error)

// RemoteKeys is a key set that [RemoteKeys.Keep] refreshes, and that is fetched anew for a key that it lacks.
type RemoteKeys struct {
	origin Origin
	log    *slog.Logger
	// turn is held by the one caller who may fetch.
	turn chan struct{}
	// demanded is when a caller last caused a fetch. turn guards it.
	demanded time.Time
	state    atomic.Pointer[keyState]
	warnings logging.Throttle
}

type keyState struct {
	keys    *jwks.Set
	fetched time.Time
	// err is the outcome of the last try.
	err error
}

// NewRemoteKeys fetches nothing yet.
func NewRemoteKeys(origin Origin, log *slog.Logger) *RemoteKeys {
	r := &RemoteKeys{origin: origin, log: log, turn: make(chan struct{}, 1)}
	r.state.Store(new(keyState))
	return r
}

func (s *keyState) serves(kid string) bool {
	return s.keys != nil && time.Since(s.fetched) < keysUsableFor && (kid == "" || s.keys.Has(kid) || s.keys.Has(""))
}

// Origin returns where the keys come from.
func (r *RemoteKeys) Origin() Origin { return r.origin }

// Get returns keys among which is kid, or else the provider's fresh word that it has no such key.
func (r *RemoteKeys) Get(ctx context.Context, kid string, ca Roots) (*jwks.Set, error) {
	state := r.state.Load()
	if state.serves(kid) {
		return state.keys, nil
	}
	select {
	case r.turn <- struct{}{}:
		defer func() { <-r.turn }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	asked := state
	if state = r.state.Load(); !state.serves(kid) && time.Since(r.demanded) >= fetchSpacing {
		// Others wait for this fetch too, so it outlives a caller who gives up.
		defer func() { r.demanded = time.Now() }()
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

func (r *RemoteKeys) refresh(ctx context.Context, state keyState, ca Roots) *keyState {
	keys, err := r.fetch(ctx, ca)
	if ctx.Err() != nil {
		return &state
	}
	if state.err = err; err == nil {
		state.keys, state.fetched = keys, time.Now()
	} else if r.warnings.Allow(keysFreshFor / 10) {
		r.log.Warn("keys could not be fetched", "error", err.Error())
	}
	r.state.Store(&state)
	return &state
}

func (r *RemoteKeys) fetch(ctx context.Context, ca Roots) (*jwks.Set, error) {
	ctx, cancel := context.WithTimeout(ctx, fetchTimeout)
	defer cancel()
	transport := &http.Transport{DisableKeepAlives: true, MaxResponseHeaderBytes: maxDocumentSize}
	if ca != nil {
		roots, err := ca()
		if err != nil {
			return nil, err
		}
		transport.TLSClientConfig = &tls.Config{RootCAs: roots}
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

func (r *RemoteKeys) locate(ctx context.Context, transport *http.Transport) (string, error) {
	if r.origin.URL != "" {
		return r.origin.URL, nil
	}
	document, err := download(ctx, transport, strings.TrimSuffix(r.origin.Issuer, "/")+"/.well-known/openid-configuration")
	if err != nil {
		return "", err
	}
	var found struct {
		Issuer string `json:"issuer"`
		Keys   string `json:"jwks_uri"`
	}
	if json.Unmarshal(document, &found) != nil || found.Issuer != r.origin.Issuer {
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
	document, err := io.ReadAll(io.LimitReader(resp.Body, maxDocumentSize+1))
	if len(document) > maxDocumentSize {
		return nil, fmt.Errorf("the reply is larger than %d MiB; check the URL", maxDocumentSize>>20)
	}
	return document, err
}

// checkKeyURL says why keys cannot be trusted if they come from a URL.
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
