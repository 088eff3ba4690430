// Package web has the sources that get their secret over HTTP.
package web

import "github.com/sendling/sendling/internal/source"

// Drivers returns this package's kinds of source.
func Drivers() []source.Driver {
	return []source.Driver{
		source.NewDriver("url", planURL),
		source.NewDriver("google", planGoogle),
		source.NewDriver("azure", planAzure),
		source.NewDriver("oauth2", planClientCredentials),
		source.NewDriver("jwt_bearer", planJWTBearer),
		source.NewDriver("google_service_account", planServiceAccount),
		source.NewDriver("token_exchange", planTokenExchange),
		source.NewDriver("github_app", planGitHubApp),
		source.NewDriver("vault", planVault),
	}
}

// require reports a field that is empty.
func require(c source.Context, field, value, fix string) {
	if value == "" {
		c.Field(field).Fail("it is required", fix)
	}
}
