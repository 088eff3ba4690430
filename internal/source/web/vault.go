package web

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/secret/renewal"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/source/connection"
	"github.com/sendling/sendling/internal/source/tokenreply"
)

const sealedHint = "the server may be sealed"

// vault reads one value of a KV secret. Fetches never overlap, so it needs no lock.
type vault struct {
	cfg                 *secretsv1.Vault
	conn                *connection.Connection
	secretURL, loginURL *url.URL
	// credential is the token or, with a loginURL, the JWT to log in with.
	credential *source.Feed

	// session is the token of the last login, or nil. loginDue is zero if that never ends.
	session  *source.Value
	loginDue time.Time
	// trustUntil keeps a policy that forbids the read from costing a login at each retry.
	trustUntil time.Time
}

func planVault(c source.Context, cfg *secretsv1.Vault) source.Plan {
	v := &vault{cfg: cfg, conn: connection.Compile(c.Field("connection"), cfg.GetConnection())}
	root := v.conn.URL(c.Scope.Field("url"), cfg.GetUrl(), connection.SendsSecret)
	if root.RawQuery != "" || strings.HasSuffix(strings.TrimRight(root.Path, "/"), "/v1") {
		c.Field("url").Fail("this is more than the server's address", "write it like https://vault.example.com:8200")
	}
	require(c, "key", cfg.GetKey(), "name one of the secret's keys")
	if !httpguts.ValidHeaderFieldValue(cfg.GetNamespace()) {
		c.Field("namespace").Fail("it has a line break or another control character", "remove that")
	}
	mount, path := vaultPath(c.Field("mount"), cmp.Or(cfg.GetMount(), "secret")), vaultPath(c.Field("path"), cfg.GetPath())
	v.secretURL = below(root, "v1", mount, "data", path)
	switch version := cfg.GetVersion(); {
	case cfg.GetKvVersion() > 2:
		c.Field("kv_version").Fail("there is no such version of the KV engine", "write 1 or 2")
	case cfg.GetKvVersion() == 1 && version != 0:
		c.Field("version").Fail("KV version 1 keeps no versions of a secret", "remove it")
	case cfg.GetKvVersion() == 1:
		v.secretURL = below(root, "v1", mount, path)
	case version != 0:
		v.secretURL.RawQuery = fmt.Sprint("version=", version)
	}
	switch login, at := cfg.GetLogin(), c.Field("login"); {
	case login != nil:
		v.credential = at.Field("jwt").Text(login.GetJwt())
		v.loginURL = below(root, "v1/auth", vaultPath(at.Field("mount"), cmp.Or(login.GetMount(), "kubernetes")), "login")
		if login.GetMount() == "" {
			// The JWT method may have a default role.
			require(at, "role", login.GetRole(), "name the role to log in as")
		}
	case cfg.GetToken() != nil:
		v.credential = c.Field("token").Text(cfg.GetToken())
	default:
		c.Fail("nothing proves who is asking", "give either token or login")
	}
	return fetched(v.conn, v.fetch)
}

func vaultPath(c source.Context, path string) string {
	isOdd := func(segment string) bool { return segment == "" || segment == "." || segment == ".." }
	if slices.ContainsFunc(strings.Split(strings.Trim(path, "/"), "/"), isOdd) {
		c.Fail("the path is empty, or has a part that is empty, . or ..", "write it like team/billing")
	}
	return path
}

func (v *vault) fetch(ctx context.Context) (*source.Value, error) {
	if v.loginURL == nil {
		token, err := v.credential.NeedText()
		if err != nil {
			return nil, err
		}
		value, _, err := v.read(ctx, token)
		return value, err
	}
	if v.session != nil && !renewal.Passed(v.loginDue) {
		if value, status, err := v.read(ctx, v.session.Text()); status != http.StatusForbidden || time.Now().Before(v.trustUntil) {
			return value, err
		}
		// The token may have been revoked.
		v.session = nil
	}
	// While logging in fails, the last token serves until it ends.
	if err := v.login(ctx); err != nil && (v.session == nil || renewal.Passed(v.session.Expires())) {
		return nil, err
	}
	value, status, err := v.read(ctx, v.session.Text())
	if status == http.StatusForbidden {
		v.trustUntil = time.Now().Add(renewal.DemandInterval)
	}
	return value, err
}

func (v *vault) newCall(method string, target *url.URL) *call {
	call := newCall(v.conn, method, target)
	// Vault Agent and Vault Proxy can be set to demand this.
	call.Header.Set("X-Vault-Request", "true")
	if namespace := v.cfg.GetNamespace(); namespace != "" {
		call.Header.Set("X-Vault-Namespace", namespace)
	}
	return call
}

func (v *vault) login(ctx context.Context) (err error) {
	const hint = "check login.mount and login.role, and that the role accepts the JWT"
	call := v.newCall(http.MethodPost, v.loginURL)
	call.hints = map[int]string{http.StatusBadRequest: hint, http.StatusForbidden: hint, http.StatusServiceUnavailable: sealedHint}
	call.Header.Set("Content-Type", "application/json")
	if call.Body, err = json.Marshal(map[string]string{"role": v.cfg.GetLogin().GetRole(), "jwt": call.input(v.credential)}); err != nil {
		return err
	}
	reply, err := call.send(ctx)
	if err != nil {
		if pause := reply.RetryAfter(); pause > 0 && v.session != nil {
			v.loginDue = time.Now().Add(min(pause, time.Until(v.session.Expires())))
		}
		return err
	}
	session, err := call.tokenIn(reply, "auth.client_token")
	if err != nil {
		return err
	}
	v.session, v.loginDue = session, time.Time{}
	if expires := session.Expires(); !expires.IsZero() {
		v.loginDue = renewal.Due(call.sent, expires)
	}
	return nil
}

func (v *vault) read(ctx context.Context, token string) (_ *source.Value, status int, _ error) {
	call := v.newCall(http.MethodGet, v.secretURL)
	call.hints = map[int]string{
		http.StatusForbidden:          "the token has expired, or its policy does not allow reading this path",
		http.StatusNotFound:           "the secret is missing or deleted, or mount or kv_version is wrong",
		http.StatusServiceUnavailable: sealedHint,
	}
	call.Header.Set("X-Vault-Token", call.secret(token, nil))
	reply, err := call.send(ctx)
	object := tokenreply.Decode(reply.Body)
	if reply.Status == http.StatusNotFound && (object["errors"] != nil || object["data"] != nil) {
		// Any other 404 is that of something in front of the server.
		err = source.Gone(err)
	}
	if err != nil {
		return nil, reply.Status, err
	}
	data := object.Object("data")
	if v.cfg.GetKvVersion() != 1 {
		data = data.Object("data")
	}
	switch raw := string(data[v.cfg.GetKey()]); {
	case data == nil:
		return nil, reply.Status, call.unusable(errors.New("it is not a KV secret; check kv_version"))
	case raw == "" || raw == "null":
		return nil, reply.Status, source.Gone(call.unusable(fmt.Errorf("the secret has no key %q", v.cfg.GetKey())))
	case strings.HasPrefix(raw, `"`):
		return source.NewText(strings.TrimSpace(data.Text(v.cfg.GetKey())), time.Time{}), reply.Status, nil
	default:
		// Such as a key file that is stored as an object.
		return source.NewText(raw, time.Time{}), reply.Status, nil
	}
}
