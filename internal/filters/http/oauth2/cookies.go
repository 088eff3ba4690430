package oauth2

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
	"time"

	oauth2v3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/oauth2/v3"
	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/lookup"
	"github.com/sendling/sendling/internal/message"
)

// cookie is the name and the attributes of one of ours.
type cookie struct {
	name, attributes string
	// narrow is true if a browser may hold the cookie and yet not send it with a request.
	narrow bool
}

func (c cookie) read(header *message.Header) string {
	value, _ := lookup.Cookie(header, c.name)
	return value
}

func (c cookie) isIn(header *message.Header) bool {
	_, found := lookup.Cookie(header, c.name)
	return found
}

func (c cookie) set(value string, life time.Duration) string {
	return c.name + "=" + value + "; Max-Age=" + strconv.FormatInt(int64(life/time.Second), 10) + c.attributes
}

func (c cookie) delete() string { return c.set("deleted", 0) }

// setCookies are values of Set-Cookie.
type setCookies []string

func (lines setCookies) addTo(resp *message.Response) {
	for _, line := range lines {
		resp.Header.AddField(message.Field{Name: "set-cookie", Value: line, Secrecy: message.NeverIndexed})
	}
}

type cookies struct {
	access, id, refresh, signature, expires, nonce, verifier cookie
	chunking                                                 chunking
}

func compileCookies(s compile.Scope, cfg *oauth2v3.OAuth2Config) cookies {
	names, configs := cfg.GetCredentials().GetCookieNames(), cfg.GetCookieConfigs()
	domain := cfg.GetCredentials().GetCookieDomain()
	var taken []string
	one := func(field, name, fallback string, config *oauth2v3.CookieConfig) cookie {
		at, path := s.Field("credentials").Field("cookie_names").Field(field), cmp.Or(config.GetPath(), "/")
		switch name = cmp.Or(name, fallback); {
		case !httpguts.ValidHeaderFieldName(name):
			at.Failf("use letters, digits and hyphens", "%q cannot be a cookie's name", name)
		case slices.ContainsFunc(taken, func(other string) bool { return other == name || isChunkOf(name, other) || isChunkOf(other, name) }):
			at.Failf("give each its own name", "another cookie of this filter, or a chunk of one, is named %q", name)
		case strings.HasPrefix(name, "__Host-") && (domain != "" || path != "/"):
			at.Fail("browsers refuse a __Host- cookie that has a domain, or a path other than /", "use the prefix __Secure-")
		}
		taken = append(taken, name)
		narrow := path != "/" || config.GetSameSite() == oauth2v3.CookieConfig_STRICT
		return cookie{name: name, attributes: attributesOf(domain, path, config), narrow: narrow}
	}
	return cookies{
		access:    one("bearer_token", names.GetBearerToken(), "BearerToken", configs.GetBearerTokenCookieConfig()),
		id:        one("id_token", names.GetIdToken(), "IdToken", configs.GetIdTokenCookieConfig()),
		refresh:   one("refresh_token", names.GetRefreshToken(), "RefreshToken", configs.GetRefreshTokenCookieConfig()),
		signature: one("oauth_hmac", names.GetOauthHmac(), "OauthHMAC", configs.GetOauthHmacCookieConfig()),
		expires:   one("oauth_expires", names.GetOauthExpires(), "OauthExpires", configs.GetOauthExpiresCookieConfig()),
		nonce:     one("oauth_nonce", names.GetOauthNonce(), "OauthNonce", configs.GetOauthNonceCookieConfig()),
		verifier:  one("code_verifier", names.GetCodeVerifier(), "OauthCodeVerifier", configs.GetCodeVerifierCookieConfig()),
		chunking:  compileChunking(cfg.GetTokenCookieChunking()),
	}
}

func attributesOf(domain, path string, config *oauth2v3.CookieConfig) string {
	attributes := "; Path=" + path
	if domain != "" {
		attributes += "; Domain=" + domain
	}
	attributes += "; Secure; HttpOnly" + map[oauth2v3.CookieConfig_SameSite]string{
		oauth2v3.CookieConfig_STRICT: "; SameSite=Strict",
		oauth2v3.CookieConfig_LAX:    "; SameSite=Lax",
		oauth2v3.CookieConfig_NONE:   "; SameSite=None",
	}[config.GetSameSite()]
	if config.GetPartitioned() {
		attributes += "; Partitioned"
	}
	return attributes
}

// strip removes every cookie of ours from a request, with any namesake that was not verified.
func (c *cookies) strip(header *message.Header) {
	lookup.DropCookies(header, func(name string) bool {
		switch name = strings.TrimSpace(name); name {
		case c.access.name, c.id.name, c.refresh.name, c.signature.name, c.expires.name, c.nonce.name, c.verifier.name:
			return true
		}
		return isChunkOf(name, c.access.name) || isChunkOf(name, c.id.name) || isChunkOf(name, c.refresh.name)
	})
}

func (c *cookies) deleteAll(request *message.Header) (lines setCookies) {
	for _, one := range []cookie{c.signature, c.expires, c.nonce, c.verifier} {
		lines = append(lines, one.delete())
	}
	for _, token := range []cookie{c.access, c.id, c.refresh} {
		lines = append(append(lines, token.delete()), c.chunking.deleteChunks(request, token, 0)...)
	}
	return lines
}
