package oauth2

import (
	"maps"
	"net/url"
	"slices"
	"strings"

	oauth2v3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/oauth2/v3"
	xoauth2 "golang.org/x/oauth2"

	"github.com/sendling/sendling/internal/callout"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// links makes the URLs that browsers are sent to.
type links struct {
	authorize endpoint
	// endSession is nil if signing out does not involve the provider.
	endSession  *endpoint
	redirectURI *format.Template
	// originalBase and postLogout are nil if they are the request's own origin.
	originalBase, postLogout *format.Template
	omitPostLogout           bool
	allowed                  domains
}

func compileLinks(s compile.Scope, cfg *oauth2v3.OAuth2Config) links {
	clientID, scopes := cfg.GetCredentials().GetClientId(), cfg.GetAuthScopes()
	if len(scopes) == 0 {
		scopes = []string{"user"}
	}
	l := links{
		authorize:   compileEndpoint(s.Field("authorization_endpoint"), cfg.GetAuthorizationEndpoint()),
		redirectURI: format.Compile(s.Field("redirect_uri"), cfg.GetRedirectUri()),
		allowed:     compileDomains(s.Field("allowed_redirect_domains"), cfg.GetAllowedRedirectDomains()),
	}
	maps.Copy(l.authorize.query, url.Values{"client_id": {clientID}, "response_type": {"code"}, "scope": {strings.Join(scopes, " ")}})
	for _, resource := range cfg.GetResources() {
		l.authorize.query.Add("resource", resource)
	}
	if len(l.allowed) > 0 {
		l.allowed.checkConstant(s.Field("redirect_uri"), l.redirectURI)
	}
	if base := cfg.GetOriginalRequestUri(); base != "" {
		l.originalBase = format.Compile(s.Field("original_request_uri"), base)
		l.allowed.checkConstant(s.Field("original_request_uri"), l.originalBase)
	}

	postLogout := cfg.GetPostLogoutRedirectUri()
	if cfg.GetEndSessionEndpoint() == "" {
		if postLogout != nil {
			s.Field("post_logout_redirect_uri").Warn("it is sent only to an end_session_endpoint, and there is none")
		}
		return l
	}
	if !slices.Contains(scopes, "openid") {
		s.Field("end_session_endpoint").Fail("only OpenID Connect has one", "add openid to auth_scopes")
	}
	l.endSession = new(compileEndpoint(s.Field("end_session_endpoint"), cfg.GetEndSessionEndpoint()))
	l.endSession.query.Set("client_id", clientID)
	if l.omitPostLogout = postLogout.GetDisabled(); postLogout.GetUri() != "" {
		l.postLogout = format.Compile(s.Field("post_logout_redirect_uri").Field("uri"), postLogout.GetUri())
	}
	return l
}

// original returns the URL that req asked for, if a browser may be sent back to it.
func (l *links) original(req *message.Request) (string, bool) {
	base := originOf(req)
	if l.originalBase != nil {
		base = strings.TrimSuffix(render(l.originalBase, req), "/")
	}
	return base + req.Path, strings.HasPrefix(req.Path, "/") && l.allowed.admits(base)
}

// callback returns redirect_uri, if it is allowed. Without a list of domains that is for the provider to say.
func (l *links) callback(req *message.Request) (string, bool) {
	uri := render(l.redirectURI, req)
	return uri, len(l.allowed) == 0 || l.allowed.admits(uri)
}

func (l *links) authorization(redirectURI, state, verifier string) string {
	return l.authorize.with(url.Values{
		"redirect_uri":          {redirectURI},
		"state":                 {state},
		"code_challenge":        {xoauth2.S256ChallengeFromVerifier(verifier)},
		"code_challenge_method": {"S256"},
	})
}

func (l *links) afterSignOut(req *message.Request, idToken string) string {
	home := originOf(req) + "/"
	if l.endSession == nil {
		return home
	}
	params := make(url.Values)
	if idToken != "" {
		params.Set("id_token_hint", idToken)
	}
	if l.postLogout != nil {
		home = render(l.postLogout, req)
	}
	if !l.omitPostLogout {
		params.Set("post_logout_redirect_uri", home)
	}
	return l.endSession.with(params)
}

func originOf(req *message.Request) string {
	if strings.EqualFold(req.Scheme, "http") {
		return "http://" + req.Authority
	}
	return "https://" + req.Authority
}

// render does not show the template what was injected, since the result goes to the client.
func render(template *format.Template, req *message.Request) (text string) {
	callout.Show(req, func(in format.Input) { text, _ = template.Header(in) })
	return text
}

// endpoint is a page of the identity provider.
type endpoint struct {
	address url.URL
	query   url.Values
}

func compileEndpoint(s compile.Scope, text string) endpoint {
	address, err := url.Parse(text)
	if err == nil && address.Host != "" && (address.Scheme == "http" || address.Scheme == "https") {
		if query, err := url.ParseQuery(address.RawQuery); err == nil {
			return endpoint{*address, query}
		}
	}
	s.Fail("this is not a valid http or https URL", "write it like https://idp.example.com/path")
	return endpoint{query: make(url.Values)}
}

// with returns the URL with more parameters, which replace any of the same names.
func (e endpoint) with(params url.Values) string {
	query := maps.Clone(e.query)
	maps.Copy(query, params)
	// Not every provider reads a plus sign as a space.
	e.address.RawQuery = strings.ReplaceAll(query.Encode(), "+", "%20")
	return e.address.String()
}
