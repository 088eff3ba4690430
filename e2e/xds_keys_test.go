package e2e

import (
	"crypto/rand"
	"crypto/rsa"
	"encoding/json"
	"fmt"
	"math"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
)

// The new listener waits 15 s for the dead provider's keys.
func TestADeadProviderFailsNoRequestOfAWorkingOne(t *testing.T) {
	t.Parallel()
	plane, u, idp, dead := startControlPlane(t), startUpstream(t, nil), startIssuer(t, "idp"), startIssuer(t, "dead")
	working, refused := idp.bearer(idp.publishKey("a"), "alice", time.Hour), dead.bearer(dead.publishKey("b"), "bob", time.Hour)
	push := func(version string, filters []string) {
		plane.set(version, listener{filters: filters, manager: "server_name: " + version}.resource(),
			u.cluster(h1).resource(), idp.cluster().resource(), dead.cluster().resource())
	}
	push("one", jwtFilter(needsIDP, idp.provider("", "")))
	p := startProxy(t, plane.bootstrap(modeADS).String(), "--drain-time-s", "600", "--drain-strategy", "immediate")
	c := p.client(h1)
	traffic := startLoad(t, []*client{c, p.client(h2)}, []string{"/"}, "Authorization", working)
	traffic.await(t, 20)

	idp.failures.Store(math.MaxInt64)
	dead.failures.Store(math.MaxInt64)
	fetches := idp.fetches()
	push("two", jwtFilter("{requires_any: {requirements: [{provider_name: dead}, {provider_name: idp}]}}",
		idp.provider("", ""), dead.provider("", "")))
	eventually(t, "the new listener serves", func() bool { return c.get("/public").header.Get("Server") == "two" })
	traffic.await(t, 100)
	c.get("/", "Authorization", working).want(t, 200, "ok")
	c.get("/", "Authorization", refused).want(t, 401, "Jwks remote fetch is failed")
	traffic.stop()
	wantEqual(t, "fetches of the keys already held", idp.fetches(), fetches)

	// No request prompts this fetch.
	fetches = dead.fetches()
	dead.failures.Store(0)
	eventually(t, "the dead provider is tried again", func() bool { return dead.fetches() > fetches })
	eventually(t, "its tokens pass", func() bool { return c.get("/", "Authorization", refused).status == 200 })
}

func TestAPushedKeySetMayMixAlgorithms(t *testing.T) {
	t.Parallel()
	keys := []string{`{"kty": "of-the-future", "kid": "unknown", "alg": "XX999"}`}
	tokens := make(map[jose.SignatureAlgorithm]string)
	for _, algorithm := range []jose.SignatureAlgorithm{jose.RS256, jose.PS256, jose.PS512} {
		key := jose.JSONWebKey{Key: must(rsa.GenerateKey(rand.Reader, 2048))(t), KeyID: string(algorithm), Algorithm: string(algorithm)}
		keys = append(keys, string(must(json.Marshal(key.Public()))(t)))
		signer := must(jose.NewSigner(jose.SigningKey{Algorithm: algorithm, Key: key}, nil))(t)
		tokens[algorithm] = must(jwt.Signed(signer).Claims(jwt.Claims{Issuer: "idp"}).Serialize())(t)
	}
	provider := "idp: {issuer: idp, local_jwks: " + inline(fmt.Sprintf(`{"keys": %s}`, list(keys...))) + "}"
	plane := startControlPlane(t)
	plane.set("1", listener{filters: jwtFilter(needsIDP, provider)}.resource(), startUpstream(t, nil).cluster(h1).resource())
	p := startProxy(t, plane.bootstrap(modeADS).String())
	plane.waitAck(ldsType, "1")

	c := p.client(h1)
	for algorithm, token := range tokens {
		wantEqual(t, "status under "+string(algorithm), c.get("/", "Authorization", "Bearer "+token).status, 200)
	}
	c.get("/").want(t, 401, "Jwt is missing")
}
