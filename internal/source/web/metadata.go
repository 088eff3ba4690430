package web

import (
	"cmp"
	"net/http"
	"net/url"
	"strings"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/source/connection"
)

func planGoogle(c source.Context, cfg *secretsv1.Google) source.Plan {
	return planMetadata(googleRequest(c.Scope, cfg))
}

func planAzure(c source.Context, cfg *secretsv1.Azure) source.Plan {
	require(c, "resource", cfg.GetResource(), "name what the token is for, such as https://vault.azure.net")
	return planMetadata(azureRequest(c.Scope, cfg))
}

func planMetadata(request connection.Request, field string) source.Plan {
	u := &tokenURL{conn: connection.New(connection.Settings{}), request: request, field: field}
	return fetched(u.conn, u.fetch)
}

func googleRequest(s compile.Scope, cfg *secretsv1.Google) (_ connection.Request, field string) {
	fromEnv, _ := s.LookupEnv("GCE_METADATA_HOST")
	root := metadataServer(s.Field("host"), cmp.Or(cfg.GetHost(), fromEnv, "metadata.google.internal"))
	account := cmp.Or(cfg.GetServiceAccount(), "default")
	if strings.ContainsAny(account, "/ ") {
		s.Field("service_account").Fail("this is not a service account", "give its email address")
	}
	leaf, field, query := "token", "access_token", url.Values{}
	setIfAny(query, "scopes", strings.Join(cfg.GetScopes(), ","))
	if cfg.GetAudience() != "" {
		if len(cfg.GetScopes()) > 0 {
			s.Field("scopes").Fail("an ID token has no scopes", "remove either scopes or audience")
		}
		leaf, field, query = "identity", "", url.Values{"audience": {cfg.GetAudience()}, "format": {"full"}}
	}
	target := below(root, "computeMetadata/v1/instance/service-accounts", account, leaf)
	target.RawQuery = query.Encode()
	return connection.Request{URL: target, Header: http.Header{"Metadata-Flavor": {"Google"}}}, field
}

func azureRequest(s compile.Scope, cfg *secretsv1.Azure) (request connection.Request, field string) {
	version, objectParam, resourceParam := "2018-02-01", "object_id", "msi_res_id"
	if endpoint, _ := s.LookupEnv("IDENTITY_ENDPOINT"); endpoint != "" && cfg.GetHost() == "" {
		request = appService(s, endpoint)
		version, objectParam, resourceParam = "2019-08-01", "principal_id", "mi_res_id"
	} else {
		request.URL = below(metadataServer(s.Field("host"), cmp.Or(cfg.GetHost(), "169.254.169.254")), "metadata/identity/oauth2/token")
		request.Header = http.Header{"Metadata": {"true"}}
	}
	query := url.Values{}
	setIfAny(query, "client_id", cfg.GetClientId())
	setIfAny(query, objectParam, cfg.GetObjectId())
	setIfAny(query, resourceParam, cfg.GetResourceId())
	if len(query) > 1 {
		s.Fail("more than one of client_id, object_id and resource_id is set", "keep one")
	}
	query.Set("api-version", version)
	query.Set("resource", cfg.GetResource())
	request.URL.RawQuery = strings.TrimPrefix(request.URL.RawQuery+"&"+query.Encode(), "&")
	return request, "access_token"
}

// appService allows plaintext, since the platform gives both the address and the secret for it.
func appService(s compile.Scope, endpoint string) connection.Request {
	target, err := connection.New(connection.Settings{AllowPlaintext: true}).ParseURL(endpoint, connection.SendsSecret)
	if err != nil {
		s.Fail("IDENTITY_ENDPOINT is not an http or https URL", "correct it, or set host to use a VM's metadata server")
		target = new(url.URL)
	}
	secret, _ := s.LookupEnv("IDENTITY_HEADER")
	if secret == "" {
		s.Fail("IDENTITY_ENDPOINT is set, but IDENTITY_HEADER is not", "set both, or set host to use a VM's metadata server")
	}
	return connection.Request{URL: target, Header: http.Header{"X-Identity-Header": {secret}}}
}

func metadataServer(s compile.Scope, host string) *url.URL {
	if parsed, err := url.Parse("http://" + host); err != nil || parsed.Host != host || parsed.Hostname() == "" {
		s.Fail("the metadata server's host is not valid", "give HOST or HOST:PORT, without a scheme or a path")
	}
	return &url.URL{Scheme: "http", Host: host}
}

func setIfAny(values url.Values, name, value string) {
	if value != "" {
		values.Set(name, value)
	}
}
