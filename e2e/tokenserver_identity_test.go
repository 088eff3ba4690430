package e2e

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"maps"
	"net"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/golang-jwt/jwt/v5"
	"github.com/spiffe/go-spiffe/v2/proto/spiffe/workload"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/sendling/sendling/internal/devca"
)

func TestTokenServerKnowsCallersByTheirCertificates(t *testing.T) {
	t.Parallel()
	serverCA, clientCA, otherCA := newCA(t, "server CA"), newCA(t, "client CA"), newCA(t, "other CA")
	pair := func(leaf *devca.Leaf) string { return string(leaf.CertPEM) + string(leaf.KeyPEM) }
	d := newTokenDaemon(t, "billing", "1", "server", pair(issue(t, serverCA, "sds.test")), "ca", string(clientCA.PEM())).start(
		"listeners: [{listen: '127.0.0.1:0', tls: {certificate: {certificate: {cert: {file: server}}}, client_ca: {file: ca}}}]",
		"secrets: {billing: {file: billing}}", "grants: [{to: {spiffe: 'spiffe://prod/ns/pay/sa/*'}, secrets: [billing]}]")
	d.waitReady()
	as := func(leaves ...*devca.Leaf) tokenCaller {
		config := &tls.Config{RootCAs: serverCA.Pool(), ServerName: "sds.test"}
		for _, leaf := range leaves {
			config.Certificates = append(config.Certificates, leaf.TLS)
		}
		return d.dial(config)
	}
	const id = "spiffe://prod/ns/pay/sa/api"
	good := issue(t, clientCA, "api", id)
	wantEqual(t, "the granted ID", as(good).fetch("billing"), "billing=1")
	wantEqual(t, "a longer ID", as(issue(t, clientCA, "api", id+"/more")).fetch("billing"), "")
	wantEqual(t, "two IDs", as(issue(t, clientCA, "api", id, id+"2")).fetch("billing"), "")
	wantEqual(t, "no certificate", as().fetch("billing"), "")
	wantEqual(t, "another CA", as(issue(t, otherCA, "api", id)).fetch("billing"), "Unauthenticated")

	var presented atomic.Pointer[devca.Leaf]
	presented.Store(must(clientCA.Issue(devca.Subject{URIs: []string{id}, NotAfter: time.Now().Add(4 * time.Second)}))(t))
	renewing := d.dial(&tls.Config{
		RootCAs: serverCA.Pool(), ServerName: "sds.test",
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &presented.Load().TLS, nil },
	})
	s := renewing.watch("", "billing")
	s.want("billing=1")
	presented.Store(good)
	s.wantEnd(codes.Unauthenticated)
	eventually(t, "the client has been made to show its new certificate", func() bool { return renewing.fetch("billing") == "billing=1" })

	s = as(good).watch("", "billing")
	s.want("billing=1")
	d.write("ca", string(clientCA.PEM())+string(otherCA.PEM())+string(must(clientCA.Revoke(good.TLS.Leaf))(t)))
	s.wantEnd(codes.Unauthenticated)
	s = as(good).watch(s.last.GetVersionInfo(), "billing")
	s.want("billing=")
	s.wantEnd(codes.Unauthenticated)

	serverCA = newCA(t, "next server CA")
	d.write("server", pair(issue(t, serverCA, "sds.test")))
	eventually(t, "both sides have rotated", func() bool { return as(issue(t, otherCA, "api", id)).fetch("billing") == "billing=1" })
}

// federatedAgent is a Workload API that gives each trust domain's root.
type federatedAgent struct {
	workload.UnimplementedSpiffeWorkloadAPIServer
	domains chan map[string]*devca.CA
}

func (a *federatedAgent) FetchX509Bundles(_ *workload.X509BundlesRequest, stream grpc.ServerStreamingServer[workload.X509BundlesResponse]) error {
	for {
		select {
		case domains := <-a.domains:
			bundles := make(map[string][]byte)
			for domain, ca := range domains {
				root, _ := pem.Decode(ca.PEM())
				bundles["spiffe://"+domain] = root.Bytes
			}
			if err := stream.Send(&workload.X509BundlesResponse{Bundles: bundles}); err != nil {
				return err
			}
		case <-stream.Context().Done():
			return nil
		}
	}
}

func TestTokenServerLetsATrustDomainVouchOnlyForItsOwn(t *testing.T) {
	t.Parallel()
	prod, partner, socket, server := newCA(t, "prod"), newCA(t, "partner"), socketPath(t), grpc.NewServer()
	agent := &federatedAgent{domains: make(chan map[string]*devca.CA, 1)}
	workload.RegisterSpiffeWorkloadAPIServer(server, agent)
	serveGRPC(server, must(net.Listen("unix", socket))(t))
	t.Cleanup(server.Stop)
	own := issue(t, prod, "sds.test")
	d := newTokenDaemon(t, "billing", "1", "server", string(own.CertPEM)+string(own.KeyPEM)).start(
		"listeners: [{listen: '127.0.0.1:0', tls: {certificate: {certificate: {cert: {file: server}}}, client_ca: {spiffe_bundle: {socket: "+socket+"}}}}]",
		"secrets: {billing: {file: billing}}", "grants: [{to: {spiffe: 'spiffe://*/api'}, secrets: [billing]}]")
	as := func(ca *devca.CA, ids ...string) tokenCaller {
		return d.dial(&tls.Config{RootCAs: prod.Pool(), ServerName: "sds.test", Certificates: []tls.Certificate{issue(t, ca, "api", ids...).TLS}})
	}
	wantEqual(t, "before the agent has answered", as(prod, "spiffe://prod/api").fetch("billing"), "Unavailable")
	agent.domains <- map[string]*devca.CA{"prod": prod, "partner": partner}
	d.waitReady()
	wantEqual(t, "prod's own", as(prod, "spiffe://prod/api").fetch("billing"), "billing=1")
	wantEqual(t, "the partner speaking for prod", as(partner, "spiffe://prod/api").fetch("billing"), "Unauthenticated")
	wantEqual(t, "an unknown domain", as(prod, "spiffe://other/api").fetch("billing"), "Unauthenticated")
	wantEqual(t, "no ID", as(prod).fetch("billing"), "Unauthenticated")
	s := as(partner, "spiffe://partner/api").watch("", "billing")
	s.want("billing=1")
	agent.domains <- map[string]*devca.CA{"prod": prod}
	s.wantEnd(codes.Unauthenticated)
}

// callerKey signs the JWTs of a token server's callers.
type callerKey struct {
	id  string
	key *ecdsa.PrivateKey
}

func newCallerKey(t *testing.T, id string) *callerKey {
	return &callerKey{id, must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))(t)}
}

func (k *callerKey) set(t *testing.T) string {
	return string(must(json.Marshal(jose.JSONWebKeySet{Keys: []jose.JSONWebKey{{Key: &k.key.PublicKey, KeyID: k.id}}}))(t))
}

// sign leaves out the claims that are changed to nil.
func (k *callerKey) sign(t *testing.T, issuer string, changes jwt.MapClaims) string {
	claims := jwt.MapClaims{"iss": issuer, "aud": "sds", "sub": "repo:pay/api", "teams": []string{"a", "pay"}, "exp": time.Now().Add(time.Hour).Unix()}
	maps.Copy(claims, changes)
	maps.DeleteFunc(claims, func(_ string, value any) bool { return value == nil })
	token := jwt.NewWithClaims(jwt.SigningMethodES256, claims)
	token.Header["kid"] = k.id
	return must(token.SignedString(k.key))(t)
}

func TestTokenServerKnowsCallersByTheirJWTs(t *testing.T) {
	t.Parallel()
	var current atomic.Pointer[callerKey]
	key := newCallerKey(t, "first")
	current.Store(key)
	idp := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/.well-known/openid-configuration" {
			_, _ = fmt.Fprintf(w, `{"issuer": "http://%s", "jwks_uri": "http://%[1]s/keys"}`, r.Host)
		} else {
			_, _ = fmt.Fprint(w, current.Load().set(t))
		}
	})
	issuer := "http://" + idp.address()
	config := func(audience string) []string {
		return []string{
			billingAndPayroll, "jwt_providers: {ci: {issuer: '" + issuer + "', audiences: [" + audience + "]}}",
			"grants: [{to: {jwt: {provider: ci, subject: 'repo:pay/*', claims: {teams: pay}}}, secrets: [billing]}]",
		}
	}
	d := newTokenDaemon(t, "billing", "1").start(config("sds")...)
	c := d.dial(nil)
	for _, test := range []struct {
		changes jwt.MapClaims
		want    string
	}{
		{nil, "billing=1"},
		{jwt.MapClaims{"sub": "repo:pay/api/fork"}, ""},
		{jwt.MapClaims{"teams": nil}, ""},
		{jwt.MapClaims{"aud": "other"}, "Unauthenticated"},
		{jwt.MapClaims{"aud": nil}, "Unauthenticated"},
		{jwt.MapClaims{"iss": "other"}, "Unauthenticated"},
		{jwt.MapClaims{"exp": nil}, "Unauthenticated"},
		{jwt.MapClaims{"exp": time.Now().Unix() - 1}, "Unauthenticated"},
		{jwt.MapClaims{"nbf": time.Now().Unix() + 600}, "Unauthenticated"},
	} {
		wantEqual(t, fmt.Sprint(test.changes), c.bearing(key.sign(t, issuer, test.changes)).fetch("billing"), test.want)
	}
	wantEqual(t, "another key", c.bearing(newCallerKey(t, "first").sign(t, issuer, nil)).fetch("billing"), "Unauthenticated")
	wantEqual(t, "no JWT", c.bearing(newSecret()).fetch("billing"), "Unauthenticated")
	wantEqual(t, "requests to the issuer", len(idp.seen()), 2)

	s := c.bearing(key.sign(t, issuer, jwt.MapClaims{"exp": time.Now().Unix() + 4})).watch("", "billing")
	s.want("billing=1")
	s.wantEnd(codes.Unauthenticated)

	key = newCallerKey(t, "second")
	current.Store(key)
	c = c.bearing(key.sign(t, issuer, nil))
	eventually(t, "the new key is known", func() bool { return c.fetch("billing") == "billing=1" })
	wantEqual(t, "requests to the issuer", len(idp.seen()), 4)

	s = c.watch("", "billing")
	s.want("billing=1")
	d.configure(config("other")...)
	s.want("billing=")
	s.wantEnd(codes.Unauthenticated)
}

func TestTokenServerAsAMetadataServer(t *testing.T) {
	t.Parallel()
	key, ca := newCallerKey(t, "k"), newCA(t, "CA")
	token := key.sign(t, "cloud", jwt.MapClaims{"aud": "istio-ca"})
	d := newTokenDaemon(t, "billing", token, "payroll", newSecret(), "keys", key.set(t), "ca", string(ca.PEM())).start(
		"http: [{listen: '127.0.0.1:0'}]", "jwt_providers: {vm: {keys: {file: keys}, audiences: [sds]}}",
		"secrets: {billing: {file: billing}, payroll: {file: payroll}, ca: {ca_bundle: {file: ca}}}",
		"grants: [{to: {jwt: {provider: vm, subject: '**'}}, secrets: [billing, ca]}]")
	d.waitReady()
	c, bearer := newClient(t, d.port("http"), h1, nil), "Bearer "+key.sign(t, "", nil)
	get := func(path string, headers ...string) reply {
		return c.get(path, append(headers, "Metadata-Flavor", "Google", "Authorization", bearer)...)
	}
	get("/v1/raw/billing?audience=istio-ca").want(t, http.StatusOK, token)
	got := get("/v1/token/billing")
	wantContains(t, "the JSON", got.body, `"access_token":"`+token, `"expires_in":35`)
	wantEqual(t, "caching", got.header.Get("Cache-Control"), "no-store")
	unknown := get("/v1/token/unknown")
	get("/v1/token/payroll").want(t, http.StatusNotFound, unknown.body)
	c.get("/v1/token/billing", "Metadata", "true").want(t, unknown.status, unknown.body)
	wantEqual(t, "another audience", get("/v1/raw/billing?audience=other").status, http.StatusBadRequest)
	wantEqual(t, "another parameter", get("/v1/raw/billing?scopes=all").status, http.StatusBadRequest)
	wantEqual(t, "a bundle", get("/v1/raw/ca").status, http.StatusBadRequest)
	wantEqual(t, "through a proxy", get("/v1/raw/billing", "X-Forwarded-For", "127.0.0.2").status, http.StatusForbidden)
	wantEqual(t, "without the header", c.get("/v1/raw/billing", "Authorization", bearer).status, http.StatusForbidden)
	wantEqual(t, "a bad credential", c.get("/v1/raw/billing", "Metadata", "true", "Authorization", "Bearer "+token).status, http.StatusUnauthorized)
}

func TestProxyFetchesFromTheTokenServersHTTPEndpoint(t *testing.T) {
	t.Parallel()
	key, token, up := newCallerKey(t, "k"), newSecret(), startUpstream(t, nil)
	d := newTokenDaemon(t, "billing", token, "keys", key.set(t)).start(
		"http: [{listen: '127.0.0.1:0'}]", "jwt_providers: {vm: {keys: {file: keys}, audiences: [sds]}}",
		"secrets: {billing: {file: billing}}", "grants: [{to: {jwt: {provider: vm, subject: '**'}}, secrets: [billing]}]")
	d.waitReady()
	for _, path := range []string{"/v1/token/billing", "/v1/raw/billing"} {
		c := startProxy(t, bootstrap{
			listeners: []listener{{filters: bearerInjector("{name: api}")}},
			clusters:  []cluster{up.cluster(h1)},
			fields: httpSources(fmt.Sprintf("api: {refresh: 0.1s, url: {url: 'http://%s%s', headers: {Metadata-Flavor: Sendling}, bearer: {file: %s}}}",
				d.port("http"), path, writeFile(t, "identity", key.sign(t, "", nil)))),
		}.String()).client(h1)
		c.get("/").want(t, http.StatusOK, "ok")
		wantEqual(t, "what is injected", up.last(t).Header.Get("Authorization"), "Bearer "+token)
		token = newSecret()
		d.write("billing", token)
		eventually(t, "the next token is injected", func() bool {
			c.get("/").want(t, http.StatusOK, "ok")
			return up.last(t).Header.Get("Authorization") == "Bearer "+token
		})
	}
}
