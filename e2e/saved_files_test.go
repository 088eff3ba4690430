package e2e

import (
	"crypto/ecdsa"
	"crypto/sha1"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sendling/sendling/internal/textfile/textfiletest"
)

func TestSavedFilesOfEveryKindServeOneRequest(t *testing.T) {
	t.Parallel()
	ca, token := newCA(t, "site"), newSecret()
	leaf := issue(t, ca, "site.test")
	sec1 := must(x509.MarshalECPrivateKey(leaf.TLS.PrivateKey.(*ecdsa.PrivateKey)))(t)
	hash := sha1.Sum([]byte("word"))
	for _, way := range []string{"UTF-16", "a byte order mark", "CR", "trailing spaces"} {
		t.Run(way, func(t *testing.T) {
			t.Parallel()
			path := func(text string) string { return writeFile(t, "key", string(textfiletest.Variants(text)[way])) }
			source := func(text string) string { return fmt.Sprintf("{filename: %q}", path(text)) }
			up := startUpstream(t, nil)
			l := listener{
				tls: fmt.Sprintf("require_client_certificate: true, common_tls_context: {tls_certificates: [{certificate_chain: %s, private_key: %s}], validation_context: {trusted_ca: %s}}",
					source(string(leaf.CertPEM)), source(string(pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: sec1}))), source(string(ca.PEM()))),
				filters: []string{
					extension("users", "filters.http.basic_auth.v3.BasicAuth", "users: "+source("# Staff\nann:{SHA}"+base64.StdEncoding.EncodeToString(hash[:])+"\n")),
					injector("{name: token}", "header: x-token"),
				},
			}
			config := bootstrap{listeners: []listener{l}, clusters: []cluster{up.cluster(h1)}, secrets: []string{staticToken("token", source(token+"\n"))}}
			runtime := fmt.Sprintf("layered_runtime: {layers: [{name: disk, disk_layer: {symlink_root: %q}}]}", filepath.Dir(path("# A note\n42\n")))
			p := startProxy(t, config.String(), "--config-yaml", runtime)
			c := newClient(t, p.address("in"), h1, &tls.Config{RootCAs: ca.Pool(), ServerName: "site.test", Certificates: []tls.Certificate{leaf.TLS}})
			c.get("/", "authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte("ann:word"))).want(t, 200, "ok")
			wantEqual(t, "the token", up.last(t).Header.Get("x-token"), token)
			wantContains(t, "the runtime", strings.Join(strings.Fields(p.admin("/runtime").body), ""), `"final_value":"42"`)
		})
	}
}

func TestSavedTokenInQuotesIsWarnedOf(t *testing.T) {
	t.Parallel()
	files := newEgressFolder(t)
	files.put("token", `"`+newSecret()+"\" \r\n")
	files.serve("secrets: {token: {file: token}}", "upstreams: [{host: api.example.com, bearer: token}]").waitLog("the token has quotes around it")
}

func TestSavedShortFileIsKnownAtAnySize(t *testing.T) {
	t.Parallel()
	text := strings.Repeat("# A note\n", 1<<17) + "upstreams: [{host: api.example.com}]\n"
	answer, status := explained(t, writeFile(t, "egress.yaml", string(textfiletest.Variants(text)["UTF-16"])), "CONNECT", "api.example.com:443")
	wantEqual(t, "status after "+answer, status, 0)
}

func TestExplainNeedsNoKeyOfALogin(t *testing.T) {
	t.Parallel()
	s, absent := newLoginSite(t), fmt.Sprintf("{filename: %q}", filepath.Join(t.TempDir(), "absent"))
	login := func(name, settings string) string {
		return s.route(loginConfig{prefix: "/" + name, secrets: "hmac_secret: {name: hmac}, token_secret: {name: " + name + "}", fields: "auth_type: PRIVATE_KEY_JWT" + settings})
	}
	config := s.complete(
		listener{routes: []string{login("whole", ""), login("parted", ", private_key_jwt_config: {signing_algorithm: ES384}")}},
		bootstrap{secrets: []string{staticToken("whole", absent), "{name: parted, generic_secret: {secrets: {private_key: " + absent + ", key_id: " + absent + "}}}"}})
	answer, _ := explained(t, writeFile(t, "envoy.yaml", config), "GET", "http://app.test/parted/")
	wantContains(t, "the answer", answer, "undecided: GET", "number 2", `filter "login"`)
}
