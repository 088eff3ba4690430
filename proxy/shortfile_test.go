package proxy_test

import (
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sendling/sendling/config"
	"github.com/sendling/sendling/internal/mint"
	"github.com/sendling/sendling/proxy"
)

func validateShortFile(t *testing.T, text string) error {
	t.Helper()
	path := filepath.Join(t.TempDir(), "egress.yaml")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	bootstrap, err := config.Read(config.Source{Path: path})
	if err != nil {
		return err
	}
	return proxy.Validate(bootstrap, proxy.WithEnvironment(func(name string) (string, bool) {
		if name == "UNSET" {
			return "", false
		}
		return "value", true
	}))
}

// Each file has one mistake, on its third line.
func TestAShortFilesMistakesPointAtItsLines(t *testing.T) {
	const entry = "secrets: {api: {env: TOKEN}, ca: {ca_bundle: {file: roots.pem}}}\nupstreams:\n- "
	const top = "upstreams: [{host: a.test}]\n\n"
	for text, want := range map[string]string{
		entry + "{host: a.test, baerer: api}":                              "bearer",
		entry + "{host: a.test, bearer: apj}":                              `upstreams[0].bearer: no secret has this name; did you mean "api"`,
		entry + "{host: a.test, bearer: ghp_canary}":                       "never the value",
		entry + "{host: a.test, bearer: ca}":                               "upstreams[0].bearer: source",
		entry + "{host: a.test, bearer: }":                                 "it is empty",
		entry + "{host: a.test, allow: []}":                                "upstreams[0].allow: it is empty",
		entry + "{host: a.test, allow: [get /a]}":                          "in capitals",
		entry + "{host: a.test, allow: [GET a]}":                           "this is not a rule",
		entry + "{host: 'https://user:canary@a.test/'}":                    "this is a URL",
		entry + "{host: 'a.*.test'}":                                       "misplaced",
		entry + "{host: 'a.test:8*'}":                                      "misplaced",
		entry + "{host: 'a.test:0'}":                                       "upstreams[0].host",
		entry + "{host: '*.com', bearer: api}":                             "anyone can have a host that matches",
		entry + "{host: 'a.test:80', bearer: api}":                         "plaintext: true",
		entry + "{host: a.test, bearer: api, basic: {password: api}}":      "also sets the header authorization",
		entry + "{host: a.test, header: {name: Host, secret: api}}":        "upstreams[0].header[0]: header",
		entry + "{host: a.test, placeholder: {secret: api}}":               "either header or query",
		entry + "{host: a.test, allow_echo: true}":                         "there is none",
		entry + "{host: a.test, ca: missing.pem}":                          "no such file",
		entry + "{host: a.test, ca: egress.yaml}":                          "no PEM data",
		entry + "{host: a.test, callers: [ci]}":                            "no caller is named",
		entry + "{host: a.test, allow_addresses: [ten]}":                   "not an address or a range",
		entry + "{host: '*.a.test', local_port: 0}":                        "leads to one host",
		entry + "{host: a.test, local_port: '0.0.0.0:1'}":                  "allow_unauthenticated",
		entry + "{host: a.test, hbone: {peer: 'p.test:1'}}":                "set client_cert, ca and identity",
		entry + "{host: a.test, proxy: {address: 'http://u:canary@p:1'}}":  "not a host and a port",
		entry + "host: a.test\n  bearer: api\n  host: b.test":              "comes again on line 5",
		entry + "{host: a.test, ca: LS0tLS1canary}":                        "content, not its name",
		entry + "{host: a.test, client_cert: {cert: '-----BEGIN canary'}}": "content, not its name",
		entry + "{host: a.test, aws: {access_key_id: api, secret_access_key: api, session_token: , region: r, service: s}}": "it is empty",
		top + "callers: {ci: {jwt: {issuer: 'https://idp.test', audience: a, subject: , claims: {a: b}}}}":                  "jwt.subject: it is empty",
		top + "callers: {ci: {jwt: {issuer: i, audience: a, subject: a, jwks_secret: canary}}}":                             "jwks_secret: no secret has this name",
		top + "intercept: {ca: }":                                                        "intercept.ca: it is empty",
		top + "secrets: {a: {sds: {address: 'unix:'}}}":                                  "not a server's address",
		top + "secrets: {a: {sds: {address: 'a.test:1', connection: {packet_mark: 1}}}}": "packet_mark",
		top + "proxy: {address: 'p.test:1', user: me}":                                   "proxy.user: there is a user but no password",
		entry + "{host: a.test, allow: [CONNECT /**]}":                                   "within a tunnel",
		top + "audit: none":                                                              "write off",
		"upstreams: [{host: a.test, direct: true}]\n\nproxy: {address: nowhere}":         "not a host and a port",
		top + "listen: '0.0.0.0:3128'":                                                   "add callers, or set allow_unauthenticated",
		top + "admin: ':9901'":                                                           "allow_unauthenticated",
		top + "callers: {}":                                                              "it is empty",
		top + "callers: {ci: {certificate: ci.test}}":                                    "set tls and client_ca",
		top + "callers: {ci: {jwt: {issuer: 'https://idp.test', subject: a}}}":           `callers["ci"].jwt`,
		top + "secrets: {a: {env: UNSET}}":                                               `secrets["a"].env: the environment variable is not set`,
		top + "secrets: {a: {google: {scopes: []}}}":                                     "scopes: it is empty",
		top + "secrets: {a: {sds: {address: nowhere}}}":                                  "not a server's address",
		top + "intercept: {write_ca: nowhere/ca.pem}":                                    "intercept.write_ca: there is no folder",
		"upstreams:\n- host: a.test\n- host: A.test.:443":                                "is also the host of upstreams[0]",
	} {
		got := fmt.Sprint(validateShortFile(t, text))
		if !strings.Contains(got, "egress.yaml:3: ") || !strings.Contains(got, want) || strings.Contains(got, "\n") || strings.Contains(got, "canary") {
			t.Errorf("%s\ngot  %s\nwant one line with %q", text, got, want)
		}
	}
}

func TestSoundShortFiles(t *testing.T) {
	example, err := os.ReadFile("../examples/egress.yaml")
	if err != nil {
		t.Fatal(err)
	}
	for _, text := range []string{
		string(example),
		"upstreams: [{host: '*'}, {host: '*:*'}, {host: '*.a.test:*'}, {host: '::1'}, {host: '[::1]:*'}, {host: 'a.test:80'}]",
		"{listen: '0.0.0.0:0', secrets: {p: {env: P}}, callers: {a: {password: p}, b: {password: p}}, " +
			"upstreams: [{host: a.test, callers: a, allow: 'GET|HEAD /**'}, {host: a.test, callers: b}, {host: a.test}]}",
		"{secrets: {k: {env: K}}, upstreams: [{host: '*.s3.test', aws: {access_key_id: k, secret_access_key: k, region: r, service: s3}}]}",
	} {
		if err := validateShortFile(t, text); err != nil {
			t.Errorf("%s: %v", text, err)
		}
	}
}

func TestAShortFileWarnsOfWhatItsAuthorMayNotMean(t *testing.T) {
	folder := t.TempDir()
	ca, err := mint.NewCA([]string{"a.test"}, nil)
	if err != nil {
		t.Fatal(err)
	}
	key, _ := x509.MarshalPKCS8PrivateKey(ca.PrivateKey)
	pair := append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: ca.Leaf.Raw}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...)
	if err := os.WriteFile(filepath.Join(folder, "ca.pem"), pair, 0o600); err != nil {
		t.Fatal(err)
	}
	ownCA := fmt.Sprintf("intercept: {ca: {cert: %q}}", filepath.Join(folder, "ca.pem"))
	for text, want := range map[string]string{
		"{upstreams: [{host: a.test, direct: true}], proxy: {address: 'p.test:1'}}":                  "proxy: no entry uses it",
		"{upstreams: [{host: '127.0.0.1:*'}], admin: 9901}":                                          "leads to the port of admin",
		"{upstreams: [{host: 'localhost:81', allow_private: true}, {host: a.test, local_port: 81}]}": "leads to the port of upstreams[1].local_port",
		"{upstreams: [{host: '127.0.0.1:80'}, {host: '*:*', allow_private: true}], admin: 9901}":     "",
		"{upstreams: [{host: a.test, allow: '/users/{id}'}]}":                                        "write * for any one segment",
		"{upstreams: [{host: xa.test, allow: /a}], " + ownCA + "}":                                   "upstreams[0].host: clients will refuse",
		"{upstreams: [{host: '*.a.test', allow: /a}, {host: b.test}], " + ownCA + "}":                "",
	} {
		bootstrap, err := config.Read(config.Source{YAML: text})
		if err != nil {
			t.Fatal(err)
		}
		if got := strings.Join(bootstrap.Warnings(), "\n"); !strings.Contains(got, want) || want == "" && got != "" {
			t.Errorf("%s\ngot  %s\nwant %s", text, got, want)
		}
	}
}

func TestAShortFileListensOnLoopbackAloneByDefault(t *testing.T) {
	bootstrap, err := config.Read(config.Source{YAML: "upstreams: [{host: a.test, local_port: 81}]"})
	if err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, listener := range bootstrap.Proto().GetStaticResources().GetListeners() {
		address := listener.GetAddress().GetSocketAddress()
		got = append(got, fmt.Sprint(address.GetAddress(), ":", address.GetPortValue()))
	}
	if fmt.Sprint(got) != "[127.0.0.1:3128 127.0.0.1:81]" || bootstrap.Proto().GetAdmin() != nil {
		t.Errorf("listeners = %v, admin = %v", got, bootstrap.Proto().GetAdmin())
	}
}
