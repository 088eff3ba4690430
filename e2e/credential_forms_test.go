package e2e

import (
	"bytes"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

// ownInjector overwrites with a sendling.injector.v1.Credential.
func ownInjector(fields ...string) string {
	return injectorOf("overwrite: true",
		mapping("name: own", "typed_config: "+mapping(`"@type": type.googleapis.com/sendling.injector.v1.Credential`, joinNonEmpty(fields))))
}

// startInjecting puts the secret "key" in each request to u, from the cluster's chain.
func startInjecting(t *testing.T, u *upstream, up protocol, secret string, fields ...string) *proxy {
	api := u.cluster(up)
	api.filters = []string{ownInjector(append(fields, "secret: {name: key}")...)}
	return startProxy(t, bootstrap{
		listeners: []listener{{manager: allowWebSocket}},
		clusters:  []cluster{api},
		secrets:   []string{staticToken("key", inline(secret))},
	}.String())
}

func basicCredentials(pair string) string {
	return "Basic " + base64.StdEncoding.EncodeToString([]byte(pair))
}

func TestCredentialForms(t *testing.T) {
	forEachPairing(t, func(t *testing.T, down, up protocol) {
		secret, user := newSecret()+"+/&=", newSecret()
		escaped := url.QueryEscape(secret)
		u := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
			_, _ = fmt.Fprint(w, r.RequestURI, r.Header)
			_, _ = io.Copy(w, r.Body)
		})
		forms := map[string]string{
			"basic":  "secret: {name: key}, basic: {user: git}",
			"user":   "basic: {user_secret: {name: user}}",
			"query":  "secret: {name: key}, query: {name: api_key}",
			"header": "secret: {name: key}, placeholder: {text: HERE, header: Authorization}",
			"param":  "secret: {name: key}, placeholder: {text: HERE, query: k}",
		}
		config := bootstrap{listeners: []listener{{}}, secrets: []string{staticToken("key", inline(secret)), staticToken("user", inline(user))}}
		for name, form := range forms {
			api := u.cluster(up)
			api.name, api.filters = name, []string{ownInjector(form)}
			config.clusters = append(config.clusters, api)
			config.listeners[0].routes = append(config.listeners[0].routes, fmt.Sprintf("{match: {prefix: /%s}, route: {cluster: %[1]s}}", name))
		}
		c := startProxy(t, config.String()).client(down)
		for _, tt := range []struct{ path, sent, wantPath, want string }{
			{"/basic", "theirs", "/basic", basicCredentials("git:" + secret)},
			{"/user", "theirs", "/user", basicCredentials(user + ":")},
			{"/query", "a", "/query?api_key=" + escaped, "a"},
			{"/query/%2f?b=%7e+&api_key=1&&%61pi%5Fkey=2&api_key&api_keys=%zz", "a", "/query/%2f?b=%7e+&&api_keys=%zz&api_key=" + escaped, "a"},
			{"/header?k=HERE", "token HERE", "/header?k=HERE", "token " + secret},
			{"/header", basicCredentials("me:HERE"), "/header", basicCredentials("me:" + secret)},
			{"/header", "theirs", "/header", "theirs"},
			{"/param/HERE?a=HERE&%6b=v%48ERE&z=%7e", "HERE", "/param/HERE?a=HERE&%6b=v" + escaped + "&z=%7e", "HERE"},
			{"/param?k=theirs", "a", "/param?k=theirs", "a"},
		} {
			got := c.do(c.request("POST", tt.path, strings.NewReader("body HERE"), "Authorization", tt.sent, "X-Other", "HERE"))
			arrived := u.last(t)
			wantEqual(t, "target", arrived.RequestURI, tt.wantPath)
			wantEqual(t, "authorization", strings.Join(arrived.Header.Values("Authorization"), ","), tt.want)
			wantEqual(t, "another header", arrived.Header.Get("X-Other"), "HERE")
			wantNoSecret(t, "the reply", got.body)
			if !strings.HasSuffix(got.body, "body HERE") || strings.HasPrefix(tt.want, "Basic") && strings.Contains(got.body, tt.want[14:34]) {
				t.Errorf("%s: the echo is %q", tt.path, got.body)
			}
		}
	})
}

func TestAQuerySecretStaysOutOfLogsAndRedirects(t *testing.T) {
	t.Parallel()
	secret, u := newSecret(), startUpstream(t, nil)
	p := startProxy(t, bootstrap{
		listeners: []listener{{
			filters: []string{ownInjector("secret: {name: key}, query: {name: key}, allow_echo: true")},
			manager: stdoutLog("logged %REQ(:PATH)% %REQ(X-ENVOY-ORIGINAL-PATH)%"),
			routes: []string{
				"{match: {prefix: /moved}, redirect: {host_redirect: elsewhere.test}}",
				"{match: {prefix: /old}, route: {cluster: up, prefix_rewrite: /new, retry_policy: {retry_on: 5xx}}}",
			},
		}},
		clusters: []cluster{u.cluster(h1)},
		secrets:  []string{staticToken("key", inline(secret))},
	}.String())
	wantEqual(t, "location", p.client(h1).get("/moved?a=1").header.Get("Location"), "http://elsewhere.test/moved?a=1")
	p.client(h1).get("/old?a=1").want(t, 200, "ok")
	wantEqual(t, "target", u.last(t).RequestURI, "/new?a=1&key="+secret)
	p.stdout.waitLine(t, "logged /new?a=1 /old?a=1")
}

func TestAQuerySecretIsNeverIndexed(t *testing.T) {
	t.Parallel()
	secret, server := newSecret(), must(net.Listen("tcp", "127.0.0.1:0"))(t)
	t.Cleanup(func() { _ = server.Close() })
	p := startProxy(t, bootstrap{
		listeners: []listener{{}},
		clusters:  []cluster{{endpoints: []string{server.Addr().String()}, protocol: h2, filters: []string{ownInjector("secret: {name: key}, query: {name: key}")}}},
		secrets:   []string{staticToken("key", inline(secret))},
	}.String())
	dialRaw(t, p.address("in")).send("GET / HTTP/1.1\r\nHost: api\r\n\r\n")
	conn := must(server.Accept())(t)
	defer conn.Close()
	must(io.CopyN(new(bytes.Buffer), conn, int64(len(http2.ClientPreface))))(t)
	framer := http2.NewFramer(conn, conn)
	framer.ReadMetaHeaders = hpack.NewDecoder(4096, nil)
	_ = framer.WriteSettings() // The read would fail too.
	for {
		if head, ok := must(framer.ReadFrame())(t).(*http2.MetaHeadersFrame); ok {
			wantEqual(t, "the last pseudo-header", head.PseudoFields()[3], hpack.HeaderField{Name: ":path", Value: "/?key=" + secret, Sensitive: true})
			return
		}
	}
}

func TestMethodsThatEchoAreRefused(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, nil)
	c := startInjecting(t, u, h1, newSecret()).client(h2) // The HTTP/1.1 codec refuses TRACK by itself.
	c.do(c.request("TRACK", "/", nil)).want(t, 403, "TRACK cannot carry an injected credential.")
	for _, name := range []string{"X-HTTP-Method-Override", "X-HTTP-Method", "X_Method_Override"} {
		c.get("/", name, "PUT", name, "trace").want(t, 403, "TRACE cannot carry an injected credential.")
	}
	wantEqual(t, "requests forwarded", len(u.seen()), 0)
	c.get("/", "X-HTTP-Method-Override", "PATCH").want(t, 200, "ok")
}

func TestEachFormIsReplayed(t *testing.T) {
	t.Parallel()
	for name, form := range map[string]string{
		"basic":  "basic: {user: me}",
		"query":  "query: {name: key}",
		"header": "placeholder: {text: HERE, header: x-key}",
		"param":  "placeholder: {text: HERE, query: key}",
		"aws":    "aws: {access_key_id: {name: id}, region: eu-west-1, service: sqs}",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const second = secretMark + "2"
			u := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
				body, _ := io.ReadAll(r.Body)
				_, password, _ := r.BasicAuth()
				if password != second && r.URL.RawQuery != "key="+second && r.Header.Get("X-Key") != second && checkSigV4(r, body, second) != nil {
					w.WriteHeader(http.StatusUnauthorized)
				}
				_, _ = w.Write(body)
			})
			api := u.cluster(h1)
			api.filters = []string{ownInjector("secret: {name: api}, replay_on_401: true", form)}
			c := startProxy(t, bootstrap{
				listeners: []listener{{}}, clusters: []cluster{api}, secrets: []string{staticToken("id", inline(awsKeyID))},
				fields: `bootstrap_extensions: [{name: sources, typed_config: {"@type": type.googleapis.com/sendling.secrets.v1.Sources,
					secrets: {api: {url: {url: "` + startRevoker(t).idp.URL + `"}}}}}]`,
			}.String()).client(h1)
			c.do(c.request("POST", "/?key=HERE", strings.NewReader("payload"), "X-Key", "HERE")).want(t, 200, "payload")
			wantEqual(t, "requests upstream", len(u.seen()), 2)
		})
	}
}

func TestAPlaceholderThatStartsLikeAnotherGetsItsOwnSecret(t *testing.T) {
	t.Parallel()
	f, other := newEgressFolder(t), newSecret()
	f.put("other", other)
	api := f.startAPI(nil)
	e := f.serve("secrets: {api: {file: token}, api2: {file: other}}",
		entryFor(api, "placeholder: [{header: X-Key, secret: api}, {header: X-Key, secret: api2}]"))
	e.clientOf(api.URL, h1, nil).get("/", "X-Key", "sendling-placeholder-api2 sendling-placeholder-api").want(t, 200, "ok")
	wantEqual(t, "each secret is in its place", api.last(t).Header.Get("X-Key") == other+" "+f.token, true)
}
