package web

import (
	"cmp"
	"context"
	"crypto"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/pemtext"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/source/connection"
)

// googleTokenURI is the audience of every assertion, whichever endpoint it goes to.
const googleTokenURI = "https://oauth2.googleapis.com/token"

// serviceAccount is the JWT bearer grant with a Google key file.
type serviceAccount struct {
	cfg  *secretsv1.GoogleServiceAccount
	conn *connection.Connection
	key  *source.Feed
}

type keyFile struct {
	Email    string `json:"client_email"`
	Key      string `json:"private_key"`
	KeyID    string `json:"private_key_id"`
	TokenURI string `json:"token_uri"`
}

func planServiceAccount(c source.Context, cfg *secretsv1.GoogleServiceAccount) source.Plan {
	a := &serviceAccount{cfg: cfg, conn: connection.Compile(c.Field("connection"), cfg.GetConnection()), key: c.Field("key").Text(cfg.GetKey())}
	if (len(cfg.GetScopes()) == 0) == (cfg.GetAudience() == "") {
		c.Fail("exactly one of scopes and audience is needed", "give scopes for an access token, or audience for an ID token")
	}
	if cfg.GetUrl() != "" {
		a.conn.URL(c.Scope.Field("url"), cfg.GetUrl(), connection.SendsSecret)
	}
	return fetched(a.conn, a.fetch)
}

func (a *serviceAccount) endpoint(file keyFile) (*url.URL, error) {
	return a.conn.ParseURL(cmp.Or(a.cfg.GetUrl(), file.TokenURI, googleTokenURI), connection.SendsSecret)
}

// parseKeyFile passes on no error of package json, which may quote the key.
func parseKeyFile(text string) (file keyFile, key crypto.Signer, err error) {
	err = json.Unmarshal([]byte(text), &file)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return file, nil, fmt.Errorf("it is not valid JSON at line %d; give it as Google wrote it", 1+strings.Count(text[:syntax.Offset], "\n"))
	}
	if err != nil || file.Email == "" {
		return file, nil, errors.New("it must be a JSON object with client_email and private_key")
	}
	if key, err = pemtext.PrivateKey([]byte(file.Key)); err != nil {
		err = fmt.Errorf("private_key: %w", err)
	}
	return file, key, err
}

func (a *serviceAccount) fetch(ctx context.Context) (*source.Value, error) {
	text, err := a.key.NeedText()
	if err != nil {
		return nil, err
	}
	file, key, err := parseKeyFile(text)
	if err != nil {
		return nil, fmt.Errorf("source %q is not a service account's key file: %w", a.key.Name(), err)
	}
	endpoint, err := a.endpoint(file)
	if err != nil {
		return nil, fmt.Errorf("the key file's token_uri: %w", err)
	}
	claims, field := claimsFor(file.Email, time.Hour), "access_token"
	claims["aud"] = googleTokenURI
	if audience := a.cfg.GetAudience(); audience != "" {
		claims["target_audience"], field = audience, "id_token"
	} else {
		claims["scope"] = strings.Join(a.cfg.GetScopes(), " ")
	}
	if subject := a.cfg.GetSubject(); subject != "" {
		claims["sub"] = subject
	}
	call := newCall(a.conn, http.MethodPost, endpoint)
	signed := call.secret(signJWT(key, "RS256", map[string]string{"kid": file.KeyID}, claims))
	call.setForm(url.Values{"grant_type": {jwtBearerGrant}, "assertion": {signed}})
	return call.token(ctx, field)
}
