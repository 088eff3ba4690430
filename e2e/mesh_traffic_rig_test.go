package e2e

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/mesh/workloadpb"
)

// The workloads of a trafficRig. Service addresses are on loopback too, where nothing listens.
const (
	trafficWebIP, trafficAPIIP, trafficThirdIP = "127.0.7.1", "127.0.7.2", "127.0.7.3"
	trafficVIP                                 = "127.96.0.1"
)

// trafficRig is a mesh on loopback. The service api leads to the workload api, which echoes.
type trafficRig struct {
	t     *testing.T
	plane *meshPlane
	ca    *devca.CA
	// hbonePort is every workload's.
	hbonePort string
	echo      netip.AddrPort

	web, api *workloadpb.Workload
	service  *workloadpb.Service
}

func startTrafficRig(t *testing.T) *trafficRig {
	t.Parallel()
	r := &trafficRig{
		t: t, plane: startMeshPlane(t, meshPlaneOptions{}), ca: newCA(t, "mesh"), echo: startTrafficEcho(t, trafficAPIIP),
		web: meshWorkload("web", trafficWebIP), api: meshWorkload("api", trafficAPIIP),
	}
	// No one else is given a port that is in use on all addresses.
	holder := must(net.Listen("tcp4", "0.0.0.0:0"))(t)
	_, r.hbonePort, _ = net.SplitHostPort(holder.Addr().String())
	holdPort(t, holder, "127.0.0.1", trafficWebIP, trafficAPIIP, trafficThirdIP)
	r.service = meshService("api", trafficVIP, 80, r.echo.Port(), r.api)
	r.plane.put(r.web, r.api, r.service)
	return r
}

// startTrafficEcho echoes, and says "bye" after the end of its input.
func startTrafficEcho(t *testing.T, ip string) netip.AddrPort {
	server := must(net.Listen("tcp", ip+":0"))(t)
	t.Cleanup(func() { _ = server.Close() })
	go func() {
		for conn, err := server.Accept(); err == nil; conn, err = server.Accept() {
			go func() {
				defer conn.Close()
				_, _ = io.Copy(conn, conn)
				_, _ = io.WriteString(conn, "bye")
			}()
		}
	}()
	return netip.MustParseAddrPort(server.Addr().String())
}

// trafficNode is the bootstrap of one workload's proxy.
type trafficNode struct {
	workload *workloadpb.Workload
	// fields are more of the Mesh's.
	fields  string
	secrets []string
	// pair is the file with its certificate and key. The default is a new one.
	pair string
	// redirected is the original destination of what arrives at the listeners to_outbound and to_plaintext.
	redirected string
}

func trafficExtension(kind string, fields ...string) string {
	return mapping("name: mesh", "typed_config: "+mapping(`"@type": type.googleapis.com/sendling.mesh.v1.`+kind, joinNonEmpty(fields)))
}

func (r *trafficRig) pair(identity string) string {
	leaf := issue(r.t, r.ca, "workload", identity)
	return string(leaf.CertPEM) + string(leaf.KeyPEM)
}

func (r *trafficRig) bootstrap(n trafficNode) string {
	name := n.workload.GetName()
	ip, _ := netip.AddrFromSlice(n.workload.GetAddresses()[0])
	if n.pair == "" {
		n.pair = writeFile(r.t, "pair.pem", r.pair(meshIdentity(name)))
	}
	chain := func(filter string, fields ...string) string {
		return filterChains(mapping("filters: "+list(filter), joinNonEmpty(fields)))
	}
	manager := func(kind string) string {
		return extension("http", "filters.network.http_connection_manager.v3.HttpConnectionManager", "stat_prefix: "+kind,
			"stream_idle_timeout: 0s, upgrade_configs: [{upgrade_type: CONNECT}], route_config: {}", "http_filters: "+list(trafficExtension(kind)))
	}
	mutualTLS := transportSocket("Downstream", "require_client_certificate: true, common_tls_context: "+mapping("alpn_protocols: [h2]",
		"tls_certificate_sds_secret_configs: [{name: default}]", "validation_context_sds_secret_config: {name: ROOTCA}"))
	listeners := []string{
		chainedListener("hbone", net.JoinHostPort(ip.String(), r.hbonePort), chain(manager("InboundHbone"), mutualTLS)),
		chainedListener("connect", "127.0.0.1:0", chain(manager("HttpConnect"))),
		chainedListener("socks", "127.0.0.1:0", chain(trafficExtension("Socks5"))),
	}
	clusters := []string{cluster{name: "istiod", endpoints: []string{r.plane.address}, protocol: h2}.String()}
	for name, kind := range map[string]string{"outbound": "Outbound", "plaintext": "InboundPlaintext"} {
		listeners = append(listeners, chainedListener("straight_"+name, "127.0.0.1:0", chain(trafficExtension(kind))))
		if n.redirected != "" {
			// An internal listener restores a destination as the kernel would.
			listeners = append(listeners, frontListener("to_"+name, name), listenerWithin(name, listenerFilters(originalDstFilter), chain(trafficExtension(kind))))
			clusters = append(clusters, clusterWithin(name, "local: "+strconv.Quote(n.redirected)))
		}
	}
	file := mapping("filename: " + n.pair)
	n.secrets = append(n.secrets,
		mapping("name: default", "tls_certificate: "+mapping("certificate_chain: "+file, "private_key: "+file)),
		mapping("name: ROOTCA", "validation_context: {trusted_ca: "+inline(r.ca.PEM())+"}"))
	return mapping(
		"node: {id: test, cluster: test}", "admin: {address: "+socketAddress("127.0.0.1:0")+"}",
		"dynamic_resources: {ads_config: {api_type: DELTA_GRPC, grpc_services: [{envoy_grpc: {cluster_name: istiod}}]}}",
		"bootstrap_extensions: "+list(trafficExtension("Mesh",
			"workload: "+mapping("namespace: "+meshNamespace, "name: "+name, "service_account: "+name, "addresses: "+list(strconv.Quote(ip.String()))),
			"config_source: {ads: {}}, certificate: {name: default}, ca_bundle: {name: ROOTCA}",
			"hbone_port: "+r.hbonePort, "own_ports: "+list(r.hbonePort), n.fields)),
		"static_resources: "+mapping("listeners: "+list(listeners...), "clusters: "+list(clusters...), "secrets: "+list(n.secrets...)))
}

func (r *trafficRig) start(n trafficNode, flags ...string) *proxy {
	r.t.Helper()
	return startProxy(r.t, r.bootstrap(n), flags...)
}

func (r *trafficRig) replaceFile(path, content string) {
	if err := os.Rename(writeFile(r.t, "next", content), path); err != nil {
		r.t.Fatal(err)
	}
}

// trafficConnect asks a proxy's CONNECT port for a target. reason is the body of a refusal.
func trafficConnect(p *proxy, target string) (conn *rawConn, status int, reason string) {
	p.t.Helper()
	conn = dialRaw(p.t, p.address("connect")).send("CONNECT " + target + " HTTP/1.1\r\nHost: " + target + "\r\n\r\n")
	var head []byte
	for one := make([]byte, 1); !strings.HasSuffix(string(head), "\r\n\r\n"); head = append(head, one[0]) {
		must(io.ReadFull(conn, one))(p.t)
	}
	if status = must(strconv.Atoi(strings.Fields(string(head))[1]))(p.t); status != 200 {
		for one := make([]byte, 1); !strings.HasSuffix(reason, "\n"); reason += string(one) {
			must(io.ReadFull(conn, one))(p.t)
		}
	}
	return conn, status, reason
}

// wantTrafficEcho returns a connection to the target that has echoed.
func wantTrafficEcho(p *proxy, target string) *rawConn {
	p.t.Helper()
	conn, status, reason := trafficConnect(p, target)
	if status != 200 || !hboneSocketEchoes(conn) {
		p.t.Fatalf("%s does not echo: %d %s", target, status, reason)
	}
	return conn
}

func wantTrafficRefused(p *proxy, target string, wantStatus int, parts ...string) {
	p.t.Helper()
	_, status, reason := trafficConnect(p, target)
	wantEqual(p.t, "status for "+target, status, wantStatus)
	wantContains(p.t, "reason for "+target, reason, parts...)
}

func waitTrafficStatus(p *proxy, target string, want int) {
	p.t.Helper()
	eventually(p.t, fmt.Sprint(target, " gives ", want), func() bool {
		conn, status, _ := trafficConnect(p, target)
		_ = conn.Close()
		return status == want
	})
}

// wantTrafficCut waits, without writing, for a connection to be ended.
func wantTrafficCut(t *testing.T, conn io.Reader) {
	t.Helper()
	if n, err := conn.Read(make([]byte, 1)); n > 0 || os.IsTimeout(err) {
		t.Fatalf("the connection was not cut: %d bytes, %v", n, err)
	}
}

// wantTrafficReset connects to a listener that must refuse.
func wantTrafficReset(p *proxy, listener string) {
	p.t.Helper()
	// The reset can overtake the end of the dial.
	if conn, err := net.Dial("tcp", p.address(listener)); !errors.Is(err, syscall.ECONNRESET) {
		defer must(conn, err)(p.t).Close()
		_ = conn.SetDeadline(time.Now().Add(patience))
		wantTrafficCut(p.t, conn)
	}
}

// trafficMetric sums the series of a family that have the labels, each given as name=value.
func trafficMetric(p *proxy, family string, labels ...string) (sum int) {
	parser := expfmt.NewTextParser(model.LegacyValidation)
	families := must(parser.TextToMetricFamilies(strings.NewReader(p.admin("/stats/prometheus").body)))(p.t)
	for _, series := range families[family].GetMetric() {
		var has []string
		for _, label := range series.GetLabel() {
			has = append(has, label.GetName()+"="+label.GetValue())
		}
		if !slices.ContainsFunc(labels, func(label string) bool { return !slices.Contains(has, label) }) {
			sum += int(series.GetCounter().GetValue())
		}
	}
	return sum
}

func waitTrafficMetric(p *proxy, want int, family string, labels ...string) {
	p.t.Helper()
	eventually(p.t, fmt.Sprint(family, labels, " is ", want), func() bool { return trafficMetric(p, family, labels...) == want })
}

// trafficPeer is net/http as an HBONE server, whose tunnels all lead to the rig's echo.
type trafficPeer struct {
	mu       sync.Mutex
	connects []*http.Request
}

// startPeer refuses with 401 what admit, if it is not nil, does not let in.
func (r *trafficRig) startPeer(ip string, leaf *devca.Leaf, admit func(*http.Request) bool) *trafficPeer {
	peer := &trafficPeer{}
	server := &httptest.Server{
		Listener: listenOnceFree(r.t, ip+":"+r.hbonePort), EnableHTTP2: true, TLS: serverTLS(leaf, r.ca),
		Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
			peer.mu.Lock()
			peer.connects = append(peer.connects, req)
			peer.mu.Unlock()
			if admit != nil && !admit(req) {
				w.WriteHeader(http.StatusUnauthorized)
				return
			}
			relayHBONESocket(w, req, r.echo.String())
		})},
	}
	server.StartTLS()
	r.t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	return peer
}

func (p *trafficPeer) seen() []*http.Request {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.connects)
}

func (p *trafficPeer) last() *http.Request { return p.seen()[len(p.seen())-1] }

// trafficTunnel is a stream of net/http's HTTP/2 client.
type trafficTunnel struct {
	*http.Response
	upload *io.PipeWriter
}

// call sends a request to the workload api's HBONE port. headers are names and values in turn.
func (r *trafficRig) call(leaf *devca.Leaf, method, authority string, headers ...string) (trafficTunnel, error) {
	transport := &http.Transport{Protocols: new(http.Protocols), TLSClientConfig: &tls.Config{
		InsecureSkipVerify:   true, // A SPIFFE certificate names no host.
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &leaf.TLS, nil },
	}}
	transport.Protocols.SetHTTP2(true)
	body, upload := io.Pipe()
	req := &http.Request{Method: method, URL: &url.URL{Scheme: "https", Host: trafficAPIIP + ":" + r.hbonePort}, Host: authority, Header: http.Header{}, Body: body}
	for pair := range slices.Chunk(headers, 2) {
		req.Header.Add(pair[0], pair[1])
	}
	r.t.Cleanup(func() {
		_ = upload.Close()
		transport.CloseIdleConnections()
	})
	resp, err := transport.RoundTrip(req.WithContext(r.t.Context())) //nolint:bodyclose // The test's end cancels it.
	return trafficTunnel{resp, upload}, err
}

// finish sends text and half-closes, and returns all that comes back.
func (c trafficTunnel) finish(t *testing.T, text string) string {
	must(io.WriteString(c.upload, text))(t)
	_ = c.upload.Close()
	return string(must(io.ReadAll(c.Body))(t))
}
