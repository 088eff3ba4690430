package e2e

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

// expiringToken is a canary in the form of a JWT.
func expiringToken(life time.Duration) string {
	encode := base64.RawURLEncoding.EncodeToString
	return encode([]byte(`{"alg":"HS256"}`)) + "." + encode(fmt.Appendf(nil, `{"exp":%d}`, time.Now().Add(life).Unix())) + "." + newSecret()
}

func TestStatusPageInABrowser(t *testing.T) {
	t.Parallel()
	b := startBrowser(t)
	const hostileName, hostilePath = `<img/src=x/onerror=window.ran=1>`, `/<script>window.ran=1</script>"><svg/onload=window.ran=1>`
	files := newEgressFolder(t)
	api := files.startAPI(nil)
	files.put("token", expiringToken(3*time.Hour))
	files.put("password", "open-sesame")
	p := files.serve(
		fmt.Sprintf("secrets: {api: {file: token}, password: {file: password}, %q: {file: absent, optional: true}}", hostileName),
		"callers: {builder: {password: password}}",
		fmt.Sprintf("upstreams: [{host: %q, allow: [GET /ok], bearer: api, ca: roots.pem}]", api.address()))
	client := p.clientOf("https://"+api.address(), h1, url.UserPassword("builder", "open-sesame"))
	client.get("/ok").want(t, http.StatusOK, "ok")

	b.open(p.adminURL + "/")
	b.waitText("#state", "Ready")
	b.waitText("#secrets", "api", "file token", "expires in 3 h", "made in memory", "Failing", hostileName, "no such file")
	b.waitText("#upstreams", api.address(), "1 of 1")
	b.waitText("#refusals", "Nothing has been refused")
	b.waitText("#key-sets, #control-plane", "No JWTs", "All configuration is local")

	for range 2 {
		wantEqual(t, "status", client.get("/admin?key="+newSecret()).status, http.StatusForbidden)
	}
	b.waitText("#refusals", "builder", api.address(), "GET /admin", "403", "request_not_allowed", "no rule for", "2 times")
	dialRaw(t, p.address("proxy")).send("GET http://unlisted.test" + hostilePath + " HTTP/1.1\r\nHost: unlisted.test\r\n\r\n").reply()
	b.waitText("#refusals", hostilePath, "407", "127.0.0.1")
	eventually(t, "both plots show the traffic", func() bool {
		return b.evaluate(`Boolean(document.querySelector("#request-plot .line") && document.querySelector("#error-plot .client"))`) == "true"
	})
	wantEqual(t, "what the hostile text made or ran", b.evaluate(`[window.ran, document.querySelectorAll("img, [onload], main script").length]`), ",0")
	wantNoSecret(t, "the page", b.evaluate("document.documentElement.outerHTML"))
	wantNoSecret(t, "the report", p.admin("/status.json").body)

	b.setWindow(360, 700, "dark")
	eventually(t, "the page fits a narrow window", func() bool { return b.evaluate("document.documentElement.scrollWidth") == "360" })

	client.http.CloseIdleConnections()
	wantEqual(t, "signalling", p.cmd.Process.Signal(syscall.SIGTERM), nil)
	b.waitText("#silence", "not answering")
	b.waitText("#state", "No answer")
	wantEqual(t, "the browser's complaints", strings.Join(b.complaints, "\n"), "")
}

func TestStatusPageOfEnvoyConfiguration(t *testing.T) {
	t.Parallel()
	b, sds := startBrowser(t), startSDS(t)
	var outage atomic.Bool
	issuer := startUpstream(t, func(w http.ResponseWriter, _ *http.Request) {
		if outage.Load() {
			w.WriteHeader(http.StatusBadGateway)
		}
		fmt.Fprint(w, `{"keys": [{"kty": "oct", "kid": "spring", "k": "c2VjcmV0"}]}`)
	})
	jwt := extension("jwt", "filters.http.jwt_authn.v3.JwtAuthentication",
		`providers: {idp: {remote_jwks: {http_uri: {uri: "http://login.test/keys", cluster: idp, timeout: 5s}, cache_duration: 1s}}}`,
		"rules: [{match: {prefix: /private}, requires: {provider_name: idp}}]")
	p := launchProxy(t, bootstrap{
		listeners: []listener{{filters: []string{jwt, injector(fromSDS("pushed", "initial_fetch_timeout: 0s"))}}},
		clusters:  []cluster{{endpoints: []string{closedAddress(t)}}, {name: "idp", endpoints: []string{issuer.address()}}, sds.cluster()},
		secrets:   []string{staticToken("fixed", inline(newSecret()))},
	}.String())

	b.open(p.adminURL + "/status")
	b.waitText("#state", "Starting")
	b.waitText("#waiting", "Not ready", `token "pushed"`)
	sds.pushToken("pushed", newSecret())
	b.waitText("#state", "Ready")
	b.waitText("#key-sets", "OK", "http://login.test/keys", "Key spring")

	outage.Store(true)
	sds.pushToken("pushed", newSecret()+"\nsecond line")
	wantEqual(t, "status", p.client(h1).get("/private").status, http.StatusUnauthorized)
	wantEqual(t, "status", p.client(h1).get("/public").status, http.StatusServiceUnavailable)
	b.waitText("#control-plane", "Rejected", "Secret pushed", "NACK", "line break")
	b.waitText("#secrets", "Degraded", "SDS", "line break", "fixed", "the configuration")
	b.waitText("#key-sets", "Degraded", "Key spring", "status 502")
	b.waitText("#refusals", "GET /private", "401", "Jwt_is_missing", "GET /public", "503")
	b.waitText("#upstreams", "Failing", "0 of 1", "every connection has failed")
	wantNoSecret(t, "the report", p.admin("/status.json").body)
	wantEqual(t, "the browser's complaints", strings.Join(b.complaints, "\n"), "")
}

func TestStatusPageLeavesTheListToOtherClients(t *testing.T) {
	t.Parallel()
	rewritten := "{match: {prefix: /bot}, route: {cluster: up, prefix_rewrite: /rewritten}}"
	p := startProxy(t, gateway(listener{routes: []string{rewritten, "{match: {prefix: /gone}, direct_response: {status: 410}}"}},
		cluster{endpoints: []string{closedAddress(t)}}))
	wantContains(t, "/", p.admin("/").body, "admin commands are:", "/status:")
	wantContains(t, "the policy", p.admin("/status").header.Get("Content-Security-Policy"), "default-src 'none'", "script-src 'sha256-")

	wantEqual(t, "status", p.client(h1).get("/gone").status, http.StatusGone)
	wantEqual(t, "status", p.client(h1).get("/bot").status, http.StatusServiceUnavailable)
	wantContains(t, "the report", p.admin("/status.json").body, `"path": "/bot"`, `"refusals_total": 1`, `"secrets": []`)
}
