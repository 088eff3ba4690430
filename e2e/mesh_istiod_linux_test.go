package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/sendling/sendling/internal/kubetest"
)

const (
	istiodVariable, istioSourceVariable = "SENDLING_TEST_ISTIOD", "SENDLING_TEST_ISTIO_SOURCE"
	realIstiodAddress                   = "127.0.0.1:15012"
)

func needRealIstiod(t *testing.T) {
	if os.Getenv(istiodVariable) == "" {
		t.Skipf("set %s to the path of pilot-discovery, and %s to that of Istio's source tree", istiodVariable, istioSourceVariable)
	}
	if os.Getenv(istioSourceVariable) == "" {
		t.Fatalf("set %s to the path of Istio's source tree", istioSourceVariable)
	}
}

func istioSourceFile(name string) string { return filepath.Join(os.Getenv(istioSourceVariable), name) }

// startIstioCluster returns one with Istio's resource types and namespace.
func startIstioCluster(t *testing.T) *kubetest.Cluster {
	cluster := kubetest.Shared(t)
	cluster.Apply(t, string(must(os.ReadFile(istioSourceFile("manifests/charts/base/files/crd-all.gen.yaml")))(t)))
	cluster.Apply(t, "{apiVersion: v1, kind: Namespace, metadata: {name: istio-system}}")
	return cluster
}

func awaitIstioRoot(t *testing.T, cluster *kubetest.Cluster) string {
	var published []byte
	eventually(t, "istiod publishes its root", func() (found bool) {
		published, found = cluster.Get(t, kubetest.Ref{APIVersion: "v1", Kind: "ConfigMap", Namespace: meshNamespace, Name: "istio-ca-root-cert"})
		return found
	})
	return readIstiodKubeReply(t, published).Data["root-cert.pem"]
}

// startRealIstiod needs a network namespace, since its ports are fixed.
func startRealIstiod(t *testing.T, cluster *kubetest.Cluster) (stop func()) {
	cmd := exec.Command(os.Getenv(istiodVariable), "discovery", "--kubeconfig", cluster.Kubeconfig(t, cluster.AdminToken, ""),
		"--meshConfig", writeFile(t, "mesh.yaml", "{trustDomain: cluster.local, rootNamespace: istio-system, defaultProviders: {metrics: [prometheus]}}"),
		"--httpAddr", "127.0.0.1:8080", "--httpsAddr", "127.0.0.1:15017", "--grpcAddr", "127.0.0.1:15010",
		"--secureGRPCAddr", ":15012", "--monitoringAddr", "127.0.0.1:15014", "--ctrlz_port", "0")
	var log output
	cmd.Dir, cmd.Stdout, cmd.Stderr = t.TempDir(), &log, &log
	// Without CLOUD_PLATFORM it would look for metadata servers.
	cmd.Env = []string{"CLOUD_PLATFORM=none", "POD_NAME=istiod-0", "POD_NAMESPACE=istio-system", "PILOT_ENABLE_AMBIENT=true"}
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	stop = sync.OnceFunc(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	t.Cleanup(func() {
		if stop(); t.Failed() {
			t.Logf("istiod's log:\n%s", log.String())
		}
	})
	eventually(t, "istiod is ready", func() bool {
		resp, err := (&http.Client{Transport: &http.Transport{DisableKeepAlives: true}}).Get("http://127.0.0.1:8080/ready")
		return err == nil && resp.Body.Close() == nil && resp.StatusCode == http.StatusOK
	})
	return stop
}

// istiodKubeReply has the fields that the test reads of a ConfigMap, a TokenRequest and a TokenReview.
type istiodKubeReply struct {
	Data   map[string]string
	Status struct {
		Token         string
		Authenticated bool
	}
}

func readIstiodKubeReply(t *testing.T, data []byte) (reply istiodKubeReply) {
	if err := json.Unmarshal(data, &reply); err != nil {
		t.Fatal(err)
	}
	return reply
}

func applyMeshedVM(t *testing.T, cluster *kubetest.Cluster, name, ip string) {
	cluster.Apply(t, fmt.Sprintf(`
{apiVersion: v1, kind: ServiceAccount, metadata: {namespace: shop, name: %s}}
---
apiVersion: networking.istio.io/v1
kind: WorkloadEntry
metadata: {namespace: shop, name: %[1]s, labels: {app: %[1]s}, annotations: {ambient.istio.io/redirection: enabled}}
spec: {address: %s, serviceAccount: %[1]s, labels: {app: %[1]s}}`, name, ip))
}

// The workload web has one bootstrap token, and api has TOKEN_URL alone.
func TestMeshWithARealIstiod(t *testing.T) {
	needRealIstiod(t)
	inOwnNetwork(t, func(t *testing.T) {
		const webIP, apiIP = "10.2.0.5", "10.2.0.6"
		for _, ip := range []string{webIP, apiIP} {
			must(exec.Command(must(networkTool("ip"))(t), "address", "add", ip+"/32", "dev", "lo").Output())(t)
		}
		cluster, echo := startIstioCluster(t), startTrafficEcho(t, apiIP)
		cluster.Apply(t, fmt.Sprintf(`
{apiVersion: v1, kind: Namespace, metadata: {name: shop}}
---
{apiVersion: v1, kind: Secret, metadata: {namespace: shop, name: bootstrap}}
---
apiVersion: networking.istio.io/v1
kind: ServiceEntry
metadata: {namespace: shop, name: api}
spec:
  hosts: [api.shop.test]
  addresses: [10.97.0.1]
  location: MESH_INTERNAL
  resolution: STATIC
  ports: [{name: tcp, protocol: TCP, number: 80, targetPort: %d}]
  workloadSelector: {labels: {app: api}}`, echo.Port()))
		applyMeshedVM(t, cluster, "web", webIP)
		applyMeshedVM(t, cluster, "api", apiIP)
		stopIstiod := startRealIstiod(t, cluster)
		roots := writeFile(t, "root-cert.pem", awaitIstioRoot(t, cluster))

		bootstrap := readIstiodKubeReply(t, cluster.Do(t, http.MethodPost, "/api/v1/namespaces/shop/serviceaccounts/web/token", "",
			`{"spec": {"audiences": ["istio-ca"], "boundObjectRef": {"apiVersion": "v1", "kind": "Secret", "name": "bootstrap"}}}`)).Status.Token
		tokens := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprint(w, cluster.Token(t, "shop", "api", r.URL.Query().Get("audience")))
		})
		join := func(name, ip string, more ...string) *proxy {
			environment := append(istiodEnvironment(realIstiodAddress, roots, name), "INSTANCE_IP="+ip, "SENDLING_HBONE_ADDRESS="+ip+":15008", "SECRET_TTL=40s")
			p := launchMesh(t, append(environment, more...))
			p.waitReady()
			return p
		}
		fromBootstrap := []string{"AUTH_TOKEN=" + writeFile(t, "token", bootstrap), "SENDLING_STATE_DIR=" + t.TempDir()}
		web, api := join("web", webIP, fromBootstrap...), join("api", apiIP, "TOKEN_URL="+tokens.URL, "SENDLING_XDS_CLIENT_CERTIFICATE=false")
		open := wantTrafficEcho(web, "api.shop.test:80")
		wantTrafficEcho(web, "10.97.0.1:80")
		waitTrafficMetric(api, 2, "istio_tcp_connections_opened_total", "source_principal="+meshIdentity("web"))
		t.Log("both joined, and web reaches api by name and by address")

		cluster.Delete(t, kubetest.Ref{APIVersion: "v1", Kind: "Secret", Namespace: "shop", Name: "bootstrap"})
		eventually(t, "the bootstrap token is void", func() bool {
			review := fmt.Sprintf(`{"spec": {"token": %q, "audiences": ["istio-ca"]}}`, bootstrap)
			return !readIstiodKubeReply(t, cluster.Do(t, http.MethodPost, "/apis/authentication.k8s.io/v1/tokenreviews", "", review)).Status.Authenticated
		})
		stopIstiod()
		renewals := func(p *proxy) int { return strings.Count(p.stderr.String(), "certificate issued") }
		webRenewals, apiRenewals := renewals(web), renewals(api)
		startRealIstiod(t, cluster)
		applyMeshedVM(t, cluster, "after-restart", "10.2.0.7")
		waitMeshShows(web, "after-restart")
		waitMeshShows(api, "after-restart")
		eventually(t, "both renew", func() bool { return renewals(web) > webRenewals && renewals(api) > apiRenewals })
		t.Log(strings.TrimSpace(web.stderr.waitLine(t, "certificate issued", "the issued certificate")))
		wantEqual(t, "api renewed without a token", strings.Contains(api.stderr.String(), `shown="the issued certificate"`), false)
		wantEqual(t, "the first connection echoes", hboneSocketEchoes(open), true)
		t.Log("with the token void and istiod restarted, both got an update and renewed")

		web.stopAndInspect()
		launchMesh(t, append(istiodEnvironment(realIstiodAddress, roots, "web"), fromBootstrap[0])).waitLog("gave no certificate", "Unauthenticated")
		web = join("web", webIP, fromBootstrap...)
		web.waitLog("certificate restored")
		web.waitLog("certificate issued", "the issued certificate")
		open = wantTrafficEcho(web, "api.shop.test:80")
		t.Log("web is refused without its state folder, and rejoins with it")

		cluster.Apply(t, `{apiVersion: security.istio.io/v1, kind: AuthorizationPolicy, metadata: {namespace: shop, name: not-web},
  spec: {action: DENY, rules: [{from: [{source: {principals: [cluster.local/ns/shop/sa/web]}}]}]}}`)
		wantTrafficCut(t, open)
		wantTrafficRefused(web, "api.shop.test:80", http.StatusForbidden)
	})
}
