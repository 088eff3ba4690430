package e2e

import (
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"
)

const loginRefusal = "OAuth flow failed."

func TestLoginFlow(t *testing.T) {
	t.Parallel()
	s := newLoginSite(t)
	s.start(t, listener{
		filters: []string{s.filter(loginConfig{fields: `auth_scopes: [openid, email], resources: ["https://api.test", b],
			forward_bearer_token: true, forward_id_token: {header: X-Id-Token}, end_session_endpoint: "` + s.idp.URL + `/logout?ui=en",
			pass_through_matcher: [{name: x-machine}], deny_redirect_matcher: [{name: x-ajax}],
			allow_failed_matcher: [{name: ":path", string_match: {prefix: /optional}}]`})},
		routes: []string{routeWith("/off", "login", filterOff), s.route(loginConfig{prefix: "/other", clientID: "other"}), otherRoutes},
	}, bootstrap{})
	loggedIn := func(t *testing.T) *loginBrowser {
		b := s.browser(t)
		b.get("/").want(t, 200, "ok")
		return b
	}

	t.Run("login", func(t *testing.T) {
		b := s.browser(t)
		b.setCookie("theirs", "kept")
		asked := b.sentTo("/page?a=%20b&c")
		wantContains(t, "the authorization request", asked.RawQuery,
			"client_id=app", "scope=openid%20email", "tenant=a%20b", "resource=https%3A%2F%2Fapi.test&resource=b")
		wantEqual(t, "requests before login", len(s.app.seen()), 0)
		back := b.sentTo(b.sentTo(asked.String()).String())
		wantEqual(t, "where login ends", back.String(), b.base+"/page?a=%20b&c")
		wantEqual(t, "client_secret", s.idp.lastCall().PostForm.Get("client_secret"), s.clientSecret)
		wantNoSecret(t, "the browser's cookies", fmt.Sprint(b.cookies()))

		b.get("/page", "Authorization", "Bearer forged", "X-Id-Token", "forged", "X-Envoy-Oauth-Status", "forged").want(t, 200, "ok")
		access, id := s.idp.token("access_token"), s.idp.token("id_token")
		wantHeaders(t, s.app.last(t).Header, "Authorization", "Bearer "+access, "X-Id-Token", id, "X-Envoy-Oauth-Status", "",
			"Cookie", "IdToken="+id+"; BearerToken="+access+"; theirs=kept")
		s.waitStat("http.in.oauth_unauthorized_rq", 1)
		s.waitStat("http.in.oauth_success", 2)
		s.stdout.waitLine(t, "302 oauth.logged_in /callback?code=[redacted]&state=[redacted] [redacted]")
	})

	t.Run("refresh", func(t *testing.T) {
		b := loggedIn(t)
		for range 2 {
			old := s.idp.token("refresh_token")
			b.outliveAccessToken()
			b.step("/", "X-Ajax", "1").want(t, 200, "ok")
			wantEqual(t, "refresh_token", s.idp.lastCall().PostForm.Get("refresh_token"), old)
			wantHeaders(t, s.app.last(t).Header, "Authorization", "Bearer "+s.idp.token("access_token"))
		}
		calls, id := len(s.idp.tokenCalls()), s.idp.token("id_token")
		b.step("/").want(t, 200, "ok")
		wantEqual(t, "calls once refreshed", len(s.idp.tokenCalls()), calls)

		s.idp.amendReplies(func(reply map[string]any) { delete(reply, "id_token"); delete(reply, "refresh_token") })
		defer s.idp.amendReplies(nil)
		for range 2 {
			b.outliveAccessToken()
			b.step("/").want(t, 200, "ok")
			wantHeaders(t, s.app.last(t).Header, "X-Id-Token", id)
		}
		s.waitStat("http.in.oauth_refreshtoken_success", 4)

		s.idp.change(func() { clear(s.idp.renewals) })
		b.outliveAccessToken()
		b.wantLoginAsked("/")
		b.step("/", "X-Ajax", "1").want(t, 401, loginRefusal)
		s.waitStat("http.in.oauth_refreshtoken_failure", 2)
		s.waitLog("cannot refresh a session", "status 400 and error invalid_grant")
	})

	t.Run("sign out", func(t *testing.T) {
		b := loggedIn(t)
		to := b.sentTo("/signout?now")
		wantEqual(t, "path", to.Path, "/logout")
		want := url.Values{"ui": {"en"}, "client_id": {"app"}, "id_token_hint": {s.idp.token("id_token")}, "post_logout_redirect_uri": {b.base + "/"}}
		wantEqual(t, "query", to.Query().Encode(), want.Encode())
		wantEqual(t, "cookies left", len(b.cookies()), 0)
		b.wantLoginAsked("/")
		wantEqual(t, "without end_session_endpoint", b.sentTo("/other/signout").String(), b.base+"/")
	})

	t.Run("two tabs", func(t *testing.T) {
		b := s.browser(t)
		first, second := b.callback("/first"), b.callback("/second")
		wantEqual(t, "the first", b.sentTo(first.String()).Path, "/first")
		calls := len(s.idp.tokenCalls())
		wantEqual(t, "the second", b.sentTo(second.String()).Path, "/second")
		wantEqual(t, "calls for the second", len(s.idp.tokenCalls()), calls)
	})

	t.Run("bad callbacks", func(t *testing.T) {
		b, stranger := s.browser(t), s.browser(t)
		good, calls := b.callback("/").Query(), len(s.idp.tokenCalls())
		with := func(name, value string) string {
			query := maps.Clone(good)
			query.Set(name, value)
			return "/callback?" + query.Encode()
		}
		stranger.step(with("x", "")).want(t, 401, loginRefusal)
		theirs := stranger.callback("/").Query().Get("state")
		for _, path := range []string{with("error", "access_denied"), with("code", ""), with("state", ""), with("state", theirs), with("state", "AAAA"+good.Get("state")[4:])} {
			b.step(path).want(t, 401, loginRefusal)
		}
		verifier := b.cookies()["OauthCodeVerifier"]
		b.dropCookies("OauthCodeVerifier")
		b.step(with("x", "")).want(t, 401, loginRefusal)
		wantEqual(t, "calls", len(s.idp.tokenCalls()), calls)
		b.setCookie("OauthCodeVerifier", verifier)
		b.step(with("code", newSecret())).want(t, 401, loginRefusal)
		b.step(with("x", "")).want(t, 302, "")
		for _, details := range []string{"provider_error", "missing_code_or_state", "csrf_validation_failed", "invalid_code_verifier", "token_exchange_failed"} {
			s.stdout.waitLine(t, "401 oauth."+details+" ")
		}
		s.waitStat("http.in.oauth_failure", 9)
	})

	t.Run("bad replies", func(t *testing.T) {
		defer s.idp.amendReplies(nil)
		for name, value := range map[string]any{"access_token": "a; IdToken=b", "id_token": "a\r\nb", "expires_in": nil} {
			s.idp.amendReplies(func(reply map[string]any) { reply[name] = value })
			s.browser(t).get("/").want(t, 401, loginRefusal)
		}
	})

	t.Run("changed cookies", func(t *testing.T) {
		held, other := loggedIn(t).cookies(), loggedIn(t).cookies()
		other["OauthExpires"] = "99999999999"
		holding := func(cookies map[string]string) *loginBrowser {
			b := s.browser(t)
			for name, value := range cookies {
				b.setCookie(name, value)
			}
			return b
		}
		s.idp.change(func() { clear(s.idp.renewals) })
		for _, name := range []string{"OauthHMAC", "OauthExpires", "BearerToken", "IdToken", "RefreshToken"} {
			b := holding(held)
			b.setCookie(name, other[name])
			b.wantLoginAsked("/")
		}
		b, calls := holding(held), len(s.idp.tokenCalls())
		b.step("/").want(t, 200, "ok")
		b.wantLoginAsked("/other/")
		elsewhere := b.on("elsewhere.localhost")
		for name, value := range held {
			elsewhere.setCookie(name, value)
		}
		elsewhere.wantLoginAsked("/")
		wantEqual(t, "refreshes for another client or host", len(s.idp.tokenCalls()), calls)
	})

	t.Run("matchers", func(t *testing.T) {
		b := s.browser(t)
		b.step("/", "X-Machine", "1", "Authorization", "Bearer own", "X-Id-Token", "forged").want(t, 200, "ok")
		wantHeaders(t, s.app.last(t).Header, "Authorization", "Bearer own", "X-Id-Token", "")
		b.step("/off", "X-Id-Token", "forged").want(t, 200, "ok")
		wantHeaders(t, s.app.last(t).Header, "X-Id-Token", "")
		b.step("/", "X-Ajax", "1").want(t, 401, loginRefusal)
		b.step("/optional", "X-Ajax", "1", "Authorization", "Bearer forged", "Cookie", "BearerToken =forged; a=b; IdToken_0=forged").want(t, 200, "ok")
		wantHeaders(t, s.app.last(t).Header, "Authorization", "", "Cookie", "a=b",
			"X-Envoy-Oauth-Status", "failed", "X-Envoy-Oauth-Failure-Reason", "oauth.missing_credentials")
		loggedIn(t).step("/optional").want(t, 200, "ok")
		wantHeaders(t, s.app.last(t).Header, "Authorization", "Bearer "+s.idp.token("access_token"), "X-Envoy-Oauth-Status", "")
		s.waitStat("http.in.oauth_passthrough", 1)
		s.waitStat("http.in.oauth_allow_failed_passthrough", 1)
	})
}

func TestLoginCookies(t *testing.T) {
	t.Parallel()
	s := newLoginSite(t)
	var configs []string
	for i, name := range []string{"bearer_token", "id_token", "refresh_token", "oauth_hmac", "oauth_expires", "oauth_nonce", "code_verifier"} {
		configs = append(configs, fmt.Sprintf("%s_cookie_config: {path: /named, same_site: %s, partitioned: %t}", name, []string{"LAX", "STRICT", "NONE"}[i%3], i%2 == 0))
	}
	s.start(t, listener{routes: []string{
		s.route(loginConfig{prefix: "/named",
			credentials: `cookie_domain: site.localhost, cookie_names: {bearer_token: c0, id_token: c1, refresh_token: c2, oauth_hmac: c3,
				oauth_expires: c4, oauth_nonce: c5, code_verifier: c6}`,
			fields: `stat_prefix: named, csrf_token_expires_in: 500s, code_verifier_token_expires_in: 400s, default_expires_in: 200s,
				default_refresh_token_expires_in: 900s, use_access_token_expiry_for_id_token_cookie: true, cookie_configs: ` + mapping(configs...)}),
		s.route(loginConfig{prefix: "/plain", fields: "disable_token_encryption: true, forward_id_token: {header: authorization}"}),
		s.route(loginConfig{prefix: "/none", fields: `preserve_authorization_header: true,
			disable_id_token_set_cookie: true, disable_access_token_set_cookie: true, disable_refresh_token_set_cookie: true`}),
		s.route(loginConfig{prefix: "/once", fields: "use_refresh_token: false"}),
		s.route(loginConfig{prefix: "/chunked", fields: "forward_bearer_token: true, token_cookie_chunking: {max_cookie_size: 512, max_chunks: 4}"}),
		s.route(loginConfig{prefix: "/whole", fields: "forward_bearer_token: true"}),
		otherRoutes,
	}}, bootstrap{})
	names := func(b *loginBrowser) string { return strings.Join(slices.Sorted(maps.Keys(b.cookies())), " ") }
	s.browser(t).step("/unconfigured").want(t, 200, "ok")

	t.Run("names and attributes", func(t *testing.T) {
		s.idp.amendReplies(func(reply map[string]any) { delete(reply, "expires_in") })
		defer s.idp.amendReplies(nil)
		b := s.browser(t).on("a.site.localhost")
		set := loginCookiesSet(t, b.step("/named/"))
		wantEqual(t, "the default scope", b.sentTo("/named/").Query().Get("scope"), "user")
		maps.Copy(set, loginCookiesSet(t, b.step(b.callback("/named/").String())))
		for i, life := range []int{200, 200, 900, 200, 200, 500, 400} {
			got := set[fmt.Sprint("c", i)]
			want := http.Cookie{Name: got.Name, Value: got.Value, Path: "/named", Domain: "site.localhost", MaxAge: life, Secure: true, HttpOnly: true,
				SameSite: []http.SameSite{http.SameSiteLaxMode, http.SameSiteStrictMode, http.SameSiteNoneMode}[i%3], Partitioned: i%2 == 0}
			wantEqual(t, "cookie", got.String(), want.String())
		}
		b.on("b.site.localhost").step("/named/").want(t, 200, "ok")
		s.waitStat("named.oauth_success", 2)
		b.sentTo("/named/signout")
		wantEqual(t, "cookies left", len(b.jar.Cookies(b.url("/named/"))), 0)
	})

	t.Run("lives of JWTs", func(t *testing.T) {
		defer s.idp.amendReplies(nil)
		s.idp.amendReplies(func(reply map[string]any) { reply["refresh_token"] = loginJWT(2 * time.Hour) })
		b := s.browser(t)
		set := loginCookiesSet(t, b.step(b.callback("/whole/").String()))
		wantEqual(t, "hours of the ID token", (set["IdToken"].MaxAge+600)/3600, 1)
		wantEqual(t, "hours of the refresh token", (set["RefreshToken"].MaxAge+600)/3600, 2)

		s.idp.amendReplies(func(reply map[string]any) { reply["id_token"] = loginJWT(-time.Hour) })
		s.browser(t).get("/whole/").want(t, 200, "ok")
	})

	t.Run("unencrypted", func(t *testing.T) {
		b := s.browser(t)
		b.get("/plain/").want(t, 200, "ok")
		wantEqual(t, "access token", b.cookies()["BearerToken"], s.idp.token("access_token"))
		wantNoSecret(t, "the refresh token's cookie", b.cookies()["RefreshToken"])
		wantHeaders(t, s.app.last(t).Header, "Authorization", "Bearer "+s.idp.token("id_token"))
		b.dropCookies("RefreshToken")
		b.setCookie("IdToken", "forged")
		b.wantLoginAsked("/plain/")
	})

	t.Run("tokens left out", func(t *testing.T) {
		b := s.browser(t)
		b.get("/none/").want(t, 200, "ok")
		wantEqual(t, "cookies", names(b), "OauthCodeVerifier OauthExpires OauthHMAC OauthNonce")
		b.step("/none/", "Authorization", "Basic own").want(t, 200, "ok")
		wantHeaders(t, s.app.last(t).Header, "Authorization", "Basic own", "Cookie", "")

		b = s.browser(t)
		b.get("/whole/").want(t, 200, "ok")
		b.outliveAccessToken()
		b.wantLoginAsked("/once/")
		b.get("/once/").want(t, 200, "ok")
		wantEqual(t, "cookies", names(b), "BearerToken IdToken OauthCodeVerifier OauthExpires OauthHMAC OauthNonce")
	})

	t.Run("chunks", func(t *testing.T) {
		defer s.idp.amendReplies(nil)
		b := s.browser(t)
		b.get("/chunked/").want(t, 200, "ok")
		renew := func(size int) reply {
			s.idp.amendReplies(func(reply map[string]any) { reply["access_token"] = newSecret() + strings.Repeat("x", size) })
			b.dropCookies("OauthHMAC")
			return b.step("/chunked/")
		}
		for _, tt := range []struct {
			size int
			want string
		}{{1100, "_0 _1 _2 _3 _chunks"}, {400, "_0 _1 _chunks"}, {0, ""}, {400, "_0 _1 _chunks"}} {
			for _, line := range renew(tt.size).header.Values("Set-Cookie") {
				wantEqual(t, "a cookie fits", len(line) <= 512, true)
			}
			held, _, _ := strings.Cut(names(b), " IdToken")
			wantEqual(t, "chunks", strings.ReplaceAll(held, "BearerToken", ""), tt.want)
			access, calls := s.idp.token("access_token"), len(s.idp.tokenCalls())
			b.step("/whole/").want(t, 200, "ok")
			wantEqual(t, "calls", len(s.idp.tokenCalls()), calls)
			wantHeaders(t, s.app.last(t).Header, "Authorization", "Bearer "+access, "Cookie", "IdToken="+s.idp.token("id_token")+"; BearerToken="+access)
		}
		renew(2000).want(t, 503, loginRefusal)
		s.browser(t).get("/chunked/").want(t, 503, loginRefusal)
		b.sentTo("/chunked/signout")
		wantEqual(t, "cookies left", names(b), "")
	})
}

func TestLoginRedirects(t *testing.T) {
	t.Parallel()
	s := newLoginSite(t)
	logout := `auth_scopes: [openid], end_session_endpoint: "` + s.idp.URL + `/logout", post_logout_redirect_uri: `
	s.start(t, listener{routes: []string{
		s.route(loginConfig{prefix: "/behind", redirectURI: "http://%REQ(x-callback?:authority)%/behind/callback",
			fields: `original_request_uri: "https://%REQ(x-forwarded-host)%", allowed_redirect_domains: [127.0.0.1, "*.Site.test", "::1"]`}),
		s.route(loginConfig{prefix: "/any", fields: `original_request_uri: "https://%REQ(x-forwarded-host)%", ` + logout + `{uri: "https://%REQ(x-bye)%/?a&b"}`}),
		s.route(loginConfig{prefix: "/silent", fields: logout + "{disabled: true}"}),
	}}, bootstrap{})

	for _, host := range []string{"app.SITE.test", "a.b.site.test:8443", "[::1]:8443"} {
		b := s.browser(t)
		wantEqual(t, "where login ends", b.sentTo(b.callback("/behind/x?y", "X-Forwarded-Host", host).String()).String(), "https://"+host+"/behind/x?y")
	}
	b := s.browser(t)
	for _, host := range []string{"", "site.test", "badsite.test", "app.site.test.bad.test", "app.site.test@bad.test", `bad.test\.site.test`, "bad.test/.site.test", "bad.test#.site.test"} {
		b.step("/behind/", "X-Forwarded-Host", host).want(t, 401, loginRefusal)
	}
	b.step("/behind/", "X-Forwarded-Host", "app.site.test", "X-Callback", "bad.test").want(t, 401, loginRefusal)
	b.step("/behind/callback?"+b.callback("/any/", "X-Forwarded-Host", "bad.test").RawQuery).want(t, 401, loginRefusal)
	s.stdout.waitLine(t, "401 oauth.redirect_not_allowed /behind/callback")

	wantEqual(t, "logout", b.sentTo("/any/signout", "X-Bye", "bye.test").RawQuery, "client_id=app&post_logout_redirect_uri=https%3A%2F%2Fbye.test%2F%3Fa%26b")
	wantEqual(t, "logout", b.sentTo("/silent/signout").RawQuery, "client_id=app")
}
