package e2e

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"github.com/envoyproxy/go-control-plane/pkg/cache/v3"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sendling/sendling/internal/devca"
)

func roleMount(t *testing.T, path, content string) {
	t.Helper()
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		t.Fatal(err)
	}
	swapFile(t, path, content)
}

func roleDownwardText(pairs map[string]string) (text string) {
	for key, value := range pairs {
		text += fmt.Sprintf("%s=%q\n", key, value)
	}
	return text
}

func roleCountLines(text string, parts ...string) (count int) {
	for line := range strings.Lines(text) {
		if !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(line, part) }) {
			count++
		}
	}
	return count
}

// roleHeldUpstream answers "ok", but /held only once it is released.
type roleHeldUpstream struct {
	*upstream
	arrived chan struct{}
	release func()
}

func startRoleHeldUpstream(t *testing.T) *roleHeldUpstream {
	released := make(chan struct{})
	h := &roleHeldUpstream{arrived: make(chan struct{}, 1), release: sync.OnceFunc(func() { close(released) })}
	h.upstream = startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/held" {
			h.arrived <- struct{}{}
			<-released
		}
		_, _ = io.WriteString(w, "ok")
	})
	t.Cleanup(h.release)
	return h
}

// startDrain sends SIGTERM while a request is under way, and checks what a load balancer would see.
func (h *roleHeldUpstream) startDrain(p *proxy, front *client, isReady func() bool, headers ...string) {
	t := p.t
	p.inspectAdminPages()
	answered := make(chan reply, 1)
	go func() {
		got, _ := front.try(front.request(http.MethodGet, "/held", nil, headers...))
		answered <- got
	}()
	receive(t, "the request has arrived", h.arrived)
	_ = p.cmd.Process.Signal(syscall.SIGTERM)
	eventually(t, "readiness fails", func() bool { return !isReady() })
	eventually(t, "a new connection is served, and asked to close", func() bool {
		front.http.CloseIdleConnections()
		resp := must(front.http.Do(front.request(http.MethodGet, "/", nil, headers...)))(t)
		defer resp.Body.Close()
		wantEqual(t, "the status while draining", resp.StatusCode, http.StatusOK)
		return resp.Close
	})
	h.release()
	receive(t, "the request is answered", answered).want(t, http.StatusOK, "ok")
}

// roleRig is a gateway or a waypoint of the mock istiod.
type roleRig struct {
	*mockIstiod
	root string
}

func startRoleRig(t *testing.T) *roleRig {
	r := &roleRig{mockIstiod: startMockIstiod(t, nil), root: t.TempDir()}
	roleMount(t, r.root+"/var/run/secrets/istio/root-cert.pem", string(r.ca.PEM()))
	roleMount(t, r.root+"/etc/istio/pod/labels", roleDownwardText(map[string]string{"app": "edge", "pod-template-hash": "1"}))
	return r
}

// send adds or replaces listeners and clusters.
func (r *roleRig) send(resources ...string) {
	r.update(func() {
		for _, text := range resources {
			message := decodeResource(r.t, text)
			packed, name := must(anypb.New(message))(r.t), cache.GetResourceName(message)
			if r.resources[packed.GetTypeUrl()] == nil {
				r.resources[packed.GetTypeUrl()] = make(map[string]*discoveryv3.Resource)
			}
			r.resources[packed.GetTypeUrl()][name] = &discoveryv3.Resource{Name: name, Version: strconv.Itoa(r.version), Resource: packed}
		}
	})
}

func (r *roleRig) launch(role, drain string, more ...string) *proxy {
	roleMount(r.t, r.root+"/var/run/secrets/tokens/istio-token", r.token(role, "istio-ca", patience))
	environment := []string{
		"POD_NAME=edge-0", "POD_NAMESPACE=" + meshNamespace, "SERVICE_ACCOUNT=" + role, "INSTANCE_IP=127.0.0.1", "ISTIOD_SAN=" + istiodName,
		fmt.Sprintf("PROXY_CONFIG={discoveryAddress: %q, terminationDrainDuration: %s}", r.address, drain),
	}
	for _, port := range []string{"READINESS", "METRICS", "PROMETHEUS", "ADMIN"} {
		environment = append(environment, "SENDLING_"+port+"_ADDRESS=127.0.0.1:0")
	}
	cmd := meshCommand(r.t, append(environment, more...), "--role", role)
	cmd.Dir = r.root
	return launchMeshCommand(r.t, cmd)
}

// roleSecret refers to a name of pilot-agent's, as istiod does.
func roleSecret(name string) string {
	return fmt.Sprintf(`{name: %q, sds_config: {initial_fetch_timeout: 0.1s, resource_api_version: V3,
  api_config_source: {api_type: GRPC, transport_api_version: V3, grpc_services: [{envoy_grpc: {cluster_name: sds-grpc}}]}}}`, name)
}

func roleTLS(certificate, roots, san string) string {
	if certificate != "" {
		certificate = "tls_certificate_sds_secret_configs: " + list(roleSecret(certificate))
	}
	return "common_tls_context: " + mapping(certificate, "combined_validation_context: "+mapping(
		"default_validation_context: {match_subject_alt_names: [{prefix: "+strconv.Quote(san)+"}]}", "validation_context_sds_secret_config: "+roleSecret(roots)))
}

func TestAGatewayAnswersTheAgentsSecretsItself(t *testing.T) {
	t.Parallel()
	r, partners, public := startRoleRig(t), newCA(t, "partners"), newCA(t, "public")
	mesh := startTLSUpstream(t, serverTLS(issue(t, r.ca, "mesh", meshIdentity("api")), r.ca), nil)
	partner := startTLSUpstream(t, serverTLS(issue(t, partners, "partner"), partners), nil)
	site, held := startTLSUpstream(t, serverTLS(issue(t, public, "site"), nil), nil), startRoleHeldUpstream(t)
	putPair := func(name string) {
		leaf := issue(t, partners, name)
		roleMount(t, r.root+"/certs/chain.pem", string(leaf.CertPEM))
		roleMount(t, r.root+"/certs/key.pem", string(leaf.KeyPEM))
	}
	putPair("first")
	roleMount(t, r.root+"/certs/ca.pem", string(partners.PEM()))
	roleMount(t, r.root+"/certs/token", newSecret())
	socket := must(net.Listen("unix", socketPath(t)))(t)
	defer socket.Close()

	const pair = "file-cert:certs/chain.pem~certs/key.pem"
	var routes, resources []string
	for name, c := range map[string]struct {
		up  *upstream
		tls string
	}{
		"mesh":     {mesh, roleTLS("default", "ROOTCA", meshIdentity("api"))},
		"partner":  {partner, roleTLS(pair, "file-root:certs/ca.pem", "partner")},
		"late":     {partner, roleTLS(pair, "file-root:certs/late.pem", "partner")},
		"site":     {site, roleTLS("", "file-root:system", "site")},
		"unlisted": {partner, roleTLS(pair, "file-root:system", "partner")},
		"token":    {partner, roleTLS(pair, "file-root:certs/token", "partner")},
		"socket":   {partner, roleTLS(pair, "file-root:"+socket.Addr().String(), "partner")},
	} {
		routes = append(routes, fmt.Sprintf("{match: {path: /%s}, route: {cluster: %[1]s}}", name))
		resources = append(resources, cluster{name: name, endpoints: []string{c.up.address()}, tls: c.tls, fields: "max_requests_per_connection: 1"}.resource())
	}
	routes = append(routes, "{match: {prefix: /}, route: {cluster: up}}")
	r.send(append(resources, held.cluster(h1).resource(), listener{routes: routes}.resource())...)

	r.stop()
	// istiod publishes the file empty while it has no list.
	roleMount(t, r.root+"/var/run/secrets/istio/crl/ca-crl.pem", "")
	p := r.launch("gateway", "600s", "SECRET_TTL=4s", "ISTIO_META_CLUSTER_ID=east", `ISTIO_METAJSON_LABELS={"app": "below", "team": "pay"}`,
		"SSL_CERT_FILE="+writeFile(t, "system.pem", string(public.PEM())), "SSL_CERT_DIR="+t.TempDir())
	probe := meshStatusPort(p, "readiness")
	isReady := func() bool { return probe.get("/healthz/ready").status == http.StatusOK }
	wantEqual(t, "ready without istiod", isReady(), false)
	r.start()
	eventually(t, "the gateway is ready", isReady)

	node := r.streams()[0]
	wantEqual(t, "the node", node.GetId(), "router~127.0.0.1~edge-0.shop~shop.svc.cluster.local")
	metadata := node.GetMetadata().AsMap()
	wantEqual(t, "its metadata", fmt.Sprintln(metadata["CLUSTER_ID"], metadata["NAMESPACE"], metadata["SERVICE_ACCOUNT"], metadata["LABELS"]),
		"east shop gateway map[app:edge team:pay]\n")
	wantEqual(t, "clusterid was shown", r.wasShown("clusterid", "east"), true)

	front := p.client(h1)
	shown := func(path string, up *upstream) *x509.Certificate {
		front.get(path).want(t, http.StatusOK, "ok")
		return up.last(t).TLS.PeerCertificates[0]
	}
	eventually(t, "the identity has come", func() bool { return front.get("/mesh").status == http.StatusOK })
	identity := shown("/mesh", mesh)
	wantEqual(t, "the identity", identity.URIs[0].String(), meshIdentity("gateway"))
	wantEqual(t, "the certificate from files", shown("/partner", partner).Subject.CommonName, "first")
	front.get("/site").want(t, http.StatusOK, "ok")
	for _, path := range []string{"/late", "/unlisted", "/token", "/socket"} {
		wantEqual(t, "the status of "+path, front.get(path).status, http.StatusServiceUnavailable)
	}
	p.waitLog("file-root:"+socket.Addr().String(), "not a regular file")
	wantContains(t, "what is missing", p.admin("/ready/waiting").body, "file-root:certs/late.pem", "no such file")
	wantEqual(t, "rejections", len(r.rejections()), 0)

	putPair("second")
	roleMount(t, r.root+"/certs/late.pem", string(partners.PEM()))
	eventually(t, "the files are read again", func() bool { return shown("/partner", partner).Subject.CommonName == "second" })
	eventually(t, "the late file is read", func() bool { return front.get("/late").status == http.StatusOK })
	roleMount(t, r.root+"/certs/ca.pem", string(public.PEM()))
	eventually(t, "the old CA is dropped", func() bool { return front.get("/partner").status == http.StatusServiceUnavailable })
	eventually(t, "the identity is renewed", func() bool {
		return front.get("/mesh").status == http.StatusOK && !mesh.last(t).TLS.PeerCertificates[0].Equal(identity)
	})

	for i, name := range []string{"file-root:certs/token", pair, "default"} {
		r.send(listener{name: "leak", filters: []string{injector(roleSecret(name))}}.resource())
		eventually(t, name+" is refused as a token", func() bool { return len(r.rejections()) > i })
		wantContains(t, "the rejection", r.rejections()[i], name, "which the proxy answers itself, has no")
	}
	for _, port := range []string{"metrics", "prometheus"} {
		scraper := meshStatusPort(p, port)
		wantContains(t, port, scraper.get("/stats/prometheus").body, "envoy_cluster_manager_cds_update_success")
		wantEqual(t, "the dump's status on "+port, scraper.get("/config_dump").status, http.StatusNotFound)
	}

	held.startDrain(p, front, isReady)
	// A second signal ends the notice.
	_ = p.cmd.Process.Signal(syscall.SIGTERM)
	receive(t, "the gateway exits", p.exited)
}

func TestAWaypointTakesTunnelsToAnInternalListener(t *testing.T) {
	t.Parallel()
	r, up := startRoleRig(t), startUpstream(t, nil)
	web, revoked := issue(t, r.ca, "web", meshIdentity("web")), issue(t, r.ca, "revoked", meshIdentity("revoked"))
	crl := r.root + "/var/run/secrets/istio/crl/ca-crl.pem"
	// The file comes with the first list.
	r.send(
		up.cluster(h1).resource(),
		xdsResource(cdsType, `{name: inner, load_assignment: {cluster_name: inner,
  endpoints: [{lb_endpoints: [{endpoint: {address: {envoy_internal_address: {server_listener_name: inner}}}}]}]}}`),
		strings.Replace(listener{name: "inner"}.resource(), "address: "+socketAddress("127.0.0.1:0"), "internal_listener: {}", 1),
		listener{
			tls:     "require_client_certificate: true, " + roleTLS("default", "ROOTCA", "spiffe://cluster.local/"),
			manager: "upgrade_configs: [{upgrade_type: CONNECT}]",
			routes:  []string{"{match: {connect_matcher: {}}, route: {cluster: inner, upgrade_configs: [{upgrade_type: CONNECT, connect_config: {}}]}}"},
		}.resource(),
	)
	p := r.launch("waypoint", "0s")
	p.waitReady()
	wantEqual(t, "the node", r.streams()[0].GetId(), "waypoint~127.0.0.1~edge-0.shop~shop.svc.cluster.local")
	wantEqual(t, "workload discovery", r.streams()[0].GetMetadata().GetFields()["METADATA_DISCOVERY"].GetStringValue(), "true")

	admits := func(leaf *devca.Leaf) bool {
		conn := tls.Client(dialRaw(t, p.address("in")).TCPConn, &tls.Config{
			InsecureSkipVerify:   true, // A SPIFFE certificate names no host.
			GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &leaf.TLS, nil },
		})
		defer conn.Close()
		_, sendErr := io.WriteString(conn, "CONNECT api:80 HTTP/1.1\r\nHost: api:80\r\n\r\nGET / HTTP/1.1\r\nHost: api\r\nConnection: close\r\n\r\n")
		var got []byte
		for piece := make([]byte, 512); !strings.HasSuffix(string(got), "\r\n\r\nok"); {
			n, err := conn.Read(piece)
			if got = append(got, piece[:n]...); n == 0 && cmp.Or(sendErr, err) != nil {
				return false
			}
		}
		wantEqual(t, "the waypoint's identity", conn.ConnectionState().PeerCertificates[0].URIs[0].String(), meshIdentity("waypoint"))
		return true
	}
	eventually(t, "a workload of the mesh is admitted", func() bool { return admits(web) })
	wantEqual(t, "a certificate is admitted before it is revoked", admits(revoked), true)
	wantEqual(t, "another CA's certificate is admitted", admits(issue(t, newCA(t, "other"), "web", meshIdentity("web"))), false)
	roleMount(t, crl, string(must(r.ca.Revoke(revoked.TLS.Leaf))(t)))
	eventually(t, "the list applies", func() bool { return !admits(revoked) })
	wantEqual(t, "another certificate is admitted", admits(web), true)
	wantEqual(t, "removing the list", os.Remove(crl), nil)
	p.waitLog("the last good value stays in use")
	wantEqual(t, "a revoked certificate is admitted once the file is gone", admits(revoked), false)
	wantEqual(t, "rejections", len(r.rejections()), 0)
}

func TestTheSidecarRoleIsRefused(t *testing.T) {
	t.Parallel()
	output, err := meshCommand(t, nil, "--role", "sidecar").CombinedOutput()
	wantEqual(t, "it failed", err != nil, true)
	wantContains(t, "the message", string(output), "the sidecar role is not supported", "--role ztunnel")
}
