package oauth2

import (
	"net/http"
	"time"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
)

// warningInterval spaces out warnings, which any client can cause.
const warningInterval = 10 * time.Second

// reason says why a request has no session. It is the reply's details, so it never holds a request's text.
type reason string

const (
	noCredentials   reason = "oauth.missing_credentials"
	refreshFailed   reason = "oauth.refresh_failed"
	providerError   reason = "oauth.provider_error"
	badCallback     reason = "oauth.missing_code_or_state"
	badState        reason = "oauth.csrf_validation_failed"
	badVerifier     reason = "oauth.invalid_code_verifier"
	badRedirect     reason = "oauth.redirect_not_allowed"
	exchangeFailed  reason = "oauth.token_exchange_failed"
	secretMissing   reason = "oauth.secret_missing"
	sessionTooLarge reason = "oauth.token_too_large"
)

type filter struct {
	name string
	// own is nil if only routes configure the filter.
	own *login
}

// RoundTrip lets a request go on if it has a session, and otherwise sets about getting one.
func (f *filter) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	if l := extension.PerRoute(req, f.name, f.own); l != nil {
		return l.roundTrip(req, next)
	}
	return next.RoundTrip(req)
}

// Skipped keeps a client from naming itself on a route that checks nobody.
func (f *filter) Skipped(req *message.Request) {
	if l := extension.PerRoute(req, f.name, f.own); l != nil {
		l.forwarding.dropForgeries(&req.Header)
	}
}

func (l *login) roundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	l.forwarding.dropForgeries(&req.Header)
	if l.passThrough.MatchAny(req) {
		l.counters.passThrough.Inc()
		return next.RoundTrip(req)
	}
	if !l.forwarding.keepAuthorization {
		req.Header.Del("authorization")
	}
	keys, err := l.keyring.load()
	if err == nil {
		err = l.client.ready()
	}
	if err != nil {
		l.warn("login is refused", err)
		return l.refuse(req, secretMissing), nil
	}

	held := l.readSession(req, keys)
	switch path, _ := req.SplitPath(); {
	case l.isSignOut(path):
		return l.signOut(req, held), nil
	case l.isCallback(path):
		return l.finish(req, held)
	}
	if current, ok := held.verify(); ok {
		return l.admit(req, next, current)
	}
	if refreshToken := held.refreshToken(); refreshToken != "" {
		return l.refresh(req, next, held, refreshToken)
	}
	return l.withoutSession(req, next, keys, noCredentials)
}

func (l *login) admit(req *message.Request, next message.Handler, t tokens) (*message.Response, error) {
	l.counters.success.Inc()
	l.cookies.strip(&req.Header)
	l.forwarding.pass(&req.Header, &l.cookies, t)
	return next.RoundTrip(req)
}

// refresh renews a session, and sends its cookies with whatever answers the request.
func (l *login) refresh(req *message.Request, next message.Handler, held heldSession, refreshToken string) (*message.Response, error) {
	got, err := l.client.refresh(req.Context(), refreshToken)
	if cause := req.Err(); cause != nil {
		return nil, cause
	}
	if err != nil {
		l.counters.refreshFailed.Inc()
		l.warn("cannot refresh a session", err)
		return l.withoutSession(req, next, held.keys, refreshFailed)
	}
	if got.id == "" {
		got.id = held.lastingIDToken()
	}
	kept, setCookies, err := held.replace(req, got)
	if err != nil {
		l.counters.refreshFailed.Inc()
		l.warn("cannot keep a session", err)
		return l.refuse(req, sessionTooLarge), nil
	}
	l.counters.refreshed.Inc()
	resp, err := l.admit(req, next, kept)
	if err == nil {
		setCookies.addTo(resp)
	}
	return resp, err
}

func (l *login) withoutSession(req *message.Request, next message.Handler, keys *keys, why reason) (*message.Response, error) {
	switch {
	case l.allowFailed.MatchAny(req):
		l.counters.allowedFailed.Inc()
		l.cookies.strip(&req.Header)
		markFailed(&req.Header, why)
		return next.RoundTrip(req)
	case l.denyRedirect.MatchAny(req):
		return l.refuse(req, why), nil
	}
	return l.begin(req, keys), nil
}

func (l *login) signOut(req *message.Request, held heldSession) *message.Response {
	return redirect(req, l.links.afterSignOut(req, held.idToken()), "oauth.sign_out", l.cookies.deleteAll(&req.Header))
}

func (l *login) refuse(req *message.Request, why reason) *message.Response {
	l.counters.failure.Inc()
	status := http.StatusUnauthorized
	if why == secretMissing || why == sessionTooLarge {
		status = http.StatusServiceUnavailable
	}
	return message.LocalReply(req, status, "OAuth flow failed.", string(why))
}

// warn takes an error that quotes no secret.
func (l *login) warn(what string, err error) {
	log := l.log.Debug
	if l.warnings.Allow(warningInterval) {
		log = l.log.Warn
	}
	log(what, "error", err.Error())
}

// redirect is no local reply: as in Envoy, local_reply_config does not rewrite it.
func redirect(req *message.Request, location, details string, cookies setCookies) *message.Response {
	req.Info.Details = details
	resp := message.NewResponse(http.StatusFound)
	resp.ContentLength = 0
	resp.Header.AddField(message.Field{Name: "location", Value: location, Secrecy: message.NeverIndexed})
	resp.Header.Add("cache-control", "no-store")
	cookies.addTo(resp)
	return resp
}
