package e2e

import (
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/kubetest"
)

const pilotAgentVariable = "SENDLING_TEST_PILOT_AGENT"

// roleWithAndWithoutAgent runs one after the other, as they bind the same ports.
func roleWithAndWithoutAgent(t *testing.T, test func(t *testing.T, withAgent bool)) {
	t.Run("alone", func(t *testing.T) { test(t, false) })
	t.Run("under pilot-agent", func(t *testing.T) {
		if os.Getenv(pilotAgentVariable) == "" {
			t.Skipf("set %s to the path of pilot-agent", pilotAgentVariable)
		}
		test(t, true)
	})
}

func roleWantNothingRejected(p *proxy) {
	p.t.Helper()
	for _, name := range []string{"cluster_manager.cds.update_rejected", "listener_manager.lds.update_rejected"} {
		wantEqual(p.t, name, max(p.stat(name), 0), 0)
	}
}

func rolePutSecret(t *testing.T, cluster *kubetest.Cluster, name string, data map[string][]byte) {
	var fields []string
	for key, value := range data {
		fields = append(fields, key+": "+base64.StdEncoding.EncodeToString(value))
	}
	cluster.Apply(t, fmt.Sprintf("{apiVersion: v1, kind: Secret, metadata: {namespace: egress, name: %s}, data: %s}", name, mapping(fields...)))
}

// roleServiceEntry leads NAME.example.com to an upstream of the test. istiod would take 127.0.0.1 for the gateway itself.
func roleServiceEntry(name string, up *upstream) string {
	return fmt.Sprintf(`
apiVersion: networking.istio.io/v1
kind: ServiceEntry
metadata: {namespace: egress, name: %s}
spec:
  hosts: [%[1]s.example.com]
  location: MESH_EXTERNAL
  resolution: DNS
  ports: [{name: http, number: 80, targetPort: %d, protocol: HTTP}]
  endpoints: [{address: localhost}]`, name, up.Listener.Addr().(*net.TCPAddr).Port)
}

func roleRoute(name string, up *upstream) string {
	return roleServiceEntry(name, up) + fmt.Sprintf(`
---
apiVersion: networking.istio.io/v1
kind: VirtualService
metadata: {namespace: egress, name: %s}
spec: {hosts: [%[1]s.example.com], gateways: [gateway], http: [{route: [{destination: {host: %[1]s.example.com}}]}]}`, name)
}

// roleGateway is the gateway of deploy/istio, with its upstream api.example.com.
type roleGateway struct {
	*rolePod
	proxy *proxy
	front *client
	api   *upstream
	// clients signs the client certificate, and is the Secret's own ca.crt.
	clients *devca.CA
	// served is the upstream's certificate.
	served atomic.Pointer[devca.Leaf]
}

const roleAPIHost = "api.example.com"

func (g *roleGateway) putClientCertificate(name string) {
	leaf := issue(g.t, g.clients, name)
	rolePutSecret(g.t, g.cluster, "api-client", map[string][]byte{"tls.crt": leaf.CertPEM, "tls.key": leaf.KeyPEM, "ca.crt": g.clients.PEM()})
}

func (g *roleGateway) putCA(bundle string) {
	g.cluster.Apply(g.t, fmt.Sprintf("{apiVersion: v1, kind: ConfigMap, metadata: {namespace: egress, name: api-ca}, data: {ca.crt: %q}}", bundle))
}

// rotations counts those of the secret whose name starts so.
func (g *roleGateway) rotations(name string) int {
	return roleCountLines(g.proxy.stderr.String(), "secret rotated", name)
}

func (g *roleGateway) rotateCA(bundle string) {
	before := g.rotations("configmap://")
	g.putCA(bundle)
	eventually(g.t, "the CA has rotated", func() bool { return g.rotations("configmap://") > before })
}

func (g *roleGateway) clientSeen() string {
	return g.api.last(g.t).TLS.PeerCertificates[0].Subject.CommonName
}

func TestGatewayWithARealIstiod(t *testing.T) {
	needRealIstiod(t)
	inOwnNetwork(t, func(t *testing.T) {
		const ip = "10.2.0.10"
		must(exec.Command(must(networkTool("ip"))(t), "address", "add", ip+"/32", "dev", "lo").Output())(t)
		cluster := startIstioCluster(t)
		startRealIstiod(t, cluster)
		roleWithAndWithoutAgent(t, func(t *testing.T, withAgent bool) {
			g := &roleGateway{rolePod: newRolePod(t, cluster, "egress", "gateway", ip), clients: newCA(t, "clients")}
			firstCA := newCA(t, "first")
			g.served.Store(issue(t, firstCA, roleAPIHost))
			// Each request has a handshake of its own, and so shows the certificate and the CA of that moment.
			g.api = startTLSUpstream(t, &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
				config := serverTLS(g.served.Load(), g.clients)
				config.SessionTicketsDisabled = true
				return config, nil
			}}, func(w http.ResponseWriter, r *http.Request) {
				w.Header().Set("Connection", "close")
				_, _ = io.WriteString(w, "ok")
				if r.URL.Path == "/echo" {
					_, _ = io.WriteString(w, r.Header.Get("Authorization"))
				}
			})
			held := startRoleHeldUpstream(t)
			g.apply("gateway.yaml", "api.yaml", "separate-ca.yaml", "token.yaml")
			g.patch("token-server.patch.yaml")
			cluster.Apply(t, roleServiceEntry("api", g.api)+"\n---"+roleRoute("other", held.upstream))
			g.putClientCertificate("client-1")
			g.putCA(string(firstCA.PEM()))
			token := newSecret()
			rolePutSecret(t, cluster, "api-token", map[string][]byte{"token": []byte(token)})
			g.schedule("http", 8000)
			g.run("token-server")
			g.proxy, g.front = g.startProxy(withAgent), newClient(t, ip+":8000", h1, nil)
			for _, host := range []string{roleAPIHost, "other.example.com"} {
				eventually(t, "the gateway reaches "+host, func() bool {
					got, err := g.front.try(g.front.request(http.MethodGet, "/", nil, "Host", host))
					return err == nil && got.status == http.StatusOK
				})
			}
			wantEqual(t, "the client certificate", g.clientSeen(), "client-1")

			g.checkToken(token, held.upstream)
			g.checkRotations(firstCA)
			g.wantMetric("istio_requests_total{", `destination_service="api.example.com"`, `response_code="200"`, `source_workload="gateway"`)
			g.checkMissingSecret(held.upstream)
			roleWantNothingRejected(g.proxy)

			held.startDrain(g.proxy, g.front, g.isReady, "Host", "other.example.com")
			receive(t, "the gateway exits", g.proxy.exited)
			t.Log("after SIGTERM it failed readiness, still took a connection, finished a request and exited")
		})
	})
}

func (g *roleGateway) checkToken(token string, other *upstream) {
	t := g.t
	g.front.get("/echo", "Host", roleAPIHost).want(t, http.StatusOK, "okBearer "+strings.Repeat("x", len(token)))
	wantEqual(t, "the token", g.api.last(t).Header.Get("Authorization"), "Bearer "+token)
	wantEqual(t, "another upstream's token", other.last(t).Header.Get("Authorization"), "")
	token = newSecret()
	rolePutSecret(t, g.cluster, "api-token", map[string][]byte{"token": []byte(token)})
	g.mount("token-server")
	eventually(t, "the token has rotated", func() bool {
		g.front.get("/", "Host", roleAPIHost).want(t, http.StatusOK, "ok")
		return g.api.last(t).Header.Get("Authorization") == "Bearer "+token
	})
}

func (g *roleGateway) checkRotations(firstCA *devca.CA) {
	t := g.t
	traffic := startLoad(t, []*client{g.front, g.front}, []string{"/"}, "Host", roleAPIHost)
	traffic.await(t, 200)
	caRotations := g.rotations("configmap://")
	g.putClientCertificate("client-2")
	eventually(t, "the upstream sees the new client certificate", func() bool { return g.clientSeen() == "client-2" })
	traffic.await(t, 200)
	wantEqual(t, "rotations of the CA", g.rotations("configmap://"), caRotations)
	duringCertificate, certificateRotations := traffic.sent.Load(), g.rotations("kubernetes://")

	secondCA := newCA(t, "second")
	g.rotateCA(string(firstCA.PEM()) + string(secondCA.PEM()))
	g.served.Store(issue(t, secondCA, roleAPIHost))
	traffic.await(t, 200)
	g.rotateCA(string(secondCA.PEM()))
	traffic.await(t, 200)
	traffic.stop()
	wantEqual(t, "rotations of the certificate", g.rotations("kubernetes://"), certificateRotations)
	wantEqual(t, "the client certificate", g.clientSeen(), "client-2")
	t.Logf("%d requests while the certificate rotated, and %d while the CA did", duringCertificate, traffic.sent.Load()-duringCertificate)

	reached := len(g.api.seen())
	for server, leaf := range map[string]*devca.Leaf{
		"signed by the Secret's own ca.crt": issue(t, g.clients, roleAPIHost),
		"signed by the CA that was removed": issue(t, firstCA, roleAPIHost),
		"of another name":                   issue(t, secondCA, "other.example.com"),
	} {
		g.served.Store(leaf)
		got := g.front.get("/", "Host", roleAPIHost)
		wantEqual(t, "the status from a server "+server, got.status, http.StatusServiceUnavailable)
		t.Logf("a server %s: %d %s", server, got.status, got.body)
	}
	wantEqual(t, "requests that reached the upstream", len(g.api.seen()), reached)
	g.served.Store(issue(t, secondCA, roleAPIHost))
	g.front.get("/", "Host", roleAPIHost).want(t, http.StatusOK, "ok")
}

func (g *roleGateway) checkMissingSecret(up *upstream) {
	t := g.t
	g.cluster.Apply(t, `
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata: {namespace: egress, name: lost}
spec: {host: lost.example.com, trafficPolicy: {tls: {mode: MUTUAL, credentialName: absent}}}
---`+roleRoute("lost", up))
	defer func() {
		for _, kind := range []string{"VirtualService", "ServiceEntry", "DestinationRule"} {
			g.cluster.Delete(t, kubetest.Ref{APIVersion: "networking.istio.io/v1", Kind: kind, Namespace: "egress", Name: "lost"})
		}
	}()
	diagnosis := []string{"kubernetes://absent", "outbound|80||lost.example.com", "CLUSTER_ID"}
	t.Log(strings.TrimSpace(g.proxy.stderr.waitLine(t, diagnosis...)))
	eventually(t, "the admin port has the diagnosis", func() bool { return roleCountLines(g.proxy.admin("/ready/waiting").body, diagnosis...) > 0 })
	g.front.get("/", "Host", roleAPIHost).want(t, http.StatusOK, "ok")
}

// Both callers and the workload behind the waypoint are `sendling mesh`.
func TestWaypointWithARealIstiod(t *testing.T) {
	needRealIstiod(t)
	inOwnNetwork(t, func(t *testing.T) {
		const waypointIP, apiIP = "10.3.0.1", "10.3.0.2"
		// The workload has a host of its own, as a waypoint binds port 15008 of every address.
		home, apiHost := &netHost{t: t, namespace: must(openThreadNetwork())(t)}, newNetHost(t)
		home.join([]string{waypointIP + "/24"}, apiHost, []string{apiIP + "/24"})
		server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.Method, " via ", r.Header.Get("x-via")) })}
		socket := apiHost.listen(apiIP + ":8000")
		go func() { _ = server.Serve(socket) }()
		t.Cleanup(func() { _ = server.Close() })

		cluster := startIstioCluster(t)
		cluster.Apply(t, string(must(os.ReadFile(istioSourceFile("tests/integration/pilot/testdata/gateway-api-crd.yaml")))(t)))
		startRealIstiod(t, cluster)
		first := newRolePod(t, cluster, meshNamespace, "waypoint", waypointIP)
		first.apply("waypoint.yaml")
		first.schedule("mesh", 15008)
		applyMeshedVM(t, cluster, "api", apiIP)
		applyMeshedVM(t, cluster, "web", "10.2.0.5")
		applyMeshedVM(t, cluster, "stranger", "10.2.0.6")
		cluster.Apply(t, `
apiVersion: v1
kind: Service
metadata: {namespace: shop, name: api, labels: {istio.io/use-waypoint: waypoint}}
spec: {clusterIP: 10.96.1.1, selector: {app: api}, ports: [{name: http, port: 80, targetPort: 8000}]}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {namespace: shop, name: api}
spec:
  parentRefs: [{group: "", kind: Service, name: api}]
  rules:
  - filters: [{type: RequestHeaderModifier, requestHeaderModifier: {set: [{name: x-via, value: waypoint}]}}]
    backendRefs: [{name: api, port: 80}]
---
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {namespace: shop, name: api}
spec:
  targetRefs: [{group: "", kind: Service, name: api}]
  rules: [{from: [{source: {principals: [cluster.local/ns/shop/sa/web]}}], to: [{operation: {methods: [GET]}}]}]`)
		roots := writeFile(t, "root-cert.pem", awaitIstioRoot(t, cluster))
		environment := func(name string, more ...string) []string {
			token := writeFile(t, "token", cluster.Token(t, meshNamespace, name, "istio-ca"))
			return append(append(istiodEnvironment(waypointIP+":15012", roots, name), "AUTH_TOKEN="+token), more...)
		}
		var api *proxy
		admin := make(chan string, 1)
		exposed := apiHost.expose(func() string {
			address := <-admin
			admin <- address
			return address
		})
		apiHost.do(func() { api = launchMesh(t, environment("api", "SENDLING_HBONE_ADDRESS="+apiIP+":15008")) })
		admin <- strings.TrimPrefix(api.adminURL, "http://")
		api.adminURL = "http://" + exposed
		web, stranger := launchMesh(t, environment("web")), launchMesh(t, environment("stranger"))
		for _, p := range []*proxy{api, web, stranger} {
			p.waitReady()
		}

		roleWithAndWithoutAgent(t, func(t *testing.T, withAgent bool) {
			pod := newRolePod(t, cluster, meshNamespace, "waypoint", waypointIP)
			waypoint := pod.startProxy(withAgent)
			call := func(from *proxy, method string) reply {
				conn, status, reason := trafficConnect(from, "10.96.1.1:80")
				defer conn.Close()
				if status != http.StatusOK {
					return reply{status: -status, body: reason}
				}
				return conn.send(method + " / HTTP/1.1\r\nHost: api.shop.svc.cluster.local\r\nContent-Length: 0\r\n\r\n").reply()
			}
			eventually(t, "the callers go by the waypoint, which has the route and the policy", func() bool {
				return call(web, http.MethodGet).body == "GET via waypoint" && call(stranger, http.MethodGet).status == http.StatusForbidden
			})
			const rounds = 20
			for range rounds {
				call(web, http.MethodGet).want(t, http.StatusOK, "GET via waypoint")
				call(web, http.MethodPost).want(t, http.StatusForbidden, "RBAC: access denied")
				call(stranger, http.MethodGet).want(t, http.StatusForbidden, "RBAC: access denied")
			}
			t.Logf("%d requests each: web may GET, web may not POST, and the stranger may not GET", rounds)
			if trafficMetric(api, "istio_tcp_connections_opened_total", "source_principal="+meshIdentity("waypoint")) == 0 {
				t.Error("the workload had no tunnel from the waypoint")
			}
			pod.wantMetric("istio_requests_total{", `reporter="waypoint"`, `source_principal="`+meshIdentity("web")+`"`, `response_code="200"`)
			roleWantNothingRejected(waypoint)

			_ = waypoint.cmd.Process.Signal(syscall.SIGTERM)
			eventually(t, "readiness fails", func() bool { return !pod.isReady() })
			call(web, http.MethodGet).want(t, http.StatusOK, "GET via waypoint")
			receive(t, "the waypoint exits", waypoint.exited)
		})
	})
}
