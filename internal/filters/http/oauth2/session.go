package oauth2

import (
	"cmp"
	"crypto/hmac"
	"strconv"
	"strings"
	"time"

	oauth2v3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/oauth2/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/secret/tokentext"
)

// tokens may each be empty.
type tokens struct{ access, id, refresh string }

// sessionRules say which tokens a session keeps, how, and for how long.
type sessionRules struct {
	keepAccess, keepID, keepRefresh, useRefresh bool
	// plain leaves the access and ID tokens unencrypted.
	plain, idLivesAsAccess bool
	refreshLife            time.Duration
	// domain is empty if a session is for one host.
	domain string
}

func compileSessionRules(s compile.Scope, cfg *oauth2v3.OAuth2Config) sessionRules {
	r := sessionRules{
		keepAccess:      !cfg.GetDisableAccessTokenSetCookie(),
		keepID:          !cfg.GetDisableIdTokenSetCookie(),
		useRefresh:      compile.Bool(cfg.GetUseRefreshToken(), true),
		plain:           cfg.GetDisableTokenEncryption(),
		idLivesAsAccess: cfg.GetUseAccessTokenExpiryForIdTokenCookie(),
		domain:          cfg.GetCredentials().GetCookieDomain(),
	}
	if r.keepRefresh = r.useRefresh && !cfg.GetDisableRefreshTokenSetCookie(); r.keepRefresh {
		r.refreshLife = compileLife(s.Field("default_refresh_token_expires_in"), cfg.GetDefaultRefreshTokenExpiresIn(), defaultRefreshLife)
	}
	return r
}

// heldSession is what a request's cookies claim. None of it is verified yet.
type heldSession struct {
	rules   *sessionRules
	cookies *cookies
	keys    *keys
	// site is the host or the domain for which the session must have been made.
	site               string
	signature, expires string
	// stored holds the tokens as their cookies do.
	stored tokens
}

func (l *login) readSession(req *message.Request, keys *keys) heldSession {
	c, header := &l.cookies, &req.Header
	return heldSession{
		rules: &l.sessions, cookies: c, keys: keys,
		site:      strings.ToLower(cmp.Or(l.sessions.domain, req.Authority)),
		signature: c.signature.read(header),
		expires:   c.expires.read(header),
		stored:    tokens{access: c.access.readChunked(header), id: c.id.readChunked(header), refresh: c.refresh.readChunked(header)},
	}
}

// sign covers the way that tokens are stored, so that a sealed one is never taken for a plain one.
func (h *heldSession) sign(expires string, stored tokens) string {
	return h.keys.sign(forSession, h.site, expires, strconv.FormatBool(h.rules.plain), stored.access, stored.id, stored.refresh)
}

// verify returns the access and ID tokens of a session that we made and that has not ended.
func (h *heldSession) verify() (tokens, bool) {
	if !isAhead(h.expires) || !hmac.Equal([]byte(h.signature), []byte(h.sign(h.expires, h.stored))) {
		return tokens{}, false
	}
	return tokens{access: h.open(forAccess, h.stored.access), id: h.idToken()}, true
}

// isPlain is never true of the refresh token. It outlives the signature, so only its seal shows that it is ours.
func (h *heldSession) isPlain(use purpose) bool { return h.rules.plain && use != forRefresh }

func (h *heldSession) open(use purpose, stored string) string {
	if stored == "" || h.isPlain(use) {
		return stored
	}
	token, _ := h.keys.open(use, h.site, stored)
	return token
}

// idToken is only the client's word, if it is stored plain and the session is not verified.
func (h *heldSession) idToken() string { return h.open(forID, h.stored.id) }

// lastingIDToken returns the ID token if it is surely ours, and outlives its session.
func (h *heldSession) lastingIDToken() string {
	if token := h.idToken(); !h.rules.plain && time.Until(tokentext.Expiry(token)) > 0 {
		return token
	}
	return ""
}

func (h *heldSession) refreshToken() string {
	if !h.rules.useRefresh {
		return ""
	}
	end, token, _ := strings.Cut(h.open(forRefresh, h.stored.refresh), " ")
	if !isAhead(end) {
		return ""
	}
	return token
}

// replace returns the tokens that a new session keeps, and the cookies that put it in h's place.
func (h *heldSession) replace(req *message.Request, got issued) (kept tokens, lines setCookies, err error) {
	idLife, refreshLife := got.life, lifeOf(got.refresh, h.rules.refreshLife)
	if !h.rules.idLivesAsAccess {
		idLife = lifeOf(got.id, got.life)
	}
	if h.rules.keepAccess {
		kept.access = got.access
	}
	// A browser drops a cookie that has ended, and the signature would then never match.
	if h.rules.keepID && idLife >= time.Second {
		kept.id = got.id
	}
	if h.rules.keepRefresh && refreshLife >= time.Second && got.refresh != "" {
		kept.refresh = deadline(refreshLife) + " " + got.refresh
	}
	stored := tokens{access: h.store(forAccess, kept.access), id: h.store(forID, kept.id), refresh: h.store(forRefresh, kept.refresh)}
	expires := deadline(got.life)
	lines = setCookies{h.cookies.signature.set(h.sign(expires, stored), got.life), h.cookies.expires.set(expires, got.life)}
	for _, token := range []struct {
		cookie cookie
		value  string
		life   time.Duration
	}{{h.cookies.access, stored.access, got.life}, {h.cookies.id, stored.id, idLife}, {h.cookies.refresh, stored.refresh, refreshLife}} {
		more, err := h.cookies.chunking.write(&req.Header, token.cookie, token.value, token.life)
		if err != nil {
			return tokens{}, nil, err
		}
		lines = append(lines, more...)
	}
	return tokens{access: kept.access, id: kept.id}, lines, nil
}

func (h *heldSession) store(use purpose, token string) string {
	if token == "" || h.isPlain(use) {
		return token
	}
	return h.keys.seal(use, h.site, token)
}

// lifeOf goes by the token's exp claim, if it is a JWT that has one.
func lifeOf(token string, fallback time.Duration) time.Duration {
	if end := tokentext.Expiry(token); !end.IsZero() {
		return time.Until(end)
	}
	return fallback
}
