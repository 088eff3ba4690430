package oauth2

import (
	oauth2v3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/oauth2/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
)

const (
	statusHeader = "x-envoy-oauth-status"
	reasonHeader = "x-envoy-oauth-failure-reason"
)

// forwarding is what an upstream is told of a session.
type forwarding struct {
	keepAuthorization bool
	// At most one token goes in Authorization.
	accessAsBearer, idAsBearer bool
	// idHeader is any other header that carries the ID token.
	idHeader string
}

func compileForwarding(s compile.Scope, cfg *oauth2v3.OAuth2Config) forwarding {
	f := forwarding{keepAuthorization: cfg.GetPreserveAuthorizationHeader(), accessAsBearer: cfg.GetForwardBearerToken()}
	if f.accessAsBearer && f.keepAuthorization {
		s.Field("preserve_authorization_header").Fail("forward_bearer_token replaces that header", "set only one of them")
	}
	if f.accessAsBearer && cfg.GetDisableAccessTokenSetCookie() {
		s.Field("forward_bearer_token").Warn("with disable_access_token_set_cookie, new sessions have no access token to forward")
	}
	if cfg.GetForwardIdToken() == nil {
		return f
	}
	at := s.Field("forward_id_token").Field("header")
	if cfg.GetDisableIdTokenSetCookie() {
		at.Warn("with disable_id_token_set_cookie, new sessions have no ID token to forward")
	}
	switch name := compile.HeaderName(at, cfg.GetForwardIdToken().GetHeader()); name {
	case "host", "cookie":
		at.Failf("name a header of its own, such as x-id-token", "%s cannot carry the ID token", name)
	case "authorization":
		if f.idAsBearer = true; f.accessAsBearer || f.keepAuthorization {
			at.Fail("forward_bearer_token or preserve_authorization_header has a use for Authorization already", "name another header")
		}
	default:
		f.idHeader = name
	}
	return f
}

// dropForgeries removes a client's own copies of the headers that an upstream takes for ours.
func (f *forwarding) dropForgeries(header *message.Header) {
	header.DelFunc(func(field message.Field) bool {
		return !field.Vouched && (field.Name == f.idHeader || field.Name == statusHeader || field.Name == reasonHeader)
	})
}

// pass adds a session's tokens to a request whose cookies have been stripped. They are the
// user's and not the proxy's, so they are no [message.Credential], which jwt_authn would pass over.
func (f *forwarding) pass(header *message.Header, c *cookies, t tokens) {
	set := func(name, value string) {
		header.SetField(message.Field{Name: name, Value: value, Secrecy: message.NeverIndexed, Vouched: true})
	}
	if t.access != "" {
		addCookie(header, c.access.name+"="+t.access)
		if f.accessAsBearer {
			set("authorization", "Bearer "+t.access)
		}
	}
	if t.id != "" {
		addCookie(header, c.id.name+"="+t.id)
		if f.idAsBearer {
			set("authorization", "Bearer "+t.id)
		} else if f.idHeader != "" {
			set(f.idHeader, t.id)
		}
	}
}

// addCookie starts no second line, which HTTP/1 does not allow.
func addCookie(header *message.Header, pair string) {
	fields := header.Fields()
	for i := range fields {
		if fields[i].Name == "cookie" {
			fields[i].Value = pair + "; " + fields[i].Value
			fields[i].Secrecy = max(fields[i].Secrecy, message.NeverIndexed)
			return
		}
	}
	header.AddField(message.Field{Name: "cookie", Value: pair, Secrecy: message.NeverIndexed})
}

func markFailed(header *message.Header, why reason) {
	header.SetField(message.Field{Name: statusHeader, Value: "failed", Vouched: true})
	header.SetField(message.Field{Name: reasonHeader, Value: string(why), Vouched: true})
}
