package e2e

import (
	"fmt"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"
)

// tokenEndpoint issues short tokens for client credentials, and can go down.
type tokenEndpoint struct {
	t                    *testing.T
	socket, clientSecret string
	life                 time.Duration
	server               *http.Server
	expiries             sync.Map
}

func (e *tokenEndpoint) start() {
	server, listener := &http.Server{Handler: e, ReadHeaderTimeout: patience}, must(net.Listen("unix", e.socket))(e.t)
	go func() { _ = server.Serve(listener) }()
	e.server = server
	e.t.Cleanup(e.stop)
}

func (e *tokenEndpoint) stop() { _ = e.server.Close() }

func (e *tokenEndpoint) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	id, secret, _ := r.BasicAuth()
	if id != "gateway" || secret != e.clientSecret || r.PostFormValue("grant_type") != "client_credentials" || r.PostFormValue("scope") != "read write" {
		http.Error(w, `{"error": "invalid_client"}`, http.StatusUnauthorized)
		return
	}
	token := newSecret()
	e.expiries.Store(token, time.Now().Add(e.life))
	w.Header().Set("Content-Type", "application/json")
	_, _ = fmt.Fprintf(w, `{"access_token": %q, "token_type": "Bearer", "expires_in": %d}`, token, int(e.life.Seconds()))
}

func (e *tokenEndpoint) expiryOf(r *http.Request) time.Time {
	expiry, known := e.expiries.Load(strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "))
	if !known {
		e.t.Fatal("the upstream saw a token that was never issued")
	}
	return expiry.(time.Time)
}

// https://github.com/envoyproxy/envoy/issues/44674
func TestIdentityProviderIsDownAtRenewal(t *testing.T) {
	t.Parallel()
	const outage = 10 * time.Second
	idp := &tokenEndpoint{t: t, socket: socketPath(t), clientSecret: newSecret(), life: 4 * time.Second}
	idp.start()
	u := startUpstream(t, nil)
	source := extension("oauth2", "http.injected_credentials.oauth2.v3.OAuth2",
		`token_endpoint: {uri: "http://idp.test/token", cluster: idp, timeout: 3s}`,
		"scopes: [read, write]",
		"client_credentials: {client_id: gateway, client_secret: {name: client-secret}}")
	p := startProxy(t, bootstrap{
		listeners: []listener{{filters: []string{injectorOf("overwrite: true", source)}}},
		clusters:  []cluster{u.cluster(h1), {name: "idp", endpoints: []string{idp.socket}}},
		secrets:   []string{staticToken("client-secret", inline(idp.clientSecret))},
	}.String())
	c := p.client(h1)
	idp.stop()
	wentDown := time.Now()

	// Each verdict uses the time on the safe side of its request, so a slow machine cannot fail it.
	var expiry time.Time
	eventually(t, "the outage is over", func() bool {
		sent := time.Now()
		if got := c.get("/"); got.status == 200 {
			if expiry = idp.expiryOf(u.last(t)); sent.After(expiry) {
				t.Fatalf("a token was sent %v after it expired", sent.Sub(expiry))
			}
		} else {
			got.want(t, 401, missingCredential)
			if left := time.Until(expiry); left > time.Second {
				t.Fatalf("a request was refused while its token had %v left", left)
			}
		}
		return time.Since(wentDown) > outage
	})
	wantEqual(t, "the first token was used", expiry.IsZero(), false)
	c.get("/").want(t, 401, missingCredential)
	p.waitLog("warning", "idp.test")

	idp.start()
	eventually(t, "requests succeed again", func() bool { return c.get("/").status == 200 })
	wantEqual(t, "the token is a new one", idp.expiryOf(u.last(t)).After(expiry), true)
}
