// Package oauth2 keeps a token fresh with the OAuth2 client credentials grant (RFC 6749 §4.4).
package oauth2

import (
	"fmt"
	"net/url"
	"slices"
	"time"

	oauth2v3 "github.com/envoyproxy/go-control-plane/envoy/extensions/http/injected_credentials/oauth2/v3"
	xoauth2 "golang.org/x/oauth2"
	"golang.org/x/oauth2/clientcredentials"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/fetch"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const defaultRetryInterval = 2 * time.Second

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return []support.Table{
		support.Honour(&oauth2v3.OAuth2{}, "token_endpoint", "scopes", "client_credentials", "token_fetch_retry_interval", "endpoint_params"),
		support.Honour(&oauth2v3.OAuth2_ClientCredentials{}, "client_id", "client_secret").
			Only("auth_type", "BASIC_AUTH", "URL_ENCODED_BODY", "TLS_CLIENT_AUTH"),
		support.Honour(&oauth2v3.OAuth2_EndpointParameter{}, "name", "value"),
	}
}

// Deps are what a token source needs of the proxy.
type Deps struct {
	Secrets  *secret.Store
	Clusters fetch.Clusters
	// Stats is the scope of the token's user. A shared token is counted in that of its first.
	Stats stats.Scope
}

// Compile returns the token that cfg describes, which is held until s is released. Equal
// configurations share one token.
func Compile(s compile.Scope, deps Deps, cfg *oauth2v3.OAuth2) *secret.Handle[secret.Token] {
	client := cfg.GetClientCredentials()
	src := &source{
		endpoint: fetch.Compile(s.Field("token_endpoint"), deps.Clusters, cfg.GetTokenEndpoint()),
		clusters: deps.Clusters,
		grant: clientcredentials.Config{
			ClientID:       client.GetClientId(),
			Scopes:         cfg.GetScopes(),
			EndpointParams: compileParams(s.Field("endpoint_params"), cfg),
			AuthStyle:      xoauth2.AuthStyleInParams,
		},
		// Every user of the shared source takes this same handle, so it lasts as long as the source.
		clientSecret:  compileClientSecret(s.Field("client_credentials"), deps.Secrets, client),
		retryInterval: compile.Duration(cfg.GetTokenFetchRetryInterval(), defaultRetryInterval),
		counters:      newCounters(deps.Stats.Sub("oauth2")),
	}
	if client.GetAuthType() == oauth2v3.OAuth2_BASIC_AUTH {
		src.grant.AuthStyle = xoauth2.AuthStyleInHeader
	}
	definition, err := proto.MarshalOptions{Deterministic: true}.Marshal(cfg)
	if err != nil {
		s.Fail(err.Error(), "write its text in UTF-8")
	}
	name := fmt.Sprintf("oauth2 token of %s from %s", client.GetClientId(), src.endpoint)
	return deps.Secrets.FetchedToken(s, name, "oauth2:"+string(definition), src)
}

// compileClientSecret returns nil if the cluster's client certificate does the authenticating.
func compileClientSecret(s compile.Scope, store *secret.Store, cfg *oauth2v3.OAuth2_ClientCredentials) (handle *secret.Handle[secret.Token]) {
	byCertificate := cfg.GetAuthType() == oauth2v3.OAuth2_TLS_CLIENT_AUTH
	switch given := cfg.GetClientSecret() != nil; {
	case given && !byCertificate:
		s.Indirectly(func() { handle = store.Token(s.Field("client_secret"), cfg.GetClientSecret()) })
	case given:
		s.Field("client_secret").Warn("TLS_CLIENT_AUTH sends no client secret")
	case !byCertificate && cfg != nil:
		s.Field("client_secret").Fail("no client secret is given", "name one, or set auth_type to TLS_CLIENT_AUTH")
	}
	return handle
}

func compileParams(s compile.Scope, cfg *oauth2v3.OAuth2) url.Values {
	reserved := []string{"client_id", "client_secret"}
	if len(cfg.GetScopes()) > 0 {
		reserved = append(reserved, "scope")
	}
	params := make(url.Values)
	for i, param := range cfg.GetEndpointParams() {
		if slices.Contains(reserved, param.GetName()) {
			s.Index(i).Field("name").Failf("remove it here", "parameter %q comes from client_credentials or scopes", param.GetName())
		}
		params.Add(param.GetName(), param.GetValue())
	}
	return params
}

type counters struct {
	requested, fetched                     *stats.Counter
	noSecret, noReply, badStatus, badToken *stats.Counter
}

func newCounters(scope stats.Scope) counters {
	// Dashboards for Envoy expect this one. It stays at zero, as a call waits for a cluster that is yet to come.
	scope.Counter("token_fetch_failed_on_cluster_not_found")
	return counters{
		requested: scope.Counter("token_requested"),
		fetched:   scope.Counter("token_fetched"),
		noSecret:  scope.Counter("token_fetch_failed_on_client_secret"),
		noReply:   scope.Counter("token_fetch_failed_on_stream_reset"),
		badStatus: scope.Counter("token_fetch_failed_on_bad_response_code"),
		badToken:  scope.Counter("token_fetch_failed_on_bad_token"),
	}
}
