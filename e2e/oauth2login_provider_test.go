package e2e

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

// loginProvider is an identity provider that lets everyone in, and holds its client to the
// protocol: a code works once, with its redirect_uri and its PKCE verifier.
type loginProvider struct {
	*upstream
	mu       sync.Mutex
	codes    map[string]url.Values
	renewals map[string]bool
	calls    []*http.Request
	issued   map[string]any
	// outages is how many calls are yet to get a 503.
	outages int
	// amend, if not nil, changes a reply.
	amend func(reply map[string]any)
}

func startLoginProvider(t *testing.T) *loginProvider {
	idp := &loginProvider{codes: make(map[string]url.Values), renewals: make(map[string]bool)}
	idp.upstream = startUpstream(t, idp.serve)
	return idp
}

func (idp *loginProvider) serve(w http.ResponseWriter, r *http.Request) {
	idp.mu.Lock()
	defer idp.mu.Unlock()
	switch query := r.URL.Query(); r.URL.Path {
	case "/authorize":
		code := newSecret() + "/+ &"
		idp.codes[code] = query
		http.Redirect(w, r, query.Get("redirect_uri")+"?"+url.Values{"code": {code}, "state": {query.Get("state")}}.Encode(), http.StatusFound)
	case "/token":
		idp.serveToken(w, r)
	default:
		fmt.Fprint(w, "signed out")
	}
}

func (idp *loginProvider) serveToken(w http.ResponseWriter, r *http.Request) {
	_ = r.ParseForm()
	idp.calls = append(idp.calls, r)
	if idp.outages > 0 {
		idp.outages--
		w.WriteHeader(http.StatusServiceUnavailable)
		return
	}
	form, granted := r.PostForm, false
	switch form.Get("grant_type") {
	case "authorization_code":
		asked, digest := idp.codes[form.Get("code")], sha256.Sum256([]byte(form.Get("code_verifier")))
		delete(idp.codes, form.Get("code"))
		granted = asked.Get("response_type") == "code" && asked.Get("redirect_uri") == form.Get("redirect_uri") &&
			asked.Get("code_challenge_method") == "S256" && asked.Get("code_challenge") == base64.RawURLEncoding.EncodeToString(digest[:])
	case "refresh_token":
		granted = idp.renewals[form.Get("refresh_token")]
	}
	if !granted {
		w.WriteHeader(http.StatusBadRequest)
		_ = json.NewEncoder(w).Encode(map[string]string{"error": "invalid_grant", "error_description": form.Encode()})
		return
	}
	idp.issued = map[string]any{"access_token": newSecret(), "id_token": loginJWT(time.Hour), "refresh_token": newSecret(), "expires_in": 300}
	if idp.amend != nil {
		idp.amend(idp.issued)
	}
	if next, rotated := idp.issued["refresh_token"].(string); rotated {
		delete(idp.renewals, form.Get("refresh_token"))
		idp.renewals[next] = true
	}
	_ = json.NewEncoder(w).Encode(idp.issued)
}

// loginJWT has a canary for a signature.
func loginJWT(life time.Duration) string {
	return "e30." + base64.RawURLEncoding.EncodeToString(fmt.Appendf(nil, `{"exp":%d}`, time.Now().Add(life).Unix())) + "." + newSecret()
}

func (idp *loginProvider) change(edit func()) {
	idp.mu.Lock()
	defer idp.mu.Unlock()
	edit()
}

func (idp *loginProvider) amendReplies(amend func(reply map[string]any)) {
	idp.change(func() { idp.amend = amend })
}

func (idp *loginProvider) token(name string) (value string) {
	idp.change(func() { value, _ = idp.issued[name].(string) })
	return value
}

func (idp *loginProvider) tokenCalls() (calls []*http.Request) {
	idp.change(func() { calls = slices.Clone(idp.calls) })
	return calls
}

func (idp *loginProvider) lastCall() *http.Request {
	calls := idp.tokenCalls()
	return calls[len(calls)-1]
}

// loginConfig is an OAuth2Config for the paths below a prefix. Its zero values name the static secrets of [loginSite].
type loginConfig struct {
	prefix, clientID, cluster, redirectURI string
	// secrets replaces token_secret and hmac_secret.
	secrets             string
	credentials, fields string
}

// loginSite is a proxy in front of an application.
type loginSite struct {
	*proxy
	idp          *loginProvider
	app          *upstream
	clientSecret string
}

func newLoginSite(t *testing.T) *loginSite {
	return &loginSite{idp: startLoginProvider(t), app: startUpstream(t, nil), clientSecret: newSecret() + ":+/="}
}

func (s *loginSite) config(c loginConfig) string {
	return "config: " + mapping(
		fmt.Sprintf(`token_endpoint: {cluster: %s, uri: "https://idp.test/token", timeout: 30s}`, cmp.Or(c.cluster, "idp")),
		fmt.Sprintf("authorization_endpoint: %q", s.idp.URL+"/authorize?tenant=a%20b"),
		fmt.Sprintf("redirect_uri: %q", cmp.Or(c.redirectURI, "%REQ(:scheme)%://%REQ(:authority)%"+c.prefix+"/callback")),
		"redirect_path_matcher: {path: {exact: "+c.prefix+"/callback}}",
		"signout_path: {path: {exact: "+c.prefix+"/signout}}",
		"credentials: "+mapping("client_id: "+cmp.Or(c.clientID, "app"), cmp.Or(c.secrets, "token_secret: {name: client}, hmac_secret: {name: hmac}"), c.credentials),
		c.fields)
}

func (s *loginSite) filter(c loginConfig) string {
	return extension("login", "filters.http.oauth2.v3.OAuth2", s.config(c))
}

func (s *loginSite) route(c loginConfig) string {
	return routeWith(c.prefix+"/", "login", typed("filters.http.oauth2.v3.OAuth2PerRoute", s.config(c)))
}

// complete adds the site's clusters and secrets, and an access log of every place that may hold a secret.
func (s *loginSite) complete(l listener, more bootstrap) string {
	const line = "%RESPONSE_CODE% %RESPONSE_CODE_DETAILS% %REQ(:path)% %REQ(cookie)% %REQ(authorization)% %REQ(x-id-token)% %RESP(location)% %RESP(set-cookie)%\n"
	l.manager = "access_log: " + list(extension("log", "access_loggers.stream.v3.StdoutAccessLog", "log_format: {text_format_source: "+inline(line)+"}"))
	if len(l.filters) == 0 {
		l.filters = []string{extension("login", "filters.http.oauth2.v3.OAuth2")}
	}
	more.listeners = []listener{l}
	more.clusters = append(more.clusters, s.app.cluster(h1), cluster{name: "idp", endpoints: []string{s.idp.address()}})
	more.secrets = append(more.secrets, staticToken("client", inline(s.clientSecret+"\n")), staticToken("hmac", loginBytes(loginKey())))
	return more.String()
}

func (s *loginSite) start(t *testing.T, l listener, more bootstrap) {
	t.Helper()
	s.proxy = startProxy(t, s.complete(l, more))
}

func loginKey() string { return "\x00\r\n\xff" + rand.Text() + "\n" }

func loginBytes(data string) string {
	return fmt.Sprintf("{inline_bytes: %q}", base64.StdEncoding.EncodeToString([]byte(data)))
}

// loginBrowser follows redirects and keeps cookies. To it, every host is loopback.
type loginBrowser struct {
	*client
	jar *cookiejar.Jar
}

func (s *loginSite) browser(t *testing.T) *loginBrowser {
	onLoopback := func(ctx context.Context, network, address string) (net.Conn, error) {
		_, port, _ := net.SplitHostPort(address)
		return new(net.Dialer).DialContext(ctx, network, net.JoinHostPort("127.0.0.1", port))
	}
	transport, jar := &http.Transport{DialContext: onLoopback}, must(cookiejar.New(nil))(t)
	t.Cleanup(transport.CloseIdleConnections)
	return &loginBrowser{&client{t: t, base: "http://" + s.address("in"), http: &http.Client{Transport: transport, Jar: jar, Timeout: patience}}, jar}
}

// on returns the same browser at another host name.
func (b *loginBrowser) on(host string) *loginBrowser {
	moved := *b.client
	moved.base = "http://" + net.JoinHostPort(host, b.url("").Port())
	return &loginBrowser{&moved, b.jar}
}

func (b *loginBrowser) url(path string) *url.URL { return must(url.Parse(b.base + path))(b.t) }

// step asks for a path or a URL, and follows no redirect.
func (b *loginBrowser) step(target string, headers ...string) reply {
	b.t.Helper()
	once, patient := *b.client, *b.http
	patient.CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	if once.http = &patient; !strings.HasPrefix(target, "/") {
		once.base = ""
	}
	return once.get(target, headers...)
}

// sentTo returns where a target redirects.
func (b *loginBrowser) sentTo(target string, headers ...string) *url.URL {
	b.t.Helper()
	got := b.step(target, headers...)
	if got.status != http.StatusFound {
		b.t.Fatalf("%s gave %d %q, want a redirect", target, got.status, got.body)
	}
	return must(url.Parse(got.header.Get("Location")))(b.t)
}

// callback goes as far as the provider's answer.
func (b *loginBrowser) callback(path string, headers ...string) *url.URL {
	b.t.Helper()
	return b.sentTo(b.sentTo(path, headers...).String())
}

func (b *loginBrowser) wantLoginAsked(path string) {
	b.t.Helper()
	wantEqual(b.t, "where "+path+" leads", b.sentTo(path).Path, "/authorize")
}

func (b *loginBrowser) cookies() map[string]string {
	held := make(map[string]string)
	for _, c := range b.jar.Cookies(b.url("/")) {
		held[c.Name] = c.Value
	}
	return held
}

func (b *loginBrowser) setCookie(name, value string) {
	b.jar.SetCookies(b.url("/"), []*http.Cookie{{Name: name, Value: value, Path: "/"}})
}

func (b *loginBrowser) dropCookies(names ...string) {
	for _, name := range names {
		b.jar.SetCookies(b.url("/"), []*http.Cookie{{Name: name, Path: "/", MaxAge: -1}})
	}
}

// outliveAccessToken drops what a browser drops when the access token ends.
func (b *loginBrowser) outliveAccessToken() {
	b.dropCookies("OauthHMAC", "OauthExpires", "BearerToken")
}

func loginCookiesSet(t *testing.T, r reply) map[string]*http.Cookie {
	set := make(map[string]*http.Cookie)
	for _, line := range r.header.Values("Set-Cookie") {
		c := must(http.ParseSetCookie(line))(t)
		set[c.Name] = c
	}
	return set
}
