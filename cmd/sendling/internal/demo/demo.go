// Package demo runs the real proxy between the real token server, an identity provider and two
// upstreams, all on this machine, and checks each thing that it shows.
package demo

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"time"

	"github.com/sendling/sendling/internal/telemetry/logging"
)

const (
	caller = "alice"
	// tourTimeout is far more than the tour needs. It only keeps a broken one from hanging.
	tourTimeout = time.Minute
)

// tour is a client's walk past the stage.
type tour struct {
	*stage
	out     io.Writer
	client  *http.Client
	gateway string
	jwt     string
}

// Run gives the tour, and then serves until ctx ends unless once is set.
func Run(ctx context.Context, out io.Writer, once bool) error {
	s := &stage{}
	defer s.stop()
	if err := s.start(ctx, slog.New(logging.NewHandler(out, slog.LevelWarn))); err != nil {
		return fmt.Errorf("the demo could not start: %w", err)
	}
	jwt, err := s.identity.issue(caller)
	if err != nil {
		return err
	}
	t := &tour{
		stage: s, out: out, jwt: jwt,
		client:  &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: loadClients}},
		gateway: "http://" + s.proxy.ListenerAddr("gateway").String(),
	}
	defer t.client.CloseIdleConnections()
	if err := t.walk(ctx); err != nil {
		return err
	}
	if once {
		return nil
	}
	t.say("\nStill serving; Ctrl-C stops it. Try:\n")
	t.say("  curl %s/billing -H 'Authorization: Bearer %s'", t.gateway, t.jwt)
	t.say("  curl http://%s/config_dump", s.proxy.AdminAddr())
	<-ctx.Done()
	return nil
}

func (t *tour) walk(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, tourTimeout)
	defer cancel()
	t.say("Sendling is listening on %s, in front of two APIs.", t.gateway)
	t.say("  orders             127.0.0.1:%-5d  wants its own token", t.addresses.OrdersPort)
	t.say("  billing            127.0.0.1:%-5d  wants another, and mTLS under its own CA", t.addresses.BillingPort)
	t.say("  token server       a Unix socket    gives the proxy tokens, a certificate and a CA bundle")
	t.say("  identity provider  127.0.0.1:%-5d  signs callers' JWTs", t.addresses.IdentityPort)
	for i, step := range []struct {
		title string
		run   func(context.Context) error
	}{
		{"A caller without a JWT is refused", t.showRefusal},
		{"With one, each upstream gets its own token, which the caller never sees", t.showTokens},
		{"Secrets rotate under load", t.showRotation},
	} {
		t.say("\n%d. %s", i+1, step.title)
		if err := step.run(ctx); err != nil {
			return fmt.Errorf("step %d did not hold: %w", i+1, err)
		}
	}
	t.say("\nEvery step held.")
	return nil
}

func (t *tour) showRefusal(ctx context.Context) error {
	status, body, err := t.get(ctx, t.orders, "")
	if err != nil {
		return err
	}
	t.say("   GET /orders   %d %s", status, body)
	if status != http.StatusUnauthorized {
		return errors.New("the request was not refused with 401")
	}
	return nil
}

func (t *tour) showTokens(ctx context.Context) error {
	for _, u := range []*upstream{t.orders, t.billing} {
		got, err := t.call(ctx, u)
		if err != nil {
			return err
		}
		mTLS := ""
		if got.ClientCertificate != "" {
			mTLS = ", over mTLS as " + got.ClientCertificate
		}
		t.say("   GET /%-8s 200 %s saw its token #%d, for %s%s", u.name, got.Upstream, got.TokenNumber, got.Caller, mTLS)
	}
	return nil
}

// call makes an authenticated request, which has to succeed.
func (t *tour) call(ctx context.Context, u *upstream) (got receipt, err error) {
	status, body, err := t.get(ctx, u, t.jwt)
	if err != nil {
		return got, err
	}
	if status != http.StatusOK || json.Unmarshal(body, &got) != nil || got.Upstream != u.name || got.Caller != caller {
		return got, fmt.Errorf("GET /%s answered %d %s", u.name, status, body)
	}
	return got, nil
}

func (t *tour) get(ctx context.Context, u *upstream, jwt string) (status int, body []byte, err error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, t.gateway+"/"+u.name, nil)
	if err != nil {
		return 0, nil, err
	}
	if jwt != "" {
		req.Header.Set("Authorization", "Bearer "+jwt)
	}
	resp, err := t.client.Do(req)
	if err != nil {
		return 0, nil, err
	}
	defer resp.Body.Close()
	body, err = io.ReadAll(resp.Body)
	return resp.StatusCode, body, err
}

func (t *tour) say(format string, args ...any) { _, _ = fmt.Fprintf(t.out, format+"\n", args...) }
