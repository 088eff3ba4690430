package e2e

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
)

// issuer is an identity provider with a JWKS endpoint.
type issuer struct {
	*upstream
	t    *testing.T
	name string
	// failures is how many more fetches will fail.
	failures atomic.Int64

	mu        sync.Mutex
	published []jose.JSONWebKey
}

func startIssuer(t *testing.T, name string) *issuer {
	i := &issuer{t: t, name: name}
	i.upstream = startUpstream(t, func(w http.ResponseWriter, _ *http.Request) {
		if i.failures.Add(-1) >= 0 {
			http.Error(w, "down", http.StatusServiceUnavailable)
			return
		}
		i.mu.Lock()
		defer i.mu.Unlock()
		_ = json.NewEncoder(w).Encode(jose.JSONWebKeySet{Keys: i.published})
	})
	return i
}

func newKey(t *testing.T, id string) jose.JSONWebKey {
	return jose.JSONWebKey{Key: must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))(t), KeyID: id}
}

func (i *issuer) publishKey(id string) jose.JSONWebKey {
	key := newKey(i.t, id)
	i.mu.Lock()
	defer i.mu.Unlock()
	i.published = append(i.published, key.Public())
	return key
}

func (i *issuer) withdrawKeysButLast() {
	i.mu.Lock()
	defer i.mu.Unlock()
	i.published = i.published[len(i.published)-1:]
}

// bearer returns an Authorization value.
func (i *issuer) bearer(key jose.JSONWebKey, subject string, life time.Duration) string {
	signer := must(jose.NewSigner(jose.SigningKey{Algorithm: jose.ES256, Key: key}, nil))(i.t)
	claims := jwt.Claims{Issuer: i.name, Subject: subject, Expiry: jwt.NewNumericDate(time.Now().Add(life))}
	return "Bearer " + must(jwt.Signed(signer).Claims(claims).Serialize())(i.t)
}

func (i *issuer) fetches() int { return len(i.seen()) }

func (i *issuer) cluster() cluster { return cluster{name: i.name, endpoints: []string{i.address()}} }

// provider returns an entry of the providers map.
func (i *issuer) provider(remoteFields, fields string) string {
	uri := fmt.Sprintf(`http_uri: {uri: "%s/keys", cluster: %s, timeout: 30s}`, i.URL, i.name)
	return i.name + ": " + mapping("issuer: "+i.name, "remote_jwks: "+mapping(uri, remoteFields), fields)
}

func jwtFilter(requires string, providers ...string) []string {
	return []string{extension("jwt", "filters.http.jwt_authn.v3.JwtAuthentication",
		"providers: "+mapping(providers...),
		"rules: "+list("{match: {prefix: /public}}", "{match: {prefix: /}, requires: "+requires+"}"))}
}

const needsIDP = "{provider_name: idp}"

func TestKeysAreInHandBeforeReadiness(t *testing.T) {
	t.Parallel()
	u, idp := startUpstream(t, nil), startIssuer(t, "idp")
	key := idp.publishKey("a")
	idp.failures.Store(3)
	p := startProxy(t, gateway(listener{filters: jwtFilter(needsIDP, idp.provider("", ""))}, u.cluster(h1), idp.cluster()))
	wantEqual(t, "fetches before readiness", idp.fetches(), 4)

	p.client(h1).get("/", "Authorization", idp.bearer(key, "alice", time.Hour)).want(t, 200, "ok")
	wantEqual(t, "fetches after the first request", idp.fetches(), 4)
	wantEqual(t, "the token was forwarded", u.last(t).Header.Get("Authorization"), "")
}

func TestJWTRefusals(t *testing.T) {
	forEachPairing(t, func(t *testing.T, down, up protocol) {
		u, idp := startUpstream(t, nil), startIssuer(t, "idp")
		key := idp.publishKey("a")
		c := startProxy(t, gateway(listener{filters: jwtFilter(needsIDP, idp.provider("", ""))}, u.cluster(up), idp.cluster())).client(down)

		missing := c.get("/")
		missing.want(t, 401, "Jwt is missing")
		wantEqual(t, "www-authenticate", missing.header.Get("WWW-Authenticate"), `Bearer realm="`+c.base+`/"`)
		c.get("/", "Authorization", idp.bearer(key, "alice", -time.Hour)).want(t, 401, "Jwt is expired")
		c.get("/", "Authorization", idp.bearer(newKey(t, "a"), "alice", time.Hour)).want(t, 401, "Jwt verification fails")
		wantEqual(t, "requests forwarded", len(u.seen()), 0)
		c.get("/public").want(t, 200, "ok")
	})
}

// https://github.com/envoyproxy/gateway/issues/4180
func TestIssuerAddsAKey(t *testing.T) {
	t.Parallel()
	u, idp := startUpstream(t, nil), startIssuer(t, "idp")
	first := idp.publishKey("a")
	c := startProxy(t, gateway(listener{filters: jwtFilter(needsIDP, idp.provider("cache_duration: 600s", ""))},
		u.cluster(h1), idp.cluster())).client(h1)
	c.get("/", "Authorization", idp.bearer(first, "alice", time.Hour)).want(t, 200, "ok")

	c.get("/", "Authorization", idp.bearer(idp.publishKey("b"), "alice", time.Hour)).want(t, 200, "ok")
	wantEqual(t, "fetches", idp.fetches(), 2)

	const burst = 200
	began := time.Now()
	var clients sync.WaitGroup
	for i := range burst {
		req := c.request(http.MethodGet, "/", nil, "Authorization", idp.bearer(newKey(t, fmt.Sprint("invented-", i)), "mallory", time.Hour))
		clients.Go(func() {
			if got, err := c.try(req); err != nil || got.status != 401 {
				t.Errorf("an invented kid got %d, %v", got.status, err)
			}
		})
	}
	clients.Wait()
	if extra, bound := idp.fetches()-2, 5+int(time.Since(began).Seconds()); extra > bound {
		t.Errorf("%d invented kids caused %d fetches, want at most %d", burst, extra, bound)
	}
}

// https://github.com/envoyproxy/envoy/issues/35553
func TestClientSendsAClaimHeaderItself(t *testing.T) {
	t.Parallel()
	u, idp := startUpstream(t, nil), startIssuer(t, "idp")
	key := idp.publishKey("a")
	filter := jwtFilter("{requires_any: {requirements: [{provider_name: idp}, {allow_missing: {}}]}}",
		idp.provider("", "claim_to_headers: [{header_name: x-user, claim_name: sub}]"))
	c := startProxy(t, gateway(listener{filters: filter}, u.cluster(h1), idp.cluster())).client(h1)

	for _, path := range []string{"/", "/public"} {
		c.get(path, "X-User", "admin").want(t, 200, "ok")
		wantEqual(t, "x-user without a token", fmt.Sprint(u.last(t).Header.Values("X-User")), "[]")
	}
	c.get("/", "X-User", "admin", "Authorization", idp.bearer(key, "alice", time.Hour)).want(t, 200, "ok")
	wantEqual(t, "x-user with a token", fmt.Sprint(u.last(t).Header.Values("X-User")), "[alice]")
}

func TestKeysOutliveAnOutageAndCachedTokensDoNotOutliveTheirKey(t *testing.T) {
	t.Parallel()
	u, idp := startUpstream(t, nil), startIssuer(t, "idp")
	token := idp.bearer(idp.publishKey("a"), "alice", time.Hour)
	p := startProxy(t, gateway(listener{filters: jwtFilter(needsIDP, idp.provider("cache_duration: 1s", "jwt_cache_config: {}"))},
		u.cluster(h1), idp.cluster()))
	c := p.client(h1)

	idp.failures.Store(1 << 30)
	eventually(t, "refreshes have failed", func() bool { return p.stat("http.in.jwt_authn.jwks_fetch_failed") >= 2 })
	c.get("/", "Authorization", token).want(t, 200, "ok")
	c.get("/", "Authorization", token).want(t, 200, "ok")
	wantEqual(t, "cache hits", p.stat("http.in.jwt_authn.jwt_cache_hit"), 1)

	idp.publishKey("b")
	idp.withdrawKeysButLast()
	idp.failures.Store(0)
	eventually(t, "the withdrawn key's token is refused", func() bool { return c.get("/", "Authorization", token).status == 401 })
}

func TestADeadProviderRefusesOnlyItsOwnTokens(t *testing.T) {
	t.Parallel()
	u, idp, dead := startUpstream(t, nil), startIssuer(t, "idp"), startIssuer(t, "dead")
	good, orphan := idp.bearer(idp.publishKey("a"), "alice", time.Hour), dead.bearer(dead.publishKey("a"), "bob", time.Hour)
	dead.failures.Store(1 << 30)
	filter := jwtFilter("{requires_any: {requirements: [{provider_name: dead}, {provider_name: idp}]}}",
		idp.provider("", ""), dead.provider("async_fetch: {fast_listener: true}", ""))
	c := startProxy(t, gateway(listener{filters: filter}, u.cluster(h1), idp.cluster(), dead.cluster())).client(h1)

	c.get("/", "Authorization", good).want(t, 200, "ok")
	c.get("/", "Authorization", orphan).want(t, 401, "Jwks remote fetch is failed")
	dead.failures.Store(0)
	eventually(t, "the provider recovers", func() bool { return c.get("/", "Authorization", orphan).status == 200 })
}
