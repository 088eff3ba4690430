package e2e

import (
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/spiffe/go-spiffe/v2/proto/spiffe/workload"
	"google.golang.org/grpc"

	"github.com/sendling/sendling/internal/devca"
)

func TestMeshStaysJoinedOnShortTokens(t *testing.T) {
	t.Parallel()
	for name, supply := range map[string]func(*testing.T, *mockIstiod) []string{
		"a rotated file": func(t *testing.T, istiod *mockIstiod) []string {
			path := filepath.Join(t.TempDir(), "token")
			istiod.rotateToken(path, "web")
			return []string{"AUTH_TOKEN=" + path}
		},
		"TOKEN_URL": func(t *testing.T, istiod *mockIstiod) []string {
			return []string{"TOKEN_URL=" + startUpstream(t, istiod.serveTokens("web")).URL, "TOKEN_HEADER_METADATA_FLAVOR=Test"}
		},
		"TOKEN_URL at the token server, after a spent file": func(t *testing.T, istiod *mockIstiod) []string {
			path := filepath.Join(t.TempDir(), "token")
			istiod.rotateToken(path, "web")
			key := newCallerKey(t, "k")
			daemon := newTokenDaemon(t, "keys", key.set(t)).start("http: [{listen: '127.0.0.1:0'}]", "secrets: {istio: {file: '"+path+"'}}",
				"jwt_providers: {vm: {keys: {file: keys}, audiences: [sds]}}", "grants: [{to: {jwt: {provider: vm, subject: '**'}}, secrets: [istio]}]")
			return []string{
				"TOKEN_URL=http://" + daemon.port("http") + "/v1/token/istio", "TOKEN_HEADER_METADATA_FLAVOR=Sendling",
				"TOKEN_HEADER_AUTHORIZATION=Bearer " + key.sign(t, "", nil),
				"AUTH_TOKEN=" + writeFile(t, "spent", istiod.token("web", "istio-ca", -time.Hour)),
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			istiod := startMockIstiod(t, nil)
			istiod.tokensOnly.Store(true)
			istiod.put(meshWorkload("web", "127.0.8.1"))
			p := launchMesh(t, istiod.environment("web", append(supply(t, istiod), "SECRET_TTL=3s")...))
			p.waitReady()
			istiod.churnUntil(p, "the certificate is renewed twice", func() bool { return istiod.issued.Load() >= 3 })

			// An expired certificate would fail the handshake, whatever the token.
			istiod.caDown.Store(true)
			expired := time.Now().Add(3*time.Second + credentialFlightTime)
			istiod.churnUntil(p, "the certificate has expired", func() bool { return time.Now().After(expired) })
			istiod.dropAndUpdate(p)
			before := istiod.issued.Load()
			istiod.caDown.Store(false)
			istiod.churnUntil(p, "there is a new certificate", func() bool { return istiod.issued.Load() > before })
		})
	}
}

func TestMeshOutlivesItsBootstrapToken(t *testing.T) {
	t.Parallel()
	istiod, token, state := startMockIstiod(t, nil), filepath.Join(t.TempDir(), "token"), filepath.Join(t.TempDir(), "state")
	istiod.put(meshWorkload("web", "127.0.8.1"))
	environment := istiod.environment("web", "AUTH_TOKEN="+token, "SECRET_TTL=8s")
	p := launchMesh(t, append(environment, "SENDLING_STATE_DIR="+state))
	swapFile(t, token, istiod.token("web", "istio-ca", 2*time.Second))
	p.waitReady()
	istiod.churnUntil(p, "the certificate is renewed twice", func() bool { return strings.Count(p.stderr.String(), "certificate issued") >= 3 })
	p.waitLog("certificate issued", "the issued certificate")
	p.stopAndInspect()
	wantEqual(t, "the state's mode", must(os.Stat(filepath.Join(state, "identity.json")))(t).Mode().Perm(), 0o600)

	before := istiod.issued.Load()
	p = launchMesh(t, append(environment, "SENDLING_STATE_DIR="+state))
	p.waitReady()
	istiod.churnUntil(p, "the restored certificate is renewed", func() bool { return istiod.issued.Load() > before })

	forgetful := launchMesh(t, environment)
	forgetful.waitLog("nothing valid is left to show the CA")
	wantEqual(t, "readiness without the state", meshStatusPort(forgetful, "readiness").get("/healthz/ready").status, 500)
}

func TestMeshStatusPortsShowNothingElse(t *testing.T) {
	t.Parallel()
	istiod := startMockIstiod(t, nil)
	istiod.put(meshWorkload("web", "127.0.8.1"))
	istiod.stop()
	p := launchMesh(t, istiod.environment("web", "AUTH_TOKEN="+istiod.token("web", "istio-ca", time.Hour)))
	readiness, metrics := meshStatusPort(p, "readiness"), meshStatusPort(p, "metrics")
	early := readiness.get("/healthz/ready")
	wantEqual(t, "status before the mesh has come", early.status, 500)
	wantContains(t, "what is pending", early.body, "pending: ", "identity", "workloads and services")
	wantNoSecret(t, "what is pending", early.body)
	istiod.start()
	p.waitReady()
	readiness.get("/healthz/ready").want(t, 200, "ready\n")
	for _, path := range []string{"/metrics", "/stats/prometheus", "/metrics?format=json"} {
		wantContains(t, path, metrics.get(path).body, "envoy_server_live")
	}
	for _, c := range []*client{readiness, metrics} {
		for _, path := range []string{"/", "/config_dump", "/mesh", "/stats", "/certs", "/quitquitquit"} {
			wantEqual(t, "GET "+path, c.get(path).status, 404)
			wantEqual(t, "POST "+path, c.do(c.request(http.MethodPost, path, nil)).status, 404)
		}
	}
	wantEqual(t, "metrics at the readiness port", readiness.get("/metrics").status, 404)
}

func TestMeshIntroducesItselfAsZtunnelDoes(t *testing.T) {
	t.Parallel()
	istiod, forXDS, forCA := startMockIstiod(t, nil), newSecret(), newSecret()
	istiod.put(meshWorkload("web", "127.0.8.1"))
	environment := onFreeMeshPorts(istiod.environment("web", "AUTH_TOKEN="+istiod.token("web", "istio-ca", time.Hour), "CA_ROOT_CA="+string(istiod.ca.PEM()),
		"INSTANCE_IP=127.0.8.1", "ISTIO_META_CLUSTER_ID=east", "ISTIO_META_NOTE=a: \"b\"\n# c", `ISTIO_METAJSON_LABELS={"app": "web"}`,
		"XDS_HEADER_X_KEY="+forXDS, "CA_HEADER_X_KEY="+forCA, "XDS_ON_DEMAND=true", "INPOD_UDS=/unused", "SENDLING_STATE_DIRR=x"))
	p := launchMeshCommand(t, meshCommand(t, environment))
	p.waitReady()
	p.waitLog("INPOD_UDS", "no effect")
	p.waitLog("did you mean SENDLING_STATE_DIR?")
	node := istiod.streams()[0]
	wantEqual(t, "the node's id", node.GetId(), "ztunnel~127.0.8.1~web.shop~shop.svc.cluster.local")
	wantEqual(t, "the node's metadata", fmt.Sprint(node.GetMetadata().AsMap()),
		"map[CLUSTER_ID:east INSTANCE_IPS:127.0.8.1 LABELS:map[app:web] NAME:web NAMESPACE:shop NODE_NAME: NOTE:a: \"b\"\n# c]")
	for _, header := range [][2]string{{"clusterid", "east"}, {"x_key", forXDS}, {"x_key", forCA}} {
		wantEqual(t, "a call had "+header[0], istiod.wasShown(header[0], header[1]), true)
	}
	wantEqual(t, "a call had the default cluster", istiod.wasShown("clusterid", "Kubernetes"), false)

	printed := string(must(meshCommand(t, environment, "--print-bootstrap").Output())(t))
	wantNoSecret(t, "the bootstrap", printed)
	wantContains(t, "the bootstrap", printed, "{env: AUTH_TOKEN}")
	plain := meshCommand(t, environment)
	plain.Args = []string{plain.Path, "-c", writeFile(t, "mesh.yaml", printed)}
	launchMeshCommand(t, plain).waitReady()
}

func TestMeshVerifiesItsControlPlane(t *testing.T) {
	t.Parallel()
	istiod := startMockIstiod(t, nil)
	istiod.put(meshWorkload("web", "127.0.8.1"))
	token, roots := "AUTH_TOKEN="+istiod.token("web", "istio-ca", time.Hour), writeFile(t, "roots.pem", string(newCA(t, "old").PEM()))
	misnamed := launchMesh(t, istiod.environment("web", token, "ALT_XDS_HOSTNAME=other.test"))
	p := launchMesh(t, istiod.environment("web", token, "XDS_ROOT_CA="+roots))
	for _, refusing := range []*proxy{misnamed, p} {
		refusing.waitLog("TLS handshake failed", "cluster=istiod", "refused_by=sendling")
	}
	wantEqual(t, "streams", len(istiod.streams()), 0)
	swapFile(t, roots, string(istiod.ca.PEM()))
	p.waitReady()

	launchMesh(t, istiod.environment("api", token)).waitLog("use a token of that service account")
}

func TestMeshTakesItsCertificateFromElsewhereAndDrains(t *testing.T) {
	t.Parallel()
	istiod, sds, echo := startMockIstiod(t, nil), startSDS(t), startTrafficEcho(t, "127.0.0.1")
	istiod.put(meshWorkload("web", "127.0.8.1"), meshWorkload("api", "127.0.0.1"))
	sds.pushCertificate("default", issue(t, istiod.ca, "api", meshIdentity("api")))
	sds.pushBundle("ROOTCA", istiod.ca)
	api := launchMesh(t, istiod.environment("api", "SENDLING_SDS_SOCKET="+sds.socket))
	api.waitReady()
	_, port, _ := net.SplitHostPort(api.address("hbone"))
	leaf := issue(t, istiod.ca, "web", meshIdentity("web"))
	web := launchMesh(t, istiod.environment("web", "SENDLING_HBONE_PEER_PORT="+port, "CONNECTION_TERMINATION_DEADLINE=6s", "SENDLING_ROOTS_FILE="+istiod.roots,
		"SENDLING_CERT_FILE="+writeFile(t, "cert.pem", string(leaf.CertPEM)), "SENDLING_KEY_FILE="+writeFile(t, "key.pem", string(leaf.KeyPEM))))
	web.waitReady()
	conn := wantTrafficEcho(web, echo.String())
	waitTrafficMetric(api, 1, "istio_tcp_connections_opened_total", "source_principal="+meshIdentity("web"))
	wantContains(t, "the metrics port", meshStatusPort(web, "metrics").get("/metrics").body, "istio_tcp_connections_opened_total{")
	wantEqual(t, "certificates from Istio's CA", istiod.issued.Load(), 0)

	readiness, signalled := meshStatusPort(web, "readiness"), time.Now()
	_ = web.cmd.Process.Signal(syscall.SIGTERM)
	eventually(t, "readiness tells of the drain", func() bool { return strings.Contains(readiness.get("/healthz/ready").body, "DRAINING") })
	wantEqual(t, "an open connection echoes", hboneSocketEchoes(conn), true)
	wantTrafficCut(t, conn)
	if took := time.Since(signalled); took < 6*time.Second {
		t.Errorf("the connection was cut after %v, before the deadline", took)
	}
	receive(t, "the proxy's exit", web.exited)
}

func TestMeshTakesItsCertificateFromAWorkloadAPI(t *testing.T) {
	t.Parallel()
	istiod, socket, server, echo := startMockIstiod(t, nil), socketPath(t), grpc.NewServer(), startTrafficEcho(t, "127.0.0.1")
	self := meshWorkload("web", "127.0.0.1")
	self.TrustDomain = "prod"
	istiod.put(self)
	const id = "spiffe://prod/ns/shop/sa/web"
	root, _ := pem.Decode(istiod.ca.PEM())
	leaf := must(istiod.ca.Issue(devca.Subject{URIs: []string{id}}))(t)
	agent := &spiffeAgent{root: root.Bytes, svids: make(chan *workload.X509SVID, 1)}
	agent.svids <- &workload.X509SVID{
		SpiffeId: id, Bundle: root.Bytes, X509Svid: leaf.TLS.Certificate[0], X509SvidKey: must(x509.MarshalPKCS8PrivateKey(leaf.TLS.PrivateKey))(t),
	}
	workload.RegisterSpiffeWorkloadAPIServer(server, agent)
	serveGRPC(server, must(net.Listen("unix", socket))(t))
	t.Cleanup(server.Stop)
	address := reservedAddress(t)
	_, port, _ := net.SplitHostPort(address)
	p := launchMesh(t, istiod.environment("web", "SENDLING_SPIFFE_SOCKET="+socket, "SENDLING_HBONE_PEER_PORT="+port), "--hbone-address", address)
	p.waitReady()
	wantTrafficEcho(p, echo.String())
	waitTrafficMetric(p, 1, "istio_tcp_connections_opened_total", "reporter=destination", "source_principal="+id)
}

func TestMeshAsksForEachOutsidePeersToken(t *testing.T) {
	t.Parallel()
	istiod, foreign, echo, fixed := startMockIstiod(t, nil), newCA(t, "partner"), startTrafficEcho(t, "127.0.0.1"), newSecret()
	istiod.put(meshWorkload("web", "127.0.8.1"))
	secured := serverTLS(must(foreign.Issue(devca.Subject{URIs: []string{"spiffe://partner/gateway"}}))(t), istiod.ca)
	gateway := startTLSUpstream(t, secured, func(w http.ResponseWriter, r *http.Request) { relayHBONESocket(w, r, echo.String()) })
	entry := func(fields string) string {
		return mapping("peer: '"+gateway.address()+"'", "identities: ['spiffe://partner/gateway']", fields)
	}
	ca := "ca: " + writeFile(t, "partner.pem", string(foreign.PEM()))
	peers := writeFile(t, "peers.yaml", "peers: "+list(
		entry(ca+", destinations: [db.partner.test], audience: partner"),
		entry(ca+", destinations: [127.8.0.0/16], ports: [80], token: {file: "+writeFile(t, "token", fixed)+"}")))
	forPartner := istiod.token("web", "partner", time.Hour)
	tokens := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, map[string]string{"partner": forPartner, "istio-ca": istiod.token("web", "istio-ca", time.Hour)}[r.URL.Query().Get("audience")])
	})
	p := launchMesh(t, istiod.environment("web", "TOKEN_URL="+tokens.URL, "SENDLING_OUTSIDE_PEERS="+peers))
	p.waitReady()
	for target, token := range map[string]string{"db.partner.test:5432": forPartner, "127.8.0.1:80": fixed} {
		waitTrafficStatus(p, target, 200)
		wantTrafficEcho(p, target)
		wantEqual(t, "the token for "+target, gateway.last(t).Header.Get("Authorization"), "Bearer "+token)
	}
}

func TestMeshNamesTheVariableAtFault(t *testing.T) {
	t.Parallel()
	roots, taken := writeFile(t, "roots.pem", string(newCA(t, "mesh").PEM())), startUpstream(t, nil).address()
	peers := func(fields string) string {
		return "SENDLING_OUTSIDE_PEERS=" + writeFile(t, "peers.yaml", "peers: [{destinations: [a.test], peer: 'a.test:1', "+fields+"}]")
	}
	for _, tt := range []struct{ variables, want string }{
		{"PROXY_MODE=shared", "PROXY_MODE: shared mode"},
		{"PROXY_WORKLOAD_INFO=shop/web", "PROXY_WORKLOAD_INFO: no workload"},
		{"XDS_ROOT_CA=/absent", "XDS_ROOT_CA: it names no readable file"},
		{"XDS_ADDRESS=https://a:" + secretMark + "@localhost", "XDS_ADDRESS: this is not a server's address"},
		{"CA_ADDRESS=http://localhost:15010", "CA_ADDRESS: the token would cross"},
		{"SECRET_TTL=soon PACKET_MARK=-1", "PACKET_MARK: this is not a number in range; write one from 0 to 4294967295\nSECRET_TTL: this is not"},
		{"XDS_ON_DEMAND=true SENDLING_DNS_ADDRESS=:0", "XDS_ON_DEMAND: the DNS proxy"},
		{"SENDLING_CONNECT_ADDRESS=0.0.0.0:0", "SENDLING_CONNECT_ADDRESS: this port asks nobody"},
		{"TOKEN_URL=http://tokens.test TOKEN_HEADER_KEY=" + newSecret(), "TOKEN_HEADER_KEY: it may be a secret"},
		{"COMPLIANCE_POLICY=pqc", "COMPLIANCE_POLICY: "},
		{peers("identities: [x], ca: "), "SENDLING_OUTSIDE_PEERS peers[0]: ca is blank"},
		{peers("identities: [x], audiance: y"), "SENDLING_OUTSIDE_PEERS: line 1: field audiance not found"},
		{peers("identities: [x], audience: y"), "SENDLING_OUTSIDE_PEERS peers[0]: audience needs"},
		{"SENDLING_OUTSIDE_PEERS=" + writeFile(t, "peers.yaml", ""), "SENDLING_OUTSIDE_PEERS: the file lists no peers"},
		// These are found in the bootstrap, or when it starts.
		{peers("identities: [x]"), "SENDLING_OUTSIDE_PEERS peers[0]: "},
		{"TOKEN_URL=ftp://localhost", "TOKEN_URL: "},
		{"ALT_CA_HOSTNAME=a/b", "ALT_CA_HOSTNAME: "},
		{"CRL_PATH=/absent", "CRL_PATH: "},
		{"XDS_ADDRESS= LOCAL_XDS=workloads:{", "LOCAL_XDS: "},
		{"SENDLING_HBONE_ADDRESS=" + taken, "SENDLING_HBONE_ADDRESS: "},
		{"SENDLING_METRICS_ADDRESS=" + taken, "SENDLING_METRICS_ADDRESS: "},
	} {
		environment := append(istiodEnvironment(closedAddress(t), roots, "web"), strings.Fields(tt.variables)...)
		var said output
		cmd := meshCommand(t, onFreeMeshPorts(environment), "-l", "off")
		cmd.Stderr = &said
		if err := cmd.Start(); err != nil {
			t.Fatal(err)
		}
		overdue := time.AfterFunc(patience, func() { _ = cmd.Process.Kill() })
		if err := cmd.Wait(); err == nil || !strings.HasPrefix(said.String(), tt.want) {
			t.Errorf("with %s: %v\n%s", tt.variables, err, said.String())
		}
		overdue.Stop()
		wantNoSecret(t, "the error", said.String())
	}
}
