package jwtauthn

import (
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sendling/sendling/internal/fetch/fetchtest"
	"github.com/sendling/sendling/internal/message"
)

// issuer publishes keys, or is down.
type issuer struct{ published atomic.Pointer[string] }

func (i *issuer) publish(signers ...signer) { i.published.Store(new(keySet(signers...))) }

func (i *issuer) serve(*message.Request) (*message.Response, error) {
	if document := i.published.Load(); document != nil {
		return fetchtest.Reply(200, *document)
	}
	return fetchtest.Reply(503, "")
}

func TestIssuerAddsAKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b, idp := newSigner("a"), newSigner("b"), new(issuer)
		idp.publish(a)
		g := startWithIssuer(t, oneProvider(remoteKeys), idp.serve)
		g.want(passes, get("/", bearer(a.sign(`{}`))))
		g.want(badSignature, get("/", bearer(newSigner("a").sign(`{}`))))
		g.want(expired, get("/", bearer(b.sign(`{"exp":1}`))))
		g.wantCount("jwks_fetch_success", 1)

		idp.publish(a, b)
		g.want(passes, get("/", bearer(b.sign(`{}`))))
		g.wantCount("jwks_fetch_success", 2)
		for i := range 100 {
			g.want(noMatchingKey, get("/", bearer(newSigner(fmt.Sprint(i)).sign(`{}`))))
		}
		g.wantCount("jwks_fetch_success", 3)
	})
}

func TestCacheAdmitsNothingThatAFreshCheckRefuses(t *testing.T) {
	s := newSigner("a")
	config := providerNamed("p", remoteKeys) +
		`rules{match{prefix:"/admin"} requires{provider_and_audiences{provider_name:"p" audiences:"admin"}}}` + requires(`provider_name:"p"`)
	for _, tt := range []struct {
		name, path, want string
		change           func(*issuer)
	}{
		{"another audience", "/admin", wrongAudience, func(*issuer) {}},
		{"refresh with the same keys", "/", passes, func(*issuer) { time.Sleep(time.Hour) }},
		{"expiry", "/", expired, func(*issuer) { time.Sleep(3 * time.Hour) }},
		{"key withdrawn", "/", noMatchingKey, func(i *issuer) { i.publish(newSigner("b")); time.Sleep(10 * time.Minute) }},
		{"key replaced", "/", badSignature, func(i *issuer) { i.publish(newSigner("a")); time.Sleep(10 * time.Minute) }},
		{"key added", "/", passes, func(i *issuer) { i.publish(s, newSigner("b")); time.Sleep(10 * time.Minute) }},
		{"keys stale", "/", noKeys, func(i *issuer) { i.published.Store(nil); time.Sleep(time.Hour) }},
	} {
		t.Run(tt.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				idp := new(issuer)
				idp.publish(s)
				g := startWithIssuer(t, config, idp.serve)
				header := bearer(s.sign(fmt.Sprintf(`{"aud":"api","exp":%d}`, time.Now().Add(2*time.Hour).Unix())))
				g.want(passes, get("/", header))
				g.want(passes, get("/", header))
				g.wantCount("jwt_cache_hit", 1)
				tt.change(idp)
				g.want(tt.want, get(tt.path, header))
				g.want(tt.want, get(tt.path, header))
			})
		})
	}
}

func TestCacheIsBounded(t *testing.T) {
	s := newSigner("k")
	g := start(t, oneProvider(`jwt_cache_config{jwt_cache_size:4 jwt_max_token_size:200}`+localKeys(s)))
	popular, large := bearer(s.sign(`{}`)), bearer(s.sign(`{"sub":"`+strings.Repeat("x", 200)+`"}`))
	for i := range 20 {
		g.want(passes, get("/", popular))
		g.want(passes, get("/", large))
		g.want(passes, get("/", bearer(s.sign(fmt.Sprintf(`{"n":%d}`, i)))))
	}
	g.wantCount("jwt_cache_hit", 19)
	g.wantCount("jwt_cache_miss", 41)
	held := 0
	for range g.filter.rules[0].requirement.(*tokenCheck).only.cache.byText.Range {
		held++
	}
	if held != 4 {
		t.Errorf("the cache holds %d tokens, want 4", held)
	}
}

func TestConcurrentUsersKeepTheirOwnClaims(t *testing.T) {
	s := newSigner("k")
	g := start(t, oneProvider(`jwt_cache_config{jwt_cache_size:3}`+subToUser+localKeys(s)))
	var users sync.WaitGroup
	for user := range 8 {
		header := bearer(s.sign(fmt.Sprintf(`{"sub":"%d"}`, user%5)))
		users.Go(func() {
			for range 100 {
				wantHeaders(t, g.want(passes, get("/", header)), fmt.Sprint("x-user: ", user%5))
			}
		})
	}
	users.Wait()
}

func TestEachTokenIsJudgedByItsOwnHeader(t *testing.T) {
	a, b := newSigner("a"), newSigner("b")
	g := start(t, oneProvider(localKeys(a, b)))
	for i, s := range []signer{a, a, b, b, a} {
		g.want(passes, get("/", bearer(s.sign(fmt.Sprintf(`{"n":%d}`, i)))))
		g.want(noMatchingKey, get("/", bearer(signer{s.alg, "other", s.key}.sign(`{}`))))
	}
}
