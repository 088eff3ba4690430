package e2e

import (
	"crypto/sha1"
	"encoding/base64"
	"fmt"
	"strings"
	"testing"
)

func htpasswdLine(user, password string) string {
	hash := sha1.Sum([]byte(password))
	return user + ":{SHA}" + base64.StdEncoding.EncodeToString(hash[:]) + "\n"
}

func TestBasicAuth(t *testing.T) {
	t.Parallel()
	const filterType = "filters.http.basic_auth.v3.BasicAuth"
	users := "users: " + inline("\ufeff# staff\r\n"+htpasswdLine("one", "pass:word"))
	up := startUpstream(t, nil)
	p := startProxy(t, bootstrap{
		listeners: []listener{
			{
				filters: []string{extension("basic", filterType, users, "forward_username_header: X-User, emit_dynamic_metadata: true")},
				routes: []string{
					routeWith("/admin", "basic", typed(filterType+"PerRoute", "realm: admins, users: "+inline(htpasswdLine("two", "other")))),
					routeWith("/open", "basic", filterOff),
					"{match: {prefix: /}, route: {cluster: up}, request_headers_to_add: [{header: {key: x-noted, value: '%DYNAMIC_METADATA(basic:username)%'}}]}",
				},
			},
			{name: "lenient", filters: []string{extension("basic", filterType, users,
				"allow_missing: true, authentication_header: x-login, forward_username_header: x-user, realm: site")}},
		},
		clusters: []cluster{up.cluster(h1)},
	}.String())
	c, right := p.client(h1), basicCredentials("one:pass:word")
	for credentials, why := range map[string]string{
		"Bearer token":               "Expected 'Basic' authentication scheme.",
		"Basic !":                    "Invalid basic credential format.",
		basicCredentials("one:pass"): "Invalid username/password combination.",
		basicCredentials("nobody:"):  "Invalid username/password combination.",
	} {
		c.get("/", "authorization", credentials).want(t, 401, "User authentication failed. "+why)
	}
	wantHeaders(t, c.get(`/?q="`, "Host", "site").header, "www-authenticate", `Basic realm="http://site/?q=\""`)
	wantHeaders(t, c.get("/admin", "authorization", right).header, "www-authenticate", `Basic realm="admins"`)
	wantEqual(t, "requests that reached the upstream", len(up.seen()), 0)
	c.get("/admin", "authorization", basicCredentials("two:other")).want(t, 200, "ok")
	c.get("/", "authorization", right, "authorization", basicCredentials("root:"), "x-user", "root").want(t, 200, "ok")
	wantHeaders(t, up.last(t).Header, "x-user", "one", "x-noted", "one", "authorization", right)
	c.get("/open", "x-user", "root").want(t, 200, "ok")
	wantHeaders(t, up.last(t).Header, "x-user", "")
	p.waitStat("http.in.basic_auth.allowed", 2)

	lenient := newClient(t, p.address("lenient"), h1, nil)
	lenient.get("/", "x-user", "root", "x-login", "Bearer token", "x-login", basicCredentials("root:")).want(t, 200, "ok")
	wantHeaders(t, up.last(t).Header, "x-user", "", "x-login", "Bearer token")
	wantEqual(t, "status with a tab for the space", lenient.get("/", "x-login", strings.Replace(basicCredentials("root:"), " ", "\t", 1)).status, 401)
	wantHeaders(t, lenient.get("/", "x-login", basicCredentials("one:")).header, "www-authenticate", `Basic realm="site"`)
	if dump := p.admin("/config_dump").body; strings.Contains(dump, "{SHA}") {
		t.Error("the dump shows a password's hash")
	}
}

func TestAPIKeyAuth(t *testing.T) {
	t.Parallel()
	const filterType = "filters.http.api_key_auth.v3.ApiKeyAuth"
	first, second, own := newSecret(), newSecret(), newSecret()
	up := startUpstream(t, nil)
	p := startProxy(t, gateway(listener{
		filters: []string{extension("keys", filterType,
			fmt.Sprintf("credentials: [{key: %s, client: first}, {key: %s, client: second}]", first, second),
			"key_sources: [{header: X-Key}, {query: key}, {cookie: key}], forwarding: {header: x-client, hide_credentials: true}")},
		// The harness fails a test whose log shows a key.
		manager: "access_log: " + list(extension("log", "access_loggers.stream.v3.StderrAccessLog",
			`log_format: {text_format_source: {inline_string: "%RESPONSE_CODE_DETAILS% %REQ(:path)% %REQ(x-key)% %REQ(x-own)% %REQ(cookie)%\n"}}`)),
		routes: []string{
			routeWith("/first", "keys", typed(filterType+"PerRoute", "allowed_clients: [first]")),
			routeWith("/own", "keys", typed(filterType+"PerRoute", "credentials: [{key: "+own+", client: own}], key_sources: [{header: x-own}], forwarding: {}")),
			routeWith("/open", "keys", filterOff),
			otherRoutes,
		},
	}, up.cluster(h1)))
	c := p.client(h1)
	c.get("/").want(t, 401, "Client authentication failed.")
	c.get("/", "x-key", "wrong").want(t, 401, "Client authentication failed.")
	c.get("/own", "x-own", first).want(t, 401, "Client authentication failed.")
	c.get("/first?key="+second, "cookie", "key="+second).want(t, 403, "Client is forbidden.")
	wantEqual(t, "requests that reached the upstream", len(up.seen()), 0)

	c.get("/first", "x-key", "Bearer "+first, "x-client", "root").want(t, 200, "ok")
	wantHeaders(t, up.last(t).Header, "x-client", "first", "x-key", "")
	c.get("/?a=1&key="+second).want(t, 200, "ok")
	wantEqual(t, "path", up.last(t).RequestURI, "/?a=1")
	c.get("/", "cookie", "key="+second+"; b=2").want(t, 200, "ok")
	wantHeaders(t, up.last(t).Header, "x-client", "second", "cookie", "b=2")
	c.get("/own", "x-own", own, "x-client", "root").want(t, 200, "ok")
	wantHeaders(t, up.last(t).Header, "x-own", own, "x-client", "")
	c.get("/open", "x-client", "root").want(t, 200, "ok")
	wantHeaders(t, up.last(t).Header, "x-client", "")
	p.waitLog("client_not_allowed /first?key=[redacted]")
	p.waitStat("http.in.api_key_auth.unauthorized", 3)
}
