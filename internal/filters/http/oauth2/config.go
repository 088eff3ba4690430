// Package oauth2 is Envoy's OAuth2 filter: it logs browsers in at an identity provider, by the
// authorization code flow, and keeps their sessions in cookies.
package oauth2

import (
	"log/slog"
	"strings"
	"time"

	oauth2v3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/oauth2/v3"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/format"
	"github.com/sendling/sendling/internal/telemetry/logging"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const (
	defaultFlowLife    = 10 * time.Minute
	defaultRefreshLife = 7 * 24 * time.Hour
)

// Extension registers the filter and its per-route configuration.
func Extension() extension.Extension {
	return extension.Extension{
		Tables:      tables(),
		HTTPFilter:  extension.NewFactory(compileFilter),
		RouteConfig: extension.NewFactory(compileRouteConfig),
	}
}

func tables() []support.Table {
	return []support.Table{
		support.Honour(&oauth2v3.OAuth2{}, "config"),
		support.Honour(&oauth2v3.OAuth2PerRoute{}, "config"),
		support.Honour(&oauth2v3.OAuth2Config{},
			"token_endpoint", "retry_policy", "authorization_endpoint", "end_session_endpoint", "post_logout_redirect_uri",
			"credentials", "redirect_uri", "redirect_path_matcher", "signout_path", "forward_bearer_token", "forward_id_token",
			"preserve_authorization_header", "pass_through_matcher", "auth_scopes", "resources", "auth_type", "use_refresh_token",
			"default_expires_in", "deny_redirect_matcher", "default_refresh_token_expires_in", "disable_id_token_set_cookie",
			"disable_access_token_set_cookie", "disable_refresh_token_set_cookie", "cookie_configs", "stat_prefix",
			"csrf_token_expires_in", "code_verifier_token_expires_in", "disable_token_encryption", "allow_failed_matcher",
			"original_request_uri", "allowed_redirect_domains", "use_access_token_expiry_for_id_token_cookie",
			"private_key_jwt_config", "token_cookie_chunking"),
		support.Honour(&oauth2v3.OAuth2Credentials{}, "client_id", "token_secret", "hmac_secret", "cookie_names", "cookie_domain"),
		support.Honour(&oauth2v3.OAuth2Credentials_CookieNames{},
			"bearer_token", "oauth_hmac", "oauth_expires", "id_token", "refresh_token", "oauth_nonce", "code_verifier"),
		support.Honour(&oauth2v3.CookieConfigs{},
			"bearer_token_cookie_config", "oauth_hmac_cookie_config", "oauth_expires_cookie_config", "id_token_cookie_config",
			"refresh_token_cookie_config", "oauth_nonce_cookie_config", "code_verifier_cookie_config"),
		support.Honour(&oauth2v3.CookieConfig{}, "same_site", "path", "partitioned"),
		support.Honour(&oauth2v3.TokenCookieChunking{}, "max_cookie_size", "max_chunks"),
		support.Honour(&oauth2v3.PrivateKeyJwtConfig{}, "signing_algorithm", "assertion_lifetime", "assertion_audience"),
		support.Honour(&oauth2v3.OAuth2TokenForwarding{}, "header"),
		support.Honour(&oauth2v3.PostLogoutRedirectUri{}, "disabled", "uri"),
	}
}

// login is a compiled OAuth2Config.
type login struct {
	passThrough, allowFailed, denyRedirect matcher.Headers
	isCallback, isSignOut                  matcher.String

	keyring    *keyring
	client     *client
	links      links
	cookies    cookies
	sessions   sessionRules
	forwarding forwarding
	// nonceLife and verifierLife bound the time that a user has to log in.
	nonceLife, verifierLife time.Duration

	counters counters
	log      *slog.Logger
	warnings logging.Throttle
}

func (*login) IsFilterConfig() {}

type counters struct {
	redirected, failure, passThrough, success, allowedFailed, refreshed, refreshFailed *stats.Counter
}

func newCounters(ctx extension.Context, prefix string) counters {
	scope := ctx.Stats
	if prefix = strings.TrimSuffix(prefix, "."); prefix != "" {
		scope = ctx.HoldStats(scope.Sub(prefix))
	}
	return counters{
		redirected:    scope.Counter("oauth_unauthorized_rq"),
		failure:       scope.Counter("oauth_failure"),
		passThrough:   scope.Counter("oauth_passthrough"),
		success:       scope.Counter("oauth_success"),
		allowedFailed: scope.Counter("oauth_allow_failed_passthrough"),
		refreshed:     scope.Counter("oauth_refreshtoken_success"),
		refreshFailed: scope.Counter("oauth_refreshtoken_failure"),
	}
}

func compileFilter(ctx extension.Context, cfg *oauth2v3.OAuth2) message.Filter {
	f := &filter{name: ctx.FilterName}
	if cfg.GetConfig() != nil {
		f.own = compileLogin(ctx.Field("config"), cfg.GetConfig())
	}
	return f
}

func compileRouteConfig(ctx extension.Context, cfg *oauth2v3.OAuth2PerRoute) message.FilterConfig {
	// A route table may serve several connection managers, so its statistics are under none of them.
	ctx.Stats = ctx.RootStats
	return compileLogin(ctx.Field("config"), cfg.GetConfig())
}

func compileLogin(ctx extension.Context, cfg *oauth2v3.OAuth2Config) *login {
	s := ctx.Scope
	l := &login{
		passThrough:  matcher.CompileHeaders(s.Field("pass_through_matcher"), cfg.GetPassThroughMatcher()),
		allowFailed:  matcher.CompileHeaders(s.Field("allow_failed_matcher"), cfg.GetAllowFailedMatcher()),
		denyRedirect: matcher.CompileHeaders(s.Field("deny_redirect_matcher"), cfg.GetDenyRedirectMatcher()),
		isCallback:   matcher.CompileString(s.Field("redirect_path_matcher").Field("path"), cfg.GetRedirectPathMatcher().GetPath()),
		isSignOut:    matcher.CompileString(s.Field("signout_path").Field("path"), cfg.GetSignoutPath().GetPath()),
		keyring:      compileKeyring(ctx, cfg),
		client:       compileClient(ctx, cfg),
		links:        compileLinks(s, cfg),
		cookies:      compileCookies(s, cfg),
		sessions:     compileSessionRules(s, cfg),
		forwarding:   compileForwarding(s, cfg),
		nonceLife:    compileLife(s.Field("csrf_token_expires_in"), cfg.GetCsrfTokenExpiresIn(), defaultFlowLife),
		verifierLife: compileLife(s.Field("code_verifier_token_expires_in"), cfg.GetCodeVerifierTokenExpiresIn(), defaultFlowLife),
		counters:     newCounters(ctx, cfg.GetStatPrefix()),
		log:          s.Log().With("filter", ctx.FilterName, "client_id", cfg.GetCredentials().GetClientId()),
	}
	places := format.TokenPlaces{Headers: []string{"cookie", "set-cookie"}, Params: []string{"code", "state", "id_token_hint"}}
	if l.forwarding.idHeader != "" {
		places.Headers = append(places.Headers, l.forwarding.idHeader)
	}
	ctx.LogSinks.Conceal(s, places)
	return l
}

// compileLife returns the life of a cookie, which is counted in whole seconds.
func compileLife(s compile.Scope, cfg *durationpb.Duration, fallback time.Duration) time.Duration {
	life := compile.Duration(cfg, fallback)
	if life < time.Second {
		s.Fail("a browser would drop the cookie at once", "give at least 1s")
	}
	return life
}
