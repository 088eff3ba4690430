package e2e

import (
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"

	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/egress/audit"
)

const rulesSecrets = "secrets: {api: {file: token}}"

// rulesEntry lists a host with the token as its credential.
func rulesEntry(host string, fields ...string) string {
	return fmt.Sprintf("  - {host: %q, bearer: api, ca: roots.pem, %s}", host, strings.Join(fields, ", "))
}

func rulesByName(u *upstream) string {
	return strings.Replace(u.address(), "127.0.0.1", "localhost", 1)
}

// rulesTunnel opens an intercepted tunnel, for requests that net/http would not send.
func rulesTunnel(e *egress, target string, headers ...string) *gateConn {
	e.t.Helper()
	host, _, _ := strings.Cut(target, ":")
	return must(dialGate(e.t, e.address("proxy")).tunnel(target, headers...).startTLS(&tls.Config{ServerName: host, RootCAs: e.roots()}))(e.t)
}

func TestEgressRefusalCanBePastedAsTheFile(t *testing.T) {
	t.Parallel()
	f := newEgressFolder(t)
	api, plain := f.startAPI(nil), startUpstream(t, nil)
	e := f.serve(rulesSecrets, "upstreams:", rulesEntry(api.address()))

	refused := dialGate(t, e.address("proxy")).ask(gateRequest("CONNECT", "Unlisted.test.:443", "unlisted.test"))
	wantGateRefusal(t, refused, 403, audit.HostNotListed, "unlisted.test:443 is not listed")
	line := gateAudit(e.proxy, "unlisted.test")
	wantEqual(t, "audit", fmt.Sprintln(line.Decision, line.Reason, line.Status, line.Fix), "deny host_not_listed 403 upstreams:\n  - host: unlisted.test\n\n")

	refused = e.clientOf(plain.URL, h1, nil).get("/")
	wantGateRefusal(t, refused, 403, audit.HostNotListed)
	wantEqual(t, "connections to an unlisted host", plain.connections.Load(), 0)
	newEgressFolder(t).serve(refused.body).clientOf(plain.URL, h1, nil).get("/").want(t, 200, "ok")
}

func TestEgressRulesJudgeThePathAsAnUpstreamWould(t *testing.T) {
	t.Parallel()
	f := newEgressFolder(t)
	api := f.startAPI(nil)
	host := api.address()
	e := f.serve(rulesSecrets, "upstreams:", rulesEntry(host, `allow: ["GET /repos/acme/**", "POST /repos/acme/issues", "GET /@scope%2fname"]`))
	c := rulesTunnel(e, host)

	// The first is scenario 19.
	allowed := []string{"/@scope%2fname", "/repos/acme/a/../b//c%2Fd;e=%7e?next=/../..&x=%2f", "/repos/%61cme/caf%C3%A9"}
	for _, path := range allowed {
		c.ask(gateRequest("GET", path, host)).want(t, 200, "ok")
		wantEqual(t, "the path that arrived", api.last(t).RequestURI, path)
	}
	line := gateAudit(e.proxy, "@scope")
	wantEqual(t, "audit", fmt.Sprintln(line.Client, line.Upstream, line.Rule, line.Credentials), fmt.Sprintln(c.LocalAddr(), host, "GET /@scope%2fname [api]"))

	for _, path := range []string{"/user", "/repos/acme/../x", "/repos/acme/%2e%2e/x", "/repos/acme/..%2fx", "/repos/acme/%252e%252e/x", "/repos/acme/..;/x", `/repos/acme/..\x`} {
		wantGateRefusal(t, c.ask(gateRequest("GET", path, host)), 403, audit.RequestNotAllowed)
	}
	wantGateRefusal(t, c.ask(gateRequest("DELETE", `/repos/acme/"<b>?key=`+newSecret(), host)), 403, audit.RequestNotAllowed,
		"  - host: "+host+"\n"+`    allow: ["DELETE /repos/acme/\"<b>"]`)
	for _, override := range []string{"X-HTTP-Method-Override: delete", "X_Method_Override: PUT", "X-Original-URL: /user", "X-Rewrite-URL: /repos/acme/x"} {
		wantGateRefusal(t, c.ask(gateRequest("POST", "/repos/acme/issues", host, override)), 403, audit.OverrideHeader)
	}
	wantGateRefusal(t, c.ask(gateRequest("POST", "/repos/acme/issues?%5Fmethod=DELETE", host)), 403, audit.OverrideHeader, `allow: ["DELETE /repos/acme/issues"]`)
	wantGateRefusal(t, dialGate(t, e.address("proxy")).ask(gateRequest("GET", "https://"+host+"/user", host)), 403, audit.RequestNotAllowed)
	wantGateRefusal(t, e.clientOf(api.URL, h2, nil).get("/repos/acme/%2e%2e/x"), 403, audit.RequestNotAllowed)
	wantEqual(t, "requests upstream", len(api.seen()), len(allowed))

	c.ask(gateRequest("POST", "/repos/acme/issues", host, "X-HTTP-Method-Override: GET")).want(t, 200, "ok")
	gateAudit(e.proxy, `"POST"`, `"allow",`)
	wantEqual(t, "audit lines", strings.Count(e.stdout.String(), "\n"), 19)
}

// Scenario 18.
func TestEgressTunnelAndHostMustAgree(t *testing.T) {
	t.Parallel()
	f := newEgressFolder(t)
	a, b := f.startAPI(nil), f.startAPI(nil)
	hostA, hostB := rulesByName(a), b.address()
	e := f.serve(rulesSecrets, "upstreams:", rulesEntry(hostA, "allow_private: true"), fmt.Sprintf("  - {host: %q, ca: roots.pem, allow: [/**]}", hostB))

	for target, other := range map[string]string{hostA: hostB, hostB: hostA} {
		name, _, _ := strings.Cut(target, ":")
		for _, request := range []string{
			gateRequest("GET", "/", other), gateRequest("GET", "/", name), gateRequest("GET", "/", name+":1"),
			gateRequest("GET", "https://"+other+"/", target), gateRequest("GET", "http://"+target+"/", target), gateRequest("CONNECT", other, target),
		} {
			wantGateRefusal(t, rulesTunnel(e, target).ask(request), 421, audit.HostMismatch, "the tunnel to "+target)
		}
		wantGateRefusal(t, e.clientOf("https://"+target, h2, nil).get("/", "Host", other), 421, audit.HostMismatch)
	}
	if _, err := dialGate(t, e.address("proxy")).tunnel(hostB).startTLS(&tls.Config{ServerName: "localhost", InsecureSkipVerify: true}); err == nil {
		t.Error("a tunnel to one host took a handshake for another")
	}
	wantEqual(t, "requests upstream", len(a.seen())+len(b.seen()), 0)

	rulesTunnel(e, hostA).ask(gateRequest("GET", "/", strings.ToUpper(hostA))).want(t, 200, "ok")
	wantEqual(t, "A's credential", a.last(t).Header.Get("Authorization"), "Bearer "+f.token)
	dialGate(t, e.address("proxy")).ask(gateRequest("GET", "https://"+hostB+"/", hostA)).want(t, 200, "ok")
	wantEqual(t, "B's Host and credential", b.last(t).Host+b.last(t).Header.Get("Authorization"), hostB)
}

func TestEgressExplainsWhyAListedHostFailed(t *testing.T) {
	t.Parallel()
	f := newEgressFolder(t)
	api, stranger := f.startAPI(nil), startTLSUpstream(t, serverTLS(issue(t, newCA(t, "other"), "localhost"), nil), nil)
	passed, down := rulesByName(f.startAPI(nil)), closedAddress(t)
	f.put("old", signClaims(t, newKey(t, "a"), fmt.Sprintf(`{"exp": %d}`, time.Now().Add(2*time.Second).Unix())))
	e := f.serve("secrets: {api: {file: token}, old: {file: old}}", "upstreams:",
		rulesEntry(rulesByName(api)), rulesEntry(stranger.address()), rulesEntry(down), fmt.Sprintf("  - {host: %q}", passed),
		fmt.Sprintf("  - {host: %q, bearer: old, ca: roots.pem}", api.address()))
	get := func(host string) reply { return e.clientOf("https://"+host, h1, nil).get("/") }

	wantGateRefusal(t, get(rulesByName(api)), 403, audit.AddressRefused, "  - host: "+rulesByName(api)+"\n    allow_private: true\n")
	wantGateRefusal(t, dialGate(t, e.address("proxy")).ask(gateRequest("CONNECT", passed, passed)), 403, audit.AddressRefused, "allow_private: true")
	wantEqual(t, "connections to a refused address", api.connections.Load(), 0)
	wantGateRefusal(t, get(stranger.address()), 502, audit.UpstreamNotVerified, "ca: roots.pem")
	wantEqual(t, "requests to a host that did not verify", len(stranger.seen()), 0)
	wantGateRefusal(t, get(down), 502, audit.UpstreamFailed)
	wantEqual(t, "decision", gateAudit(e.proxy, string(audit.UpstreamFailed)).Decision, audit.Allow)

	c := e.clientOf(api.URL, h1, nil)
	eventually(t, "the token has expired", func() bool { return c.get("/").status != 200 })
	wantGateRefusal(t, c.get("/"), 502, audit.CredentialMissing, `secret "old"`)
}

func TestEgressEntriesAreForTheirCallers(t *testing.T) {
	t.Parallel()
	f := newEgressFolder(t)
	api, private := f.startAPI(nil), f.startAPI(nil)
	reader, writer := url.UserPassword("reader", newSecret()), url.UserPassword("writer", newSecret())
	for _, user := range []*url.Userinfo{reader, writer} {
		password, _ := user.Password()
		f.put(user.Username(), password)
	}
	e := f.serve("secrets: {api: {file: token}, reader: {file: reader}, writer: {file: writer}}",
		"callers: {reader: {password: reader}, writer: {password: writer}}", "upstreams:",
		rulesEntry(api.address(), "callers: [reader]", "allow: [GET /**]"), rulesEntry(api.address(), "callers: [writer]"),
		rulesEntry(private.address(), "callers: [writer]"))

	asReader, asWriter := e.clientOf(api.URL, h2, reader), e.clientOf(api.URL, h2, writer)
	asReader.get("/").want(t, 200, "ok")
	wantGateRefusal(t, asReader.do(asReader.request("PUT", "/", nil)), 403, audit.RequestNotAllowed)
	asWriter.do(asWriter.request("PUT", "/", nil)).want(t, 200, "ok")
	wantEqual(t, "caller", gateAudit(e.proxy, `"PUT"`, `"deny"`).Caller, "reader")
	wantEqual(t, "caller", gateAudit(e.proxy, `"PUT"`, `"status":200`).Caller, "writer")

	password, _ := reader.Password()
	wantGateRefusal(t, dialGate(t, e.address("proxy")).ask(gateRequest("CONNECT", private.address(), "x", gateBasic("reader", password))),
		403, audit.CallerNotListed, "  - host: "+private.address()+"\n"+`    callers: ["reader"]`)
}

func TestEgressKnowsCallersByJWT(t *testing.T) {
	t.Parallel()
	f, key := newEgressFolder(t), newKey(t, "a")
	api := f.startAPI(nil)
	keys := string(must(json.Marshal(jose.JSONWebKeySet{Keys: []jose.JSONWebKey{key.Public()}}))(t))
	idp := f.startAPI(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/.well-known/openid-configuration" {
			fmt.Fprintf(w, `{"issuer": "https://%s", "jwks_uri": "https://%[1]s/keys"}`, r.Host)
		} else {
			_, _ = io.WriteString(w, keys)
		}
	})
	down := "http://" + closedAddress(t)
	f.put("keys.json", keys)
	file := []string{
		"secrets: {api: {file: token}, keys: {file: keys.json}, roots: {ca_bundle: {file: roots.pem}}}", "callers:",
		fmt.Sprintf(`  ci: {jwt: {issuer: %q, ca_secret: roots, audience: [sendling], subject: "repo:acme/*", claims: {ref: main}}}`, idp.URL),
		`  local: {jwt: {issuer: local, jwks_secret: keys, audience: [sendling], subject: "*"}}`,
		fmt.Sprintf(`  down: {jwt: {issuer: %q, audience: [sendling], subject: "*"}}`, down),
		"upstreams:", rulesEntry(api.address()),
	}
	e := f.serve(file...)
	claims := func(issuer string, life time.Duration) string {
		return fmt.Sprintf(`{"iss": %q, "aud": "sendling", "sub": "repo:acme/app:push", "ref": "main", "exp": %d}`, issuer, time.Now().Add(life).Unix())
	}
	try := func(token string) reply {
		return dialGate(t, e.address("proxy")).ask(gateRequest("GET", api.URL+"/", "x", "Proxy-Authorization: Bearer "+token))
	}

	good := claims(idp.URL, time.Hour)
	try(signClaims(t, key, good)).want(t, 200, "ok")
	wantEqual(t, "caller", gateAudit(e.proxy, `"status":200`).Caller, "ci")
	for cause, token := range map[string]string{
		"subject or claims":  signClaims(t, key, strings.Replace(good, "acme", "other", 1)),
		"those of any":       signClaims(t, key, strings.Replace(good, "main", "fork", 1)),
		"audience":           signClaims(t, key, strings.Replace(good, `"sendling"`, `"other"`, 1)),
		"expired":            signClaims(t, key, claims(idp.URL, -time.Second)),
		"signature":          signClaims(t, newKey(t, "a"), good),
		"that of any caller": signClaims(t, key, claims("https://other.test", time.Hour)),
	} {
		wantGateRefusal(t, try(token), 407, audit.Unauthenticated, cause)
	}
	wantGateRefusal(t, try(signClaims(t, key, claims(down, time.Hour))), 503, audit.CallerUnverifiable)

	c := rulesTunnel(e, api.address(), gateBasic("anyone", signClaims(t, key, claims("local", 3*time.Second))))
	get := gateRequest("GET", "/", api.address())
	c.ask(get).want(t, 200, "ok")
	eventually(t, "the tunnel's token has expired", func() bool { return c.ask(get).status != 200 })
	wantGateRefusal(t, c.ask(get), 403, audit.CallerExpired)
	wantEqual(t, "caller", gateAudit(e.proxy, string(audit.CallerExpired)).Caller, "local")

	// The keys outlive a reload during their issuer's outage.
	idp.Close()
	f.configure(append(file, "  - {host: added.test}", "audit: audit.log")...)
	eventually(t, "the new file is in use", func() bool {
		try(signClaims(t, key, good)).want(t, 200, "ok")
		lines, _ := os.ReadFile(f.path("audit.log"))
		return strings.Contains(string(lines), `"caller":"ci"`)
	})
}

func TestEgressKnowsCallersByCertificate(t *testing.T) {
	t.Parallel()
	f := newEgressFolder(t)
	api, own := f.startAPI(nil), f.apiLeaf()
	f.put("proxy.pem", string(own.CertPEM)+string(own.KeyPEM))
	e := f.serve(rulesSecrets, "tls: {cert: proxy.pem}", "client_ca: roots.pem",
		`callers: {batch: {certificate: "spiffe://prod/batch/*"}, web: {certificate: "*.web.test"}}`, "upstreams:", rulesEntry(api.address()))
	dial := func(subject devca.Subject) *gateConn {
		return must(dialGate(t, e.address("proxy")).startTLS(&tls.Config{
			ServerName: "localhost", RootCAs: f.ca.Pool(), Certificates: []tls.Certificate{must(f.ca.Issue(subject))(t).TLS},
		}))(t)
	}
	direct := gateRequest("GET", api.URL+"/", "x")

	dial(devca.Subject{DNSNames: []string{"A.web.test"}}).ask(direct).want(t, 200, "ok")
	wantEqual(t, "caller", gateAudit(e.proxy, `"status":200`).Caller, "web")
	for _, subject := range []devca.Subject{{DNSNames: []string{"a.b.web.test"}}, {URIs: []string{"spiffe://prod/batch/a/b"}}, {CommonName: "a.web.test"}} {
		wantGateRefusal(t, dial(subject).ask(direct), 407, audit.Unauthenticated)
	}

	brief := devca.Subject{URIs: []string{"spiffe://prod/batch/a"}, NotAfter: time.Now().Add(3 * time.Second)}
	outer := dial(brief)
	inner := must(dial(brief).tunnel(api.address()).startTLS(&tls.Config{ServerName: "127.0.0.1", RootCAs: e.roots()}))(t)
	get := gateRequest("GET", "/", api.address())
	inner.ask(get).want(t, 200, "ok")
	eventually(t, "the certificate has expired", func() bool { return inner.ask(get).status != 200 })
	wantGateRefusal(t, inner.ask(get), 403, audit.CallerExpired)
	wantGateRefusal(t, outer.ask(direct), 407, audit.Unauthenticated, "has expired")
}
