package kubernetes

import (
	"encoding/base64"
	"fmt"
	"net"
	"strings"
	"testing"

	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/source/sourcetest"
)

func TestInAPodNothingNeedsSettingAndItsFilesAreReadAgain(t *testing.T) {
	f := newFixture(t)
	f.Allow(f.user, listAndWatch, "secrets")
	f.putToken("one")
	host, port, _ := net.SplitHostPort(f.cluster.Address)
	f.bench.Env["KUBERNETES_SERVICE_HOST"], f.bench.Env["KUBERNETES_SERVICE_PORT"] = host, port
	write(t, f.bench.Directory, "namespace", f.Name)
	write(t, f.bench.Directory, "token", "stale")
	write(t, f.bench.Directory, "ca.crt", must(devca.New("another"))(t).PEM())
	feed := f.bench.Start(t, "kubernetes_secret: {name: billing, key: token}")
	awaitFailure(t, feed, nil, "unknown authority")
	write(t, f.bench.Directory, "ca.crt", f.cluster.CA.PEM())
	awaitFailure(t, feed, nil, "401")
	write(t, f.bench.Directory, "token", f.Token("reader"))
	awaitText(t, feed, "one")

	// The Pod's token does not go to a URL.
	f.api = fmt.Sprintf("api: {url: %q, connection: {ca: {file: ca.crt}}}", f.cluster.URL)
	wantError(t, sourcetest.Lack(t, f.run("kubernetes_secret", "name: billing, key: token")), "system:anonymous")
}

func kubeconfigOf(cluster, user, namespace string) string {
	return fmt.Sprintf(`current-context: unusable
contexts:
  - {name: unusable, context: {cluster: c, user: plugin}}
  - {name: chosen, context: {cluster: c, user: u, namespace: %q}}
clusters: [{name: c, cluster: {%s}}]
users: [{name: plugin, user: {exec: {command: login}}}, {name: u, user: {%s}}]
`, namespace, cluster, user)
}

func TestEveryCredentialOfAKubeconfig(t *testing.T) {
	f := newFixture(t)
	f.Allow(f.user, listAndWatch, "secrets")
	f.putToken("one")
	leaf, folder := must(f.cluster.CA.Issue(devca.Subject{CommonName: f.user}))(t), t.TempDir()
	write(t, folder, "ca.pem", f.cluster.CA.PEM())
	write(t, folder, "cert.pem", leaf.CertPEM)
	write(t, folder, "key.pem", leaf.KeyPEM)
	write(t, folder, "token", f.Token("reader")+"\n")
	cluster := fmt.Sprintf("server: %q, certificate-authority: ca.pem, tls-server-name: kubernetes.default.svc", f.cluster.URL)
	for i, user := range []string{
		"token: " + f.Token("reader") + ", as-user-extra: {}, exec: null",
		"token: stale, tokenFile: token",
		"client-certificate: cert.pem, client-key: key.pem",
		fmt.Sprintf("client-certificate-data: %s, client-key-data: %s", base64.StdEncoding.EncodeToString(leaf.CertPEM), base64.StdEncoding.EncodeToString(leaf.KeyPEM)),
	} {
		write(t, folder, fmt.Sprint(i), kubeconfigOf(cluster, user, f.Name))
		f.api = fmt.Sprintf(`api: {kubeconfig: "%s/%d", context: chosen}`, folder, i)
		awaitText(t, f.run("kubernetes_secret", "name: billing, key: token"), "one")
	}
}

func TestAKubeconfigMayComeLateAndChange(t *testing.T) {
	f := newFixture(t)
	other := f.cluster.Namespace(t)
	f.putToken("one")
	other.PutSecret("billing", map[string][]byte{"token": []byte("two")})
	f.api = "api: {kubeconfig: config, context: chosen}"
	feed := f.run("kubernetes_secret", "name: billing, key: token")
	wantError(t, sourcetest.Lack(t, feed), "no such file")
	write(t, f.bench.Directory, "ca.pem", f.cluster.CA.PEM())
	cluster, user := fmt.Sprintf("server: %q, certificate-authority: ca.pem", f.cluster.URL), "token: "+f.cluster.AdminToken
	write(t, f.bench.Directory, "config", kubeconfigOf(cluster, user, f.Name))
	value := awaitText(t, feed, "one")
	write(t, f.bench.Directory, "config", "{")
	awaitFailure(t, feed, value, "not a valid kubeconfig")
	write(t, f.bench.Directory, "config", kubeconfigOf(cluster, user, other.Name))
	awaitText(t, feed, "two")
}

func TestKubeconfigMistakesAreNamed(t *testing.T) {
	const server = `server: "https://127.0.0.1:1"`
	for want, file := range map[string]string{
		`"exec" is not supported`:               kubeconfigOf(server, "exec: {command: login}", ""),
		`"auth-provider" is not supported`:      kubeconfigOf(server, "auth-provider: {name: oidc}", ""),
		`"as" is not supported`:                 kubeconfigOf(server, "token: hush, as: other", ""),
		`"password" is not supported`:           kubeconfigOf(server, "username: a, password: hush", ""),
		"insecure-skip-tls-verify is not":       kubeconfigOf(server+", insecure-skip-tls-verify: true", "", ""),
		"proxy-url is not":                      kubeconfigOf(server+", proxy-url: x", "", ""),
		"need each other":                       kubeconfigOf(server, "client-key: k", ""),
		"client-key-data is not base64":         kubeconfigOf(server, "client-key-data: hush!", ""),
		"no URL is given":                       kubeconfigOf("", "", ""),
		"in plaintext":                          kubeconfigOf(`server: "http://api.invalid"`, "", ""),
		"not the name of a namespace":           kubeconfigOf(server, "", "a/../b"),
		`no context named "chosen"`:             "kind: Config",
		"it is empty":                           "",
		"not a valid kubeconfig file at line 1": "users: hush",
	} {
		bench := newBench(t)
		write(t, bench.Directory, "config", file)
		_, err := bench.Compile(t, "it: {kubernetes_secret: {name: a, key: b, api: {kubeconfig: config, context: chosen}}}")
		if wantError(t, err, want); strings.Contains(err.Error(), "hush") {
			t.Errorf("a secret is quoted: %v", err)
		}
	}
}

func TestMistakesAreNamed(t *testing.T) {
	const api = `api: {url: "https://127.0.0.1:1"}`
	for yaml, want := range map[string]string{
		`kubernetes_secret: {name: a, key: b}`:                                        "this is not a Pod",
		`kubernetes_secret: {name: a/b/c, key: b, ` + api + `}`:                       "not the name of a Kubernetes object",
		`kubernetes_configmap: {name: a, ` + api + `}`:                                "not the name of a key in a ConfigMap",
		`kubernetes_tls: {name: "configmap://a", ` + api + `}`:                        "configmap://NAMESPACE/NAME",
		`kubernetes_token: {service_account: a, lifetime: 599s, ` + api + `}`:         "less than 10 minutes",
		`kubernetes_token: {service_account: a, audiences: [""], ` + api + `}`:        "an audience is empty",
		`kubernetes_token: {service_account: a, api: {kubeconfig: k, url: u}}`:        "takes the place of",
		`kubernetes_token: {service_account: a, api: {context: c}}`:                   "only a kubeconfig",
		`kubernetes_token: {service_account: a, api: {namespace: A}}`:                 "not the name of a namespace",
		`kubernetes_token: {service_account: a, api: {url: "http://api.invalid"}}`:    "in plaintext",
		`kubernetes_token: {service_account: a, api: {url: "https://127.0.0.1?a=b"}}`: "cannot have a query",
	} {
		_, err := newBench(t).Compile(t, "it: {"+yaml+"}")
		wantError(t, err, want)
	}
}
