package oauth2

import (
	"crypto/rand"
	"net/url"
	"strings"

	"github.com/sendling/sendling/internal/lookup"
	"github.com/sendling/sendling/internal/message"
)

// begin sends a browser to the identity provider.
//
// The browser keeps a nonce and a seed, which all of its tabs share. The state is sealed to the
// nonce, so only that browser can present it, and nobody can change where it leads. The seed
// and the flow's ID give the PKCE verifier, so that flows that overlap each have their own.
func (l *login) begin(req *message.Request, keys *keys) *message.Response {
	original, originalOK := l.links.original(req)
	callback, callbackOK := l.links.callback(req)
	if !originalOK || !callbackOK {
		return l.refuse(req, badRedirect)
	}
	nonce, ok := keys.openTimed(forNonce, l.cookies.nonce.read(&req.Header))
	if !ok {
		nonce = rand.Text()
	}
	seed, ok := keys.openTimed(forSeed, l.cookies.verifier.read(&req.Header))
	if !ok {
		seed = rand.Text()
	}
	flowID := rand.Text()
	state := keys.seal(forState, nonce, flowID+" "+original)
	l.counters.redirected.Inc()
	return redirect(req, l.links.authorization(callback, state, keys.verifier(seed, flowID)), string(noCredentials), setCookies{
		l.cookies.nonce.set(keys.sealTimed(forNonce, nonce, l.nonceLife), l.nonceLife),
		l.cookies.verifier.set(keys.sealTimed(forSeed, seed, l.verifierLife), l.verifierLife),
	})
}

// callback is what the identity provider sent a browser back with.
type callback struct{ code, flowID, original string }

func (l *login) readCallback(req *message.Request, keys *keys) (c callback, why reason) {
	if _, failed := lookup.Query(req.Path, "error"); failed {
		return c, providerError
	}
	code, _ := lookup.Query(req.Path, "code")
	state, _ := lookup.DecodedQuery(req.Path, "state")
	if c.code, _ = url.QueryUnescape(code); c.code == "" || state == "" {
		return c, badCallback
	}
	nonce, hasNonce := keys.openTimed(forNonce, l.cookies.nonce.read(&req.Header))
	flow, opened := keys.open(forState, nonce, state)
	if !hasNonce || !opened {
		return c, badState
	}
	// Another configuration with the same key may have sealed it.
	if c.flowID, c.original, _ = strings.Cut(flow, " "); !l.links.allowed.admits(c.original) {
		return c, badRedirect
	}
	return c, ""
}

// finish trades a callback's code for a session, and sends the browser to where it first asked for.
func (l *login) finish(req *message.Request, held heldSession) (*message.Response, error) {
	c, why := l.readCallback(req, held.keys)
	if why != "" {
		return l.refuse(req, why), nil
	}
	if _, ok := held.verify(); ok {
		// Another tab got there first.
		l.counters.success.Inc()
		return redirect(req, c.original, "oauth.race_redirect", nil), nil
	}
	seed, ok := held.keys.openTimed(forSeed, l.cookies.verifier.read(&req.Header))
	if !ok {
		return l.refuse(req, badVerifier), nil
	}
	redirectURI, ok := l.links.callback(req)
	if !ok {
		return l.refuse(req, badRedirect), nil
	}
	got, err := l.client.redeem(req.Context(), c.code, redirectURI, held.keys.verifier(seed, c.flowID))
	if cause := req.Err(); cause != nil {
		return nil, cause
	}
	if err != nil {
		l.warn("cannot finish a login", err)
		return l.refuse(req, exchangeFailed), nil
	}
	_, cookies, err := held.replace(req, got)
	if err != nil {
		l.warn("cannot keep a session", err)
		return l.refuse(req, sessionTooLarge), nil
	}
	l.counters.success.Inc()
	return redirect(req, c.original, "oauth.logged_in", cookies), nil
}
