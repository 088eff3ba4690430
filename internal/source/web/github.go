package web

import (
	"cmp"
	"context"
	"encoding/json"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/source/connection"
)

// gitHubJWTLife is the most that GitHub accepts.
const gitHubJWTLife = 10 * time.Minute

// narrowing is the body of a request for an installation token.
type narrowing struct {
	Repositories  []string          `json:"repositories,omitempty"`
	RepositoryIDs []uint64          `json:"repository_ids,omitempty"`
	Permissions   map[string]string `json:"permissions,omitempty"`
}

func planGitHubApp(c source.Context, cfg *secretsv1.GitHubApp) source.Plan {
	require(c, "app_id", cfg.GetAppId(), "give the app's id or client id, in quotes")
	if cfg.GetInstallationId() == 0 {
		c.Field("installation_id").Fail("it is required", "give the number that ends the URL of the installation's settings")
	}
	if i := slices.IndexFunc(cfg.GetRepositories(), func(name string) bool { return strings.Contains(name, "/") }); i >= 0 {
		c.Field("repositories").Index(i).Fail("the installation decides the owner", "give the repository's name alone")
	}
	conn, keyFeed := connection.Compile(c.Field("connection"), cfg.GetConnection()), c.Field("key").Text(cfg.GetKey())
	endpoint := gitHubEndpoint(c.Scope, conn, cfg)
	return fetched(conn, func(ctx context.Context) (*source.Value, error) {
		key, err := keyFrom(keyFeed)
		if err != nil {
			return nil, err
		}
		call := newCall(conn, http.MethodPost, endpoint)
		call.hints = map[int]string{
			http.StatusUnauthorized:        "check app_id, the key and the clock",
			http.StatusNotFound:            "check installation_id",
			http.StatusUnprocessableEntity: "the installation may lack one of the repositories or permissions",
		}
		if call.Body, err = json.Marshal(narrowing{cfg.GetRepositories(), cfg.GetRepositoryIds(), cfg.GetPermissions()}); err != nil {
			return nil, err
		}
		call.Header.Set("Content-Type", "application/json")
		call.Header.Set("Accept", "application/vnd.github+json")
		call.Header.Set("Authorization", "Bearer "+call.secret(signJWT(key, "RS256", nil, claimsFor(cfg.GetAppId(), gitHubJWTLife))))
		return call.token(ctx, "token")
	})
}

func gitHubEndpoint(s compile.Scope, conn *connection.Connection, cfg *secretsv1.GitHubApp) *url.URL {
	root := conn.URL(s.Field("url"), cmp.Or(cfg.GetUrl(), "https://api.github.com"), connection.SendsSecret)
	return below(root, "app/installations", strconv.FormatUint(cfg.GetInstallationId(), 10), "access_tokens")
}
