package spiffe_test

import (
	"bytes"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/golang-jwt/jwt/v5"
	"github.com/spiffe/go-spiffe/v2/proto/spiffe/workload"
	"go.uber.org/goleak"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/jwks"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/source/sourcetest"
	"github.com/sendling/sendling/internal/source/spiffe"
)

const web, batch = "spiffe://prod/web", "spiffe://prod/batch"

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Fatalf("the error is %v, and should mention %q", err, part)
	}
}

func (a *agent) run(yaml string) *source.Feed {
	return sourcetest.Bench{Drivers: spiffe.Drivers(), Env: map[string]string{"SPIFFE_ENDPOINT_SOCKET": "unix://" + a.socket}}.Start(a.t, yaml)
}

// awaitFailure waits for a failure that leaves value in place. Watchers are not told of those.
func awaitFailure(t *testing.T, feed *source.Feed, value *source.Value, part string) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !strings.Contains(fmt.Sprint(feed.Status().Err), part); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("the status is %+v, and should mention %q", feed.Status(), part)
		}
	}
	if now, _ := feed.Load(); now != value {
		t.Fatal("the failure cost the source its value")
	}
}

func der(ca *devca.CA) []byte {
	block, _ := pem.Decode(ca.PEM())
	return block.Bytes
}

func svid(t *testing.T, root *devca.CA, id string) *workload.X509SVID {
	leaf := must(must(root.Intermediate("issuer"))(t).Issue(devca.Subject{URIs: []string{id}}))(t)
	return &workload.X509SVID{
		SpiffeId: id, Bundle: der(root), X509Svid: slices.Concat(leaf.TLS.Certificate...),
		X509SvidKey: must(x509.MarshalPKCS8PrivateKey(leaf.TLS.PrivateKey))(t),
	}
}

func wantSVID(t *testing.T, value *source.Value, want *workload.X509SVID) {
	t.Helper()
	pair := value.Certificate()
	if !bytes.Equal(slices.Concat(pair.Certificate...), want.GetX509Svid()) ||
		!bytes.Equal(must(x509.MarshalPKCS8PrivateKey(pair.PrivateKey))(t), want.GetX509SvidKey()) {
		t.Fatalf("got a chain or key of %v, want that of %s", pair.Leaf.URIs, want.GetSpiffeId())
	}
}

func wantRoot(t *testing.T, roots []*x509.Certificate, ca *devca.CA) {
	t.Helper()
	if len(roots) != 1 || !bytes.Equal(roots[0].Raw, der(ca)) {
		t.Fatalf("got %d roots, want just the CA's", len(roots))
	}
}

func claimsOf(t *testing.T, value *source.Value) (claims jwt.RegisteredClaims) {
	t.Helper()
	if _, _, err := jwt.NewParser().ParseUnverified(value.Text(), &claims); err != nil {
		t.Fatal(err)
	}
	return claims
}

func TestJWTIsForItsAudiencesAndIsRenewed(t *testing.T) {
	t.Parallel()
	a := startAgent(t, agentState{ids: []string{web, batch}, life: 4 * time.Second})
	for yaml, subject := range map[string]string{"": web, "id: " + batch: batch} {
		feed := a.run("spiffe_jwt: {audiences: [billing, ledger], " + yaml + "}")
		first := sourcetest.Next(t, feed, nil)
		claims := claimsOf(t, first)
		if claims.Subject != subject || !slices.Equal(claims.Audience, []string{"billing", "ledger"}) || !first.Expires().Equal(claims.ExpiresAt.Time) {
			t.Errorf("the claims are %+v, and the value expires at %v", claims, first.Expires())
		}
		sourcetest.Next(t, feed, first)
	}
}

func TestJWTWaitsForRegistration(t *testing.T) {
	t.Parallel()
	a := startAgent(t, agentState{})
	feed := a.run("spiffe_jwt: {audiences: [billing]}")
	wantError(t, sourcetest.Lack(t, feed), "register the workload")
	a.set(agentState{ids: []string{web}, life: time.Hour})
	sourcetest.Next(t, feed, nil)
}

func TestJWTOfAnotherIdentityIsRefused(t *testing.T) {
	t.Parallel()
	a := startAgent(t, agentState{ids: []string{web}, life: time.Hour, ignoresID: true})
	wantError(t, sourcetest.Lack(t, a.run("spiffe_jwt: {audiences: [a], id: "+batch+"}")), web+" in place of "+batch)
}

func TestCertificateFollowsTheAgent(t *testing.T) {
	t.Parallel()
	ca := must(devca.New("prod"))(t)
	a := startAgent(t, agentState{refusal: errUnregistered})
	feed := a.run("spiffe_certificate: {id: " + batch + "}")
	wantError(t, sourcetest.Lack(t, feed), "register the workload")

	var value *source.Value
	rotate := func() {
		t.Helper()
		mine := svid(t, ca, batch)
		a.set(agentState{svids: []*workload.X509SVID{svid(t, ca, web), mine}})
		value = sourcetest.Next(t, feed, value)
		wantSVID(t, value, mine)
	}
	rotate()
	rotate()

	broken := svid(t, ca, batch)
	broken.X509SvidKey = svid(t, ca, batch).GetX509SvidKey()
	a.set(agentState{svids: []*workload.X509SVID{broken}})
	awaitFailure(t, feed, value, "sent something unusable")
	a.server.Stop()
	awaitFailure(t, feed, value, "check that the agent runs")
	a.start()
	rotate()

	// The library does not retry this one.
	a.set(agentState{refusal: status.Error(codes.InvalidArgument, "upgrading")})
	awaitFailure(t, feed, value, "upgrading")
	rotate()

	a.set(agentState{svids: []*workload.X509SVID{svid(t, ca, web)}})
	wantError(t, sourcetest.Lack(t, feed), "and not "+batch)
	rotate()
	a.set(agentState{refusal: errUnregistered})
	wantError(t, sourcetest.Lack(t, feed), "no identity issued")
}

func TestASilentAgentIsAskedAgain(t *testing.T) {
	t.Parallel()
	a := startAgent(t, agentState{silent: true})
	feed := a.run("spiffe_certificate: {}")
	wantError(t, sourcetest.Lack(t, feed), "has sent nothing")
	mine := svid(t, must(devca.New("prod"))(t), web)
	a.set(agentState{svids: []*workload.X509SVID{mine}})
	wantSVID(t, sourcetest.Next(t, feed, nil), mine)
}

func TestCertificateBringsOnlyItsOwnDomainsRoots(t *testing.T) {
	t.Parallel()
	prod, partner := must(devca.New("prod"))(t), must(devca.New("partner"))(t)
	first := svid(t, prod, web)
	a := startAgent(t, agentState{svids: []*workload.X509SVID{first, svid(t, prod, batch)}, roots: map[string][]byte{"spiffe://partner": der(partner)}})
	wantSVID(t, sourcetest.Next(t, a.run("spiffe_certificate: {}"), nil), first)
	wantRoot(t, sourcetest.Next(t, a.run("ca_bundle: {spiffe_certificate: {}}"), nil).Roots(), prod)
}

func TestBundlesKeepDomainsApart(t *testing.T) {
	t.Parallel()
	prod, partner := must(devca.New("prod"))(t), must(devca.New("partner"))(t)
	a := startAgent(t, agentState{roots: map[string][]byte{"spiffe://prod": der(prod), "spiffe://partner": der(partner)}})
	all, one := a.run("spiffe_bundle: {}"), a.run("spiffe_bundle: {trust_domain: partner}")
	wantRoot(t, sourcetest.Next(t, one, nil).Roots(), partner)
	both := sourcetest.Next(t, all, nil)
	wantRoot(t, both.TrustDomains()["prod"], prod)
	wantRoot(t, both.TrustDomains()["partner"], partner)

	a.set(agentState{roots: map[string][]byte{"spiffe://prod": der(prod)}})
	wantError(t, sourcetest.Lack(t, one), "no roots of partner")
	if domains := sourcetest.Next(t, all, both).TrustDomains(); len(domains) != 1 {
		t.Errorf("%d domains are left, want 1", len(domains))
	}
	a.set(agentState{})
	wantError(t, sourcetest.Lack(t, all), "no roots")
}

func TestKeySetVerifiesTheAgentsTokens(t *testing.T) {
	t.Parallel()
	a := startAgent(t, agentState{})
	publish := func(domain string, ids ...string) {
		var set jose.JSONWebKeySet
		for _, id := range ids {
			set.Keys = append(set.Keys, jose.JSONWebKey{Key: a.key.Public(), KeyID: id, Use: "jwt-svid"})
		}
		a.set(agentState{ids: []string{web}, life: time.Hour, keys: map[string][]byte{domain: must(json.Marshal(set))(t)}})
	}
	publish("spiffe://prod", "one")
	feed := a.run("spiffe_jwks: {trust_domain: prod}")
	keys := sourcetest.Next(t, feed, nil)
	var set jose.JSONWebKeySet
	if err := json.Unmarshal([]byte(keys.Text()), &set); err != nil || len(set.Key("one")) != 1 || set.Keys[0].Use != "" {
		t.Fatalf("the key set is %s (%v)", keys.Text(), err)
	}
	token := sourcetest.Next(t, a.run("spiffe_jwt: {audiences: [billing]}"), nil)
	var candidates jwt.VerificationKeySet
	for key := range must(jwks.Parse([]byte(keys.Text()), nil))(t).Candidates("ES256", "one") {
		candidates.Keys = append(candidates.Keys, key)
	}
	must(jwt.Parse(token.Text(), func(*jwt.Token) (any, error) { return candidates, nil }))(t)

	publish("spiffe://prod", "one", "two")
	if text := sourcetest.Next(t, feed, keys).Text(); !strings.Contains(text, `"two"`) {
		t.Errorf("the key set is %s", text)
	}
	publish("spiffe://partner", "one")
	wantError(t, sourcetest.Lack(t, feed), "no JWT keys of prod")
}

func TestEveryFormOfSocket(t *testing.T) {
	t.Parallel()
	a := startAgent(t, agentState{ids: []string{web}, life: time.Hour})
	l := must(net.Listen("tcp4", "127.0.0.1:0"))(t)
	a.serve(l)
	bench := sourcetest.Bench{Drivers: spiffe.Drivers(), Directory: filepath.Dir(a.socket)}
	for _, socket := range []string{"unix://" + a.socket, "unix:" + a.socket, a.socket, "agent.sock", "tcp://" + l.Addr().String()} {
		sourcetest.Next(t, bench.Start(t, fmt.Sprintf("spiffe_jwt: {audiences: [a], socket: %q}", socket)), nil)
	}
}

func TestMistakesAreNamed(t *testing.T) {
	t.Parallel()
	for yaml, want := range map[string]string{
		`spiffe_certificate: {}`:                                      "SPIFFE_ENDPOINT_SOCKET is not set",
		`spiffe_certificate: {socket: "unix://run/agent.sock"}`:       "three slashes",
		`spiffe_certificate: {socket: "tcp://localhost:1"}`:           "tcp://IP:PORT",
		`spiffe_certificate: {socket: s, id: prod/web}`:               "not a SPIFFE ID",
		`spiffe_jwt: {socket: s}`:                                     "needs an audience",
		`spiffe_jwt: {socket: s, audiences: [""]}`:                    "none may be empty",
		`spiffe_bundle: {socket: s, trust_domain: Prod}`:              "not the name of a trust domain",
		`spiffe_bundle: {socket: s, trust_domain: "spiffe://prod/a"}`: "not the name of a trust domain",
		`spiffe_jwks: {socket: s}`:                                    "no trust domain is given",
	} {
		_, err := sourcetest.Bench{Drivers: spiffe.Drivers()}.Compile(t, "it: {"+yaml+"}")
		wantError(t, err, want)
	}
}
