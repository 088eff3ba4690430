package e2e

import (
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/kubetest"
)

// kubeMTLS is an upstream that demands a client certificate, with the Secret "client" and the
// ConfigMap "roots" that are needed to call it.
type kubeMTLS struct {
	*kubetest.Namespace
	t        *testing.T
	cluster  *kubetest.Cluster
	upstream *upstream
	clients  *devca.CA
	serving  atomic.Pointer[tls.Config]
	// reader may list and watch those two objects, and api reaches the cluster as that user.
	reader, api string
}

func startKubeMTLS(t *testing.T) *kubeMTLS {
	kube := kubetest.Shared(t)
	k := &kubeMTLS{Namespace: kube.Namespace(t), t: t, cluster: kube, clients: newCA(t, "clients")}
	k.reader = k.Account("reader")
	k.Allow(k.reader, []string{"list", "watch"}, "secrets", "client")
	k.Allow(k.reader, []string{"list", "watch"}, "configmaps", "roots")
	k.api = fmt.Sprintf("api: {kubeconfig: %q}", kube.Kubeconfig(t, k.Token("reader"), k.Name))
	k.putRoots(k.serveUnderNewCA())
	k.putClient("first")
	config := k.serving.Load().Clone()
	config.GetConfigForClient = func(*tls.ClientHelloInfo) (*tls.Config, error) { return k.serving.Load(), nil }
	k.upstream = startTLSUpstream(t, config, func(w http.ResponseWriter, r *http.Request) {
		// Each request then needs a handshake.
		w.Header().Set("Connection", "close")
		_, _ = io.WriteString(w, r.TLS.PeerCertificates[0].Subject.CommonName)
	})
	return k
}

func (k *kubeMTLS) serveUnderNewCA() *devca.CA {
	ca := newCA(k.t, "servers")
	config := serverTLS(issue(k.t, ca, "api.test"), k.clients)
	// A resumed session would not show the new certificate.
	config.SessionTicketsDisabled = true
	k.serving.Store(config)
	return ca
}

func (k *kubeMTLS) putRoots(ca *devca.CA) {
	k.PutConfigMap("roots", map[string]string{"ca.crt": string(ca.PEM())})
}

func (k *kubeMTLS) putClient(name string) {
	leaf := issue(k.t, k.clients, name)
	k.PutSecret("client", map[string][]byte{"tls.crt": leaf.CertPEM, "tls.key": leaf.KeyPEM})
}

// up takes two SdsSecretConfigs.
func (k *kubeMTLS) up(certificate, roots string) cluster {
	return cluster{endpoints: []string{k.upstream.address()}, tls: "sni: api.test, common_tls_context: " + mapping(
		"tls_certificate_sds_secret_configs: "+list(certificate), "validation_context_sds_secret_config: "+roots)}
}

func (k *kubeMTLS) wantEachToRotateAlone(p *proxy) {
	t, c := k.t, p.client(h1)
	c.get("/").want(t, 200, "first")

	k.putClient("second")
	eventually(t, "the new certificate is presented", func() bool {
		got := c.get("/")
		wantEqual(t, "the status during the rotation", got.status, 200)
		return got.body == "second"
	})

	ca := k.serveUnderNewCA()
	wantEqual(t, "the status while the server's CA is unknown", c.get("/").status, 503)
	k.putRoots(ca)
	eventually(t, "the new CA is trusted", func() bool { return c.get("/").status == 200 })
	c.get("/").want(t, 200, "second")
}

func kubeSources(sources ...string) string {
	return "bootstrap_extensions: " + list(mapping("name: sources", "typed_config: "+mapping(
		`"@type": type.googleapis.com/sendling.secrets.v1.Sources`, "secrets: "+mapping(sources...))))
}

func TestKubernetesObjectsAsNamedSources(t *testing.T) {
	t.Parallel()
	k := startKubeMTLS(t)
	p := startProxy(t, bootstrap{
		listeners: []listener{{}},
		clusters:  []cluster{k.up("{name: client}", "{name: roots}")},
		fields: kubeSources(
			fmt.Sprintf(`client: {kubernetes_tls: {name: "kubernetes://client", %s}}`, k.api),
			fmt.Sprintf(`roots: {kubernetes_tls: {name: "configmap://%s/roots", %s}}`, k.Name, k.api)),
	}.String())
	k.wantEachToRotateAlone(p)

	k.PutSecret("client", map[string][]byte{"tls.crt": []byte(newSecret()), "tls.key": []byte(newSecret())})
	p.waitLog("source failed", "source=client", "last_value_usable=true")
	p.client(h1).get("/").want(t, 200, "second")
}

func TestAKubernetesSecretIsInjectedUntilItIsDeleted(t *testing.T) {
	t.Parallel()
	kube, u, token := kubetest.Shared(t), startUpstream(t, nil), newSecret()
	ns := kube.Namespace(t)
	ns.Allow(ns.Account("reader"), []string{"list", "watch"}, "secrets", "billing")
	ns.PutSecret("billing", map[string][]byte{"token": []byte(token)})
	c := startProxy(t, bootstrap{
		listeners: []listener{{filters: []string{injector("{name: billing}")}}},
		clusters:  []cluster{u.cluster(h1)},
		fields: kubeSources(fmt.Sprintf("billing: {kubernetes_secret: {name: billing, key: token, api: {kubeconfig: %q}}}",
			kube.Kubeconfig(t, ns.Token("reader"), ns.Name))),
	}.String()).client(h1)
	c.get("/").want(t, 200, "ok")
	wantEqual(t, "the credential", u.last(t).Header.Get("Authorization"), token)
	ns.Delete("Secret", "billing")
	eventually(t, "requests are refused", func() bool { return c.get("/").status == http.StatusUnauthorized })
}
