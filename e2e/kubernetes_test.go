package e2e

import (
	"bytes"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	secretv3 "github.com/envoyproxy/go-control-plane/envoy/service/secret/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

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
	c := p.client(h1)
	c.get("/").want(t, 200, "second")

	k.Delete("ConfigMap", "roots")
	eventually(t, "no server is trusted", func() bool { return c.get("/").status == 503 })
}

// startTokenServer grants both objects to the service account "proxy", and returns the socket.
func (k *kubeMTLS) startTokenServer() (socket string) {
	t, socket := k.t, socketPath(k.t)
	k.cluster.AllowReviews(t, k.reader)
	cmd := sendling(t, "sds", "-l", "trace", "-c", writeFile(t, "sds.yaml", fmt.Sprintf(`
listen: unix://%s
kubernetes: {%s, audiences: [sendling-sds]}
grants:
  - {to: {service_account: %[3]s/proxy}, secrets: ["kubernetes://%[3]s/client", "configmap://%[3]s/roots"]}
`, socket, k.api, k.Name)))
	var said output
	cmd.Stdout, cmd.Stderr = &said, &said
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = cmd.Process.Signal(syscall.SIGTERM)
		if err := cmd.Wait(); err != nil || t.Failed() {
			t.Errorf("the token server ended with %v, and said:\n%s", err, said.String())
		}
		wantNoSecret(t, "the token server's output", said.String())
		// Every JWT starts so.
		if strings.Contains(said.String(), "eyJhbGci") {
			t.Errorf("the token server's output shows a token:\n%s", said.String())
		}
	})
	said.waitLine(t, "listening")
	return socket
}

func TestKubernetesObjectsThroughTheTokenServer(t *testing.T) {
	t.Parallel()
	k := startKubeMTLS(t)
	socket := k.startTokenServer()
	k.Account("proxy")
	token := k.Token("proxy", "sendling-sds")
	k.wantEachToRotateAlone(startProxy(t, bootstrap{
		listeners: []listener{{}},
		secrets:   []string{staticToken("own", fmt.Sprintf("{filename: %q}", writeFile(t, "token", token)))},
		clusters: []cluster{
			k.up(fromSDS(`"kubernetes://client"`), fromSDS(`"configmap://`+k.Name+`/roots"`)),
			{name: "sds", endpoints: []string{socket}, protocol: h2, filters: []string{injector("{name: own}", `header_value_prefix: "Bearer "`)}},
		},
	}.String()))

	conn := must(grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials())))(t)
	defer conn.Close()
	getsKey := func(token string) bool {
		ctx, cancel := context.WithTimeout(metadata.AppendToOutgoingContext(t.Context(), "authorization", "Bearer "+token), patience)
		defer cancel()
		resp, _ := secretv3.NewSecretDiscoveryServiceClient(conn).FetchSecrets(ctx, &discoveryv3.DiscoveryRequest{
			TypeUrl: resource.SecretType, ResourceNames: []string{"kubernetes://client"},
		})
		return bytes.Contains(must(proto.Marshal(resp))(t), []byte("PRIVATE KEY"))
	}
	wantEqual(t, "the granted account gets the key", getsKey(token), true)
	wantEqual(t, "another account gets the key", getsKey(k.Token("reader", "sendling-sds")), false)
	wantEqual(t, "a token for the API server gets the key", getsKey(k.Token("proxy")), false)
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
