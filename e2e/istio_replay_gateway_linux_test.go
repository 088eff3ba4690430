package e2e

import (
	"crypto/tls"
	"encoding/json"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/sendling/sendling/internal/devca"
)

// replayGateway is the captured egress gateway. Each reference has a CA of its own, so that none can pass for another.
type replayGateway struct {
	*replayNode
	lds, cds string
	mesh     *devca.CA
	// authorities are by the name of the secret that holds them, or whose certificate they sign.
	authorities map[string]*devca.CA
	leaves      map[string]*devca.Leaf
	key         jose.JSONWebKey
	// keySet is what istiod sends inline.
	keySet string

	api, backend, files, issuer, web *upstream
}

const (
	replayAPIClient = "kubernetes://api-client"
	replayAPICA     = "kubernetes://api-client-cacert"
	replayBackendCA = "configmap://egress/backend-ca-cacert"
	replayClientCA  = "kubernetes://client-ca-cacert"
	replayServer    = "kubernetes://server-cert"
	replayAPIServer = "kubernetes-gateway://egress/server-cert"
)

func replayKeySet(t *testing.T, key jose.JSONWebKey) string {
	return string(must(json.Marshal(jose.JSONWebKeySet{Keys: []jose.JSONWebKey{key.Public()}}))(t))
}

func newReplayGateway(t *testing.T, mesh *devca.CA, identity, lds, cds string) *replayGateway {
	g := &replayGateway{
		replayNode: newReplayNode(t, "gateway", mesh, identity), lds: lds, cds: cds, mesh: mesh,
		authorities: make(map[string]*devca.CA), leaves: make(map[string]*devca.Leaf), key: newKey(t, "k1"),
	}
	for _, name := range []string{replayAPIClient, replayAPICA, replayBackendCA, replayClientCA, replayServer, replayAPIServer} {
		g.authorities[name] = newCA(t, name)
	}
	for name, subject := range map[string]string{replayAPIClient: "api-client", replayServer: "api.example.com", replayAPIServer: "backend.example.com"} {
		g.leaves[name] = issue(t, g.authorities[name], subject)
	}
	published := replayKeySet(t, g.key)
	g.keySet = published
	serve := func(address string, leaf *devca.Leaf, clients *devca.CA, handler http.HandlerFunc) *upstream {
		u := startTLSUpstream(t, serverTLS(leaf, clients), handler)
		g.places[address] = u.address()
		return u
	}
	g.api = serve("api.example.com:443", issue(t, g.authorities[replayAPICA], "api.example.com"), g.authorities[replayAPIClient], nil)
	g.backend = serve("backend.example.com:443", issue(t, g.authorities[replayBackendCA], "backend.example.com"), nil, nil)
	g.files = serve("files.example.com:443", issue(t, mesh, "files.example.com"), mesh, nil)
	g.web = serve("10.1.0.20:8080", issue(t, mesh, "web", replayIdentity("app", "web")), mesh, nil)
	g.issuer = serve("issuer.example.com:443", issue(t, mesh, "issuer.example.com"), nil, func(w http.ResponseWriter, _ *http.Request) {
		_, _ = w.Write([]byte(published))
	})
	return g
}

// resources are the captured ones, with the test's keys.
func (g *replayGateway) resources() []replayObject {
	resources := replayResources(g.t, "gateway", g.lds, g.cds, "rds", "eds")
	replayVisit(resources, "local_jwks", func(source replayObject) { source["inline_string"] = g.keySet })
	return append(resources, replaySecrets(g.t, func(name string) ([]byte, []byte) {
		if leaf := g.leaves[name]; leaf != nil {
			return leaf.CertPEM, leaf.KeyPEM
		}
		return g.authorities[name].PEM(), nil
	})...)
}

// bearer is a token that the captured policy admits, but for the claims in changes.
func (g *replayGateway) bearer(key jose.JSONWebKey, changes replayObject) string {
	signer := must(jose.NewSigner(jose.SigningKey{Algorithm: jose.ES256, Key: key}, nil))(g.t)
	claims := replayObject{
		"iss": "https://issuer.example.com", "aud": "gateway", "sub": "agent-7", "groups": []string{"staff", "agents"},
		"exp": time.Now().Add(time.Hour).Unix(),
	}
	return "Bearer " + must(jwt.Signed(signer).Claims(claims).Claims(changes).Serialize())(g.t)
}

func (g *replayGateway) plain() *client { return newClient(g.t, "127.0.0.1:8080", h1, nil) }

// secure shows leaf, which may be nil, whichever CAs the server asks for.
func (g *replayGateway) secure(port, name string, server *devca.CA, leaf *devca.Leaf) *client {
	config := &tls.Config{ServerName: name, RootCAs: server.Pool()}
	if leaf != nil {
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &leaf.TLS, nil }
	}
	return newClient(g.t, "127.0.0.1:"+port, h2, config)
}

// call asks for a host with a good token.
func (g *replayGateway) call(c *client, host string, headers ...string) reply {
	g.t.Helper()
	return c.get("/", append(headers, "host", host, "authorization", g.bearer(g.key, nil))...)
}

func TestIstioGatewayReplay(t *testing.T) {
	replayInOwnNetwork(t, func(t *testing.T, home *netHost) {
		for _, variant := range []struct{ lds, cds, api string }{
			{"lds", "cds", "DELTA_GRPC"}, {"lds-remote-jwks", "cds", "GRPC"}, {"lds", "cds-no-ambient", "DELTA_GRPC"},
		} {
			t.Run(variant.lds+" "+variant.cds+" "+variant.api, func(t *testing.T) {
				g := newReplayGateway(t, newCA(t, "mesh"), replayIdentity("egress", "gateway"), variant.lds, variant.cds)
				g.push(g.resources())
				g.start(home, variant.api)
				g.plane.waitAck(rdsType, "1")
				g.plane.waitAck(sdsType, "1")
				wantEqual(t, "keys were fetched before readiness", len(g.issuer.seen()) > 0, variant.lds == "lds-remote-jwks")
				g.checkTokens()
				g.checkOrigination()
				g.checkServers()
				g.checkTelemetry()
				g.checkWrongAuthorities()
			})
		}
	})
}

func (g *replayGateway) checkTokens() {
	t, c := g.t, g.plain()
	for name, tt := range map[string]struct {
		bearer string
		want   int
	}{
		"a group among others": {g.bearer(g.key, nil), 200},
		"a single group":       {g.bearer(g.key, replayObject{"groups": "agents"}), 200},
		"no token":             {"", 403},
		"another group":        {g.bearer(g.key, replayObject{"groups": []string{"staff"}}), 403},
		"no subject":           {g.bearer(g.key, replayObject{"sub": ""}), 403},
		"another audience":     {g.bearer(g.key, replayObject{"aud": "shop"}), 403},
		"another issuer":       {g.bearer(g.key, replayObject{"iss": "https://other.example.com"}), 401},
		"an expired token":     {g.bearer(g.key, replayObject{"exp": time.Now().Add(-time.Hour).Unix()}), 401},
		"another key":          {g.bearer(newKey(t, "k1"), nil), 401},
	} {
		headers, before := []string{"host", "api.example.com"}, len(g.api.seen())
		if tt.bearer != "" {
			headers = append(headers, "authorization", tt.bearer)
		}
		wantEqual(t, "status for "+name, c.get("/", headers...).status, tt.want)
		wantEqual(t, "the upstream is reached with "+name, len(g.api.seen()) > before, tt.want == 200)
	}
}

func (g *replayGateway) checkOrigination() {
	t, c := g.t, g.plain()
	g.call(c, "api.example.com", "x-internal", "1", "x-sub", "root").want(t, 200, "ok")
	seen := g.api.last(t)
	wantEqual(t, "the client certificate", seen.TLS.PeerCertificates[0].Subject.CommonName, "api-client")
	wantEqual(t, "the server name", seen.TLS.ServerName, "api.example.com")
	for header, want := range map[string]string{"x-via": "gateway", "x-sub": "agent-7", "x-internal": "", "authorization": ""} {
		wantEqual(t, header, strings.Join(seen.Header.Values(header), ","), want)
	}

	dialRaw(t, "127.0.0.1:8080").send("GET /a?b#c HTTP/1.1\r\nHost: api.example.com\r\nAuthorization: "+g.bearer(g.key, nil)+"\r\n\r\n").reply().want(t, 200, "ok")
	wantEqual(t, "a target that had a fragment", g.api.last(t).RequestURI, "/a?b")

	g.call(c, "files.example.com").want(t, 200, "ok")
	wantEqual(t, "the certificate from the agent's file", g.files.last(t).TLS.PeerCertificates[0].Subject.CommonName, "from-a-file")

	g.call(c, "web.example.com").want(t, 200, "ok")
	seen = g.web.last(t)
	wantEqual(t, "the identity shown to a sidecar", seen.TLS.PeerCertificates[0].URIs[0].String(), replayIdentity("egress", "gateway"))
	wantEqual(t, "the server name for a sidecar", seen.TLS.ServerName, "outbound_.80_._.web.app.svc.cluster.local")
	wantEqual(t, "the protocol agreed with a sidecar", seen.TLS.NegotiatedProtocol, "http/1.1")

	g.call(g.secure("9443", "backend.example.com", g.authorities[replayAPIServer], nil), "backend.example.com").want(t, 200, "ok")
	wantEqual(t, "the backend's server name", g.backend.last(t).TLS.ServerName, "backend.example.com")
	wantEqual(t, "status for an unknown host", g.call(c, "other.example.com").status, 404)
}

func (g *replayGateway) checkServers() {
	t := g.t
	mutual := func(leaf *devca.Leaf) *client {
		return g.secure("8443", "api.example.com", g.authorities[replayServer], leaf)
	}
	partner := issue(t, g.authorities[replayClientCA], "partner")
	g.call(mutual(partner), "api.example.com").want(t, 200, "ok")
	wantContains(t, "the forwarded certificate", g.api.last(t).Header.Get("x-forwarded-client-cert"), "CN=partner")

	inMesh := func(leaf *devca.Leaf) *client {
		c := g.secure("15443", "api.example.com", g.mesh, leaf)
		c.http.Transport.(*http.Transport).TLSClientConfig.InsecureSkipVerify = true // A SPIFFE certificate names no host.
		return c
	}
	web := inMesh(issue(t, g.mesh, "web", replayIdentity("app", "web")))
	web.get("/v1/items", "host", "api.example.com").want(t, 200, "ok")
	web.get("/v1/../admin", "host", "api.example.com").want(t, 403, "RBAC: access denied")
	inMesh(issue(t, g.mesh, "db", replayIdentity("app", "db"))).get("/v1/items", "host", "api.example.com").want(t, 403, "RBAC: access denied")

	for name, c := range map[string]*client{
		"no client certificate":            mutual(nil),
		"a client of the server's CA":      mutual(issue(t, g.authorities[replayServer], "partner")),
		"a client of the mesh's CA":        mutual(issue(t, g.mesh, "partner")),
		"an identity from another CA":      inMesh(issue(t, g.authorities[replayClientCA], "web", replayIdentity("app", "web"))),
		"a server name of no filter chain": g.secure("8443", "other.example.com", g.authorities[replayServer], partner),
	} {
		if got, err := c.try(c.request("GET", "/v1/items", nil, "host", "api.example.com", "authorization", g.bearer(g.key, nil))); err == nil {
			t.Errorf("%s got %d", name, got.status)
		}
	}
}

func (g *replayGateway) checkTelemetry() {
	waitTrafficMetric(g.proxy, 1, "istio_requests_total", "reporter=source", "response_code=200", "request_protocol=http",
		"source_workload_namespace=egress", "destination_service=web.app.svc.cluster.local", "destination_service_name=web")
	waitTrafficMetric(g.proxy, 3, "istio_requests_total", "reporter=source", "response_code=401")
	wantContains(g.t, "the agent's scrape", newClient(g.t, "127.0.0.1:15090", h1, nil).get("/stats/prometheus").body,
		"istio_requests_total{", "istio_request_duration_milliseconds_bucket{", "istio_request_bytes_sum{", "istio_response_bytes_count{")
	g.stdout.waitLine(g.t, `"GET / HTTP/1.1" 200 - via_upstream`, `"files.example.com" "`+g.files.address()+`" outbound|80||files.example.com `)
	g.stdout.waitLine(g.t, `"GET /v1/items HTTP/2" 403 - rbac_access_denied_matched_policy[none]`)
}

// checkWrongAuthorities changes one secret at a time, and puts it back.
func (g *replayGateway) checkWrongAuthorities() {
	t := g.t
	plain, toBackend := g.plain(), g.secure("9443", "backend.example.com", g.authorities[replayAPIServer], nil)
	await := func(why string, api, backend int) {
		g.push(g.resources())
		eventually(t, why, func() bool {
			return g.call(plain, "api.example.com").status == api && g.call(toBackend, "backend.example.com").status == backend
		})
	}
	apiCA, backendCA := g.authorities[replayAPICA], g.authorities[replayBackendCA]
	g.authorities[replayAPICA] = backendCA
	await("credentialName's CA is wrong", 503, 200)
	g.authorities[replayAPICA], g.authorities[replayBackendCA] = apiCA, apiCA
	await("the ConfigMap's CA is wrong", 200, 503)
	g.authorities[replayBackendCA], g.leaves[replayAPIClient] = backendCA, issue(t, g.mesh, "api-client")
	await("the client certificate is of the wrong CA", 503, 200)
}

// replayPlaceholder is the key set that istiod sends when it has none.
const replayPlaceholder = `{"keys": [{"kty": "RSA", "e": "AQAB", "n": "` +
	"0xObjM0UvS_oaazjpEYlAbwctEJ4L8pH3OuTb7qth7gUwqet-EzQB4dgFdvSdMgrLnSncQGRjpEYz3F3viIbH-3EN3TxSlPNviHxeOdyiBVfumN8dM" +
	"xbLvVJUpfNOnvmMxJcl-8NNjAwcOjk4otSALaYgYYyOPyvKtgVdrQr-FoubWX4yrjxW-MJ2-7OBeepUUNOsVwGV23YX03sVkkyvY3otRflkBcY3_HK" +
	"pBxJl9wk2GyOShN4_PNUF9-vwfnvOXMbCDX-w4PTef4geeb_GiT40YCKHTKMSPVanGRn5GExIWmki-mmqh94-mPTJyBR74ShspL3BxPZitDL574T1w" + `"}]}`

func TestIstioPlaceholderKeyFailsNoValidToken(t *testing.T) {
	replayInOwnNetwork(t, func(t *testing.T, home *netHost) {
		g := newReplayGateway(t, newCA(t, "mesh"), replayIdentity("egress", "gateway"), "lds", "cds")
		g.push(g.resources())
		g.start(home, "DELTA_GRPC")
		// edits are pairs of old and new text in the listeners.
		push := func(keySet string, edits ...string) {
			g.keySet = keySet
			var resources []replayObject
			if err := json.Unmarshal([]byte(strings.NewReplacer(edits...).Replace(string(must(json.Marshal(g.resources()))(t)))), &resources); err != nil {
				t.Fatal(err)
			}
			g.plane.waitAck(ldsType, g.push(resources))
		}
		wantProviders := func(keeping, refusing int) {
			t.Helper()
			wantEqual(t, "providers on kept keys", g.stat("server.jwks_placeholder.keeping"), keeping)
			wantEqual(t, "providers without keys", g.stat("server.jwks_placeholder.refusing"), refusing)
		}
		status := func(key jose.JSONWebKey) int {
			return g.plain().get("/", "host", "api.example.com", "authorization", g.bearer(key, nil)).status
		}
		// This connection keeps the first version of its listener draining, with the real keys.
		dialRaw(t, "127.0.0.1:8080").send("GET / HTTP/1.1\r\nHost: other\r\n\r\n").reply()

		mutual := g.secure("8443", "api.example.com", g.authorities[replayServer], issue(t, g.authorities[replayClientCA], "partner"))
		load := startLoad(t, []*client{g.plain(), mutual}, []string{"/"}, "host", "api.example.com", "authorization", g.bearer(g.key, nil))
		genuine := g.keySet
		for _, name := range []string{"origins-0", "origins-3"} {
			load.await(t, 50)
			push(replayPlaceholder, "origins-0", name)
			load.await(t, 50)
			wantProviders(4, 0)
		}
		// A server gets another host, and so another filter chain.
		push(replayPlaceholder, `"server_names":["backend.example.com"]`, `"server_names":["backend.example.com","new.example.com"]`)
		eventually(t, "the changed chain serves alone", func() bool { return g.stat("listener_manager.total_listeners_warming") == 0 })
		g.call(g.secure("9443", "backend.example.com", g.authorities[replayAPIServer], nil), "backend.example.com").want(t, 200, "ok")
		wantProviders(4, 0)
		wantEqual(t, "status for another key", status(newKey(t, "k1")), 401)
		g.waitLog("warning", "sent a placeholder; the last real keys stay in use", "issuer.example.com", "0.0.0.0_8080")
		wantContains(t, "the status page", g.admin("/status.json").body, `"degraded"`, "sent a placeholder; the last real keys stay in use")
		push(genuine)
		load.await(t, 50)
		wantProviders(0, 0)
		load.stop()

		next := newKey(t, "k2")
		push(replayKeySet(t, next))
		push(replayPlaceholder)
		wantEqual(t, "status for a key that was withdrawn before the outage", status(g.key), 401)
		wantEqual(t, "status for the latest key", status(next), 200)

		// Another policy takes this one's place, and then this one is back.
		push(replayPlaceholder, `"audiences":["gateway"]`, `"audiences":["gateway","shop"]`)
		wantEqual(t, "status under another policy", status(next), 401)
		push(replayPlaceholder)
		wantEqual(t, "status after the policy was removed", status(next), 401)
		wantProviders(0, 4)
		g.waitLog("warning", "its tokens are refused, since no earlier keys")
	})
}

func TestIstioSecretThatNeverComesIsExplained(t *testing.T) {
	replayInOwnNetwork(t, func(t *testing.T, home *netHost) {
		g := newReplayGateway(t, newCA(t, "mesh"), replayIdentity("egress", "gateway"), "lds", "cds")
		g.push(slices.DeleteFunc(g.resources(), func(r replayObject) bool { return r["name"] == replayAPIClient }))
		g.proxy = home.startProxy(g.bootstrap("DELTA_GRPC"), replayAgentFlags()...)
		parts := []string{replayAPIClient, "needed by cluster", "outbound|80||api.example.com", "has no Secret", "may not list Secrets", "CLUSTER_ID"}
		g.waitLog(append(parts, "secret did not come in time")...)
		wantContains(t, "what is missing", g.admin("/ready/waiting").body, parts...)
		wantContains(t, "the status page", g.admin("/status.json").body, parts...)
		wantEqual(t, "status without the secret", g.call(g.plain(), "api.example.com").status, 503)
		g.call(g.plain(), "files.example.com").want(t, 200, "ok")

		g.plane.waitAck(sdsType, g.push(g.resources()))
		eventually(t, "the late secret is used", func() bool { return g.call(g.plain(), "api.example.com").status == 200 })
		wantEqual(t, "causes are still given", strings.Contains(g.admin("/ready/waiting").body+g.admin("/status.json").body, "likely causes"), false)
	})
}

func TestIstioSidecarCaptureIsNACKed(t *testing.T) {
	replayInOwnNetwork(t, func(t *testing.T, _ *netHost) {
		n := newReplayNode(t, "sidecar", newCA(t, "mesh"), replayIdentity("app", "web"))
		// Clusters would only hold the listeners back, waiting for secrets that were not captured.
		n.push(replayResources(t, "sidecar", "lds", "rds"))
		n.proxy = launchProxy(t, n.bootstrap("DELTA_GRPC"))
		wantContains(t, "the NACK", n.plane.waitNack(ldsType, "1"),
			`listener "virtualInbound": Istio's sidecar role is not supported`, `listener "virtualOutbound": Istio's sidecar role is not supported`)
		wantEqual(t, "warnings", strings.Count(n.stderr.String(), "node.id: Istio's sidecar role is not supported"), 1)
	})
}
