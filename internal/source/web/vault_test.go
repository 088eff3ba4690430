package web

import (
	"bufio"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sendling/sendling/internal/fetch/fetchtest"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/source/sourcetest"
)

func TestVaultRequests(t *testing.T) {
	for _, tt := range []struct{ fields, line, namespace, reply, want string }{
		{`path: "a/b c?", version: 3, namespace: team`, "GET /v1/secret/data/a/b%20c%3F?version=3", "team", `{"data": {"data": {"k": "v"}}}`, "v"},
		{`path: a, mount: /old/kv/, kv_version: 1`, "GET /v1/old/kv/a", "", `{"lease_duration": 1, "data": {"k": {"a":1}}}`, `{"a":1}`},
	} {
		url := expecting(t, tt.reply, tt.line, "X-Vault-Token", "hunter2", "X-Vault-Namespace", tt.namespace)
		value := sourcetest.Next(t, bench().Start(t, `vault: {url: "`+url+`", key: k, token: {env: TOKEN}, `+tt.fields+`}`), nil)
		wantSame(t, "the value", value.Text(), tt.want)
		wantSame(t, "the expiry", value.Expires(), time.Time{})
	}
}

func TestVaultLoginsAreKeptAndRenewed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var logins, readStatus atomic.Int32
		var loginsFail atomic.Bool
		b := bench()
		b.Clusters = fetchtest.Clusters{"vault": func(req *message.Request) (*message.Response, error) {
			switch {
			case req.Path != "/v1/auth/kubernetes/login" && readStatus.Load() != 0:
				return fetchtest.Reply(int(readStatus.Load()), "<html>")
			case req.Path != "/v1/auth/kubernetes/login":
				return fetchtest.Reply(200, fmt.Sprintf(`{"data": {"data": {"k": "by-%s"}}}`, req.Header.Get("x-vault-token")))
			case loginsFail.Load():
				return fetchtest.Reply(500, "")
			}
			body, _ := message.ReadAll(req.Body, 100)
			wantSame(t, "the login", req.Method+string(body), `POST{"jwt":"hunter2","role":"r"}`)
			return fetchtest.Reply(200, fmt.Sprintf(`{"lease_duration": 0, "auth": {"client_token": "%d", "lease_duration": 1000}}`, logins.Add(1)))
		}}
		feed := b.Start(t, `{refresh: 10s, vault: {url: "https://vault.test", path: a, key: k, login: {role: r, jwt: {env: TOKEN}}, connection: {cluster: vault}}}`)
		after := func(seconds time.Duration, want string, failing bool) {
			t.Helper()
			time.Sleep(seconds * time.Second)
			wantSame(t, "the value", must(feed.Need())(t).Text(), want)
			wantSame(t, "failing", feed.Status().Err != nil, failing)
		}
		after(400, "by-1", false)
		loginsFail.Store(true)
		after(500, "by-1", false)
		after(200, "by-1", true)
		loginsFail.Store(false)
		after(60, "by-2", false)

		readStatus.Store(http.StatusNotFound)
		after(60, "by-2", true)
		readStatus.Store(http.StatusForbidden)
		after(100, "by-2", true)
		if n := logins.Load(); n < 3 || n > 13 {
			t.Errorf("%d logins after 100 s of refusals", n)
		}
	})
}

const vaultRootToken = "root-hunter2"

// startVault runs a development server, and returns its URL and a way to call it as root.
func startVault(t *testing.T) (string, func(method, path, body string)) {
	program, err := exec.LookPath("vault")
	if err != nil {
		program, err = exec.LookPath("bao")
	}
	if reason := "neither vault nor bao is on PATH"; err != nil && os.Getenv("CI") != "" {
		t.Fatal(reason)
	} else if err != nil {
		t.Skip(reason)
	}
	free := must(net.Listen("tcp", "127.0.0.1:0"))(t)
	address := free.Addr().String()
	_ = free.Close()
	cmd := exec.CommandContext(t.Context(), program, "server", "-dev", "-dev-no-store-token", "-dev-listen-address="+address, "-dev-root-token-id="+vaultRootToken)
	cmd.Env = []string{"HOME=" + t.TempDir(), "PATH=" + os.Getenv("PATH")}
	lines := bufio.NewScanner(must(cmd.StdoutPipe())(t))
	cmd.Stderr = cmd.Stdout
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cmd.Wait() })
	for said := ""; !strings.Contains(lines.Text(), "Root Token:"); said += lines.Text() + "\n" {
		if !lines.Scan() {
			t.Fatalf("%s ended:\n%s", program, said)
		}
	}
	go func() {
		for lines.Scan() {
			continue
		}
	}()
	return "http://" + address, func(method, path, body string) {
		t.Helper()
		req := must(http.NewRequestWithContext(t.Context(), method, "http://"+address+"/v1/"+path, strings.NewReader(body)))(t)
		req.Header.Set("X-Vault-Token", vaultRootToken)
		resp := must(http.DefaultClient.Do(req))(t)
		defer resp.Body.Close()
		if reply, _ := io.ReadAll(resp.Body); resp.StatusCode >= 300 {
			t.Fatalf("%s %s: %s %s", method, path, resp.Status, reply)
		}
	}
}

func TestARealVault(t *testing.T) {
	t.Parallel()
	url, call := startVault(t)
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))(t)
	public := pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: must(x509.MarshalPKIXPublicKey(key.Public()))(t)})
	call("POST", "sys/mounts/old", `{"type": "kv", "options": {"version": "1"}}`)
	call("POST", "old/app", `{"k": "classic"}`)
	call("PUT", "sys/policies/acl/reader", `{"policy": "path \"secret/data/app\" {capabilities = [\"read\"]}"}`)
	call("POST", "sys/auth/jwt", `{"type": "jwt"}`)
	call("POST", "auth/jwt/config", fmt.Sprintf(`{"jwt_validation_pubkeys": [%q]}`, public))
	call("POST", "auth/jwt/role/app", `{"role_type": "jwt", "user_claim": "iss", "bound_audiences": ["vault"], "token_policies": ["reader"]}`)
	call("POST", "secret/data/app", `{"data": {"k": "one"}}`)

	claims := claimsFor("app", time.Hour)
	claims["aud"] = "vault"
	b := bench("ROOT", vaultRootToken, "JWT", must(signJWT(key, "", nil, claims))(t))
	config := func(fields string) string { return `{refresh: 0.1s, vault: {url: "` + url + `", ` + fields + `}}` }
	const login = `login: {mount: jwt, role: app, jwt: {env: JWT}}`
	wantSame(t, "KV 1", sourcetest.Next(t, b.Start(t, config(`mount: old, kv_version: 1, path: app, key: k, token: {env: ROOT}`)), nil).Text(), "classic")
	feed := b.Start(t, config(`path: app, key: k, `+login))
	first := sourcetest.Next(t, feed, nil)
	wantSame(t, "KV 2", first.Text(), "one")

	call("PUT", "sys/leases/revoke-prefix/auth/jwt", `{"sync": true}`)
	call("POST", "secret/data/app", `{"data": {"k": "two"}}`)
	wantSame(t, "after the login was revoked", sourcetest.Next(t, feed, first).Text(), "two")
	wantSame(t, "an old version", sourcetest.Next(t, b.Start(t, config(`path: app, key: k, version: 1, `+login)), nil).Text(), "one")
	for fields, want := range map[string]string{
		`path: other, key: k, ` + login:                                        "its policy does not allow",
		`path: app, key: other, ` + login:                                      `no key "other"`,
		`path: app, key: k, login: {mount: jwt, role: app, jwt: {env: TOKEN}}`: "that the role accepts the JWT",
	} {
		wantError(t, sourcetest.Lack(t, b.Start(t, config(fields))), want)
	}

	call("DELETE", "secret/data/app", "")
	wantError(t, sourcetest.Lack(t, feed), "missing or deleted")
}
