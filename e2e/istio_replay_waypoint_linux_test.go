package e2e

import (
	"bufio"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"

	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/mesh/workloadpb"
	"github.com/sendling/sendling/internal/source/istioca/catest"
)

// replayAmbient is three hosts in a row, at their captured addresses: the gateway's, which the
// test is on, the waypoint's, and that of the workload reviews, which runs `sendling mesh`.
type replayAmbient struct {
	home, waypointHost *netHost
	ca                 *devca.CA
	reviews            *proxy
	// outerTunnels has each CONNECT that came to the gateway of another network, which leads to reviews.
	outerTunnels chan string
}

const (
	replayWaypointIP, replayReviewsIP, replayReviewsVIP = "10.1.0.40", "10.1.0.31", "10.96.1.31"
	replayEastWest                                      = "10.1.0.10:15008"
	replayReviewsService                                = "destination_service=reviews.amb.svc.cluster.local"
)

func startReplayAmbient(t *testing.T, home *netHost) *replayAmbient {
	a, reviews := &replayAmbient{home: home, waypointHost: newNetHost(t), ca: newCA(t, "mesh")}, newNetHost(t)
	home.join([]string{"10.1.0.10/32"}, a.waypointHost, []string{replayWaypointIP + "/32"})
	a.waypointHost.join([]string{replayWaypointIP + "/32"}, reviews, []string{replayReviewsIP + "/32"})
	home.ip("route add " + replayWaypointIP + " dev eth0")
	a.waypointHost.ip("route add 10.1.0.10 dev eth0")
	a.waypointHost.ip("route add " + replayReviewsIP + " dev eth1")
	reviews.ip("route add " + replayWaypointIP + " dev eth0")
	// The service's address leads to its waypoint, for a gateway that is told no better.
	a.waypointHost.ip("address add " + replayReviewsVIP + "/32 dev lo")
	home.ip("route add " + replayReviewsVIP + " via " + replayWaypointIP)

	app := &httptest.Server{Listener: reviews.listen(replayReviewsIP + ":8080"), Config: &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprintf(w, "%s via %s", r.Method, r.Header.Get("x-via"))
		}),
	}}
	app.Start()
	t.Cleanup(app.Close)
	echo := reviews.listen(replayReviewsIP + ":9000")
	go func() {
		for conn, err := echo.Accept(); err == nil; conn, err = echo.Accept() {
			_, _ = io.Copy(conn, conn)
			_ = conn.Close()
		}
	}()

	signer := &catest.Service{Signer: a.ca, Root: a.ca, Identify: func(context.Context) (string, error) { return replayIdentity("amb", "reviews"), nil }}
	istiod := startMeshPlane(t, meshPlaneOptions{
		listen: func() net.Listener { return reviews.listen("127.0.0.1:15012") }, register: signer.Register, tls: serverTLS(issue(t, a.ca, istiodName), nil),
	})
	for _, message := range replayDeltas(t, "ztunnel/address.json", &workloadpb.Address{}) {
		if address := message.(*workloadpb.Address); address.GetWorkload() != nil {
			istiod.put(address.GetWorkload())
		} else {
			istiod.put(address.GetService())
		}
	}
	istiod.put(replayDeltas(t, "ztunnel/authorization.json", &workloadpb.Authorization{})...)
	cmd := meshCommand(t, append(istiodEnvironment(istiod.address, writeFile(t, "root-cert.pem", string(a.ca.PEM())), ""),
		"PROXY_WORKLOAD_INFO=amb/reviews-0/reviews", "INSTANCE_IP="+replayReviewsIP, "AUTH_TOKEN="+writeFile(t, "token", newSecret()),
		"SENDLING_DNS_ADDRESS=off", "ENABLE_ORIG_SRC=false", "CONNECTION_TERMINATION_DEADLINE=0s"))
	exposed := reviews.expose(func() string { return "127.0.0.1:15000" })
	reviews.do(func() { a.reviews = launchMeshCommand(t, cmd) })
	a.reviews.adminURL = "http://" + exposed
	a.reviews.waitReady()

	a.outerTunnels = make(chan string, 16)
	toReviews := reviews.expose(func() string { return replayReviewsIP + ":15008" })
	eastWest := &httptest.Server{
		Listener: home.listen(replayEastWest), EnableHTTP2: true, TLS: serverTLS(issue(t, a.ca, "east-west", replayIdentity("istio-system", "east-west")), a.ca),
		Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			a.outerTunnels <- r.Host + " from " + r.Header.Get("x-istio-source")
			relayHBONESocket(w, r, toReviews)
		})},
	}
	eastWest.StartTLS()
	t.Cleanup(eastWest.Close)
	return a
}

func TestIstioWaypointReplay(t *testing.T) {
	replayInOwnNetwork(t, func(t *testing.T, home *netHost) {
		a := startReplayAmbient(t, home)
		for _, variant := range []struct{ suffix, api string }{{"", "DELTA_GRPC"}, {"-baggage", "DELTA_GRPC"}, {"", "GRPC"}} {
			t.Run("lds"+variant.suffix+" "+variant.api, func(t *testing.T) {
				w := newReplayNode(t, "waypoint", a.ca, replayIdentity("amb", "waypoint"))
				var saas *upstream
				a.waypointHost.do(func() { saas = startTLSUpstream(t, serverTLS(issue(t, a.ca, "saas.example.com"), nil), nil) })
				w.places["saas.example.com:443"] = saas.address()
				w.push(replayResources(t, "waypoint", "lds"+variant.suffix, "cds"+variant.suffix, "eds"))
				w.start(a.waypointHost, variant.api)
				a.checkCallers(w, saas)
				if variant.api == "DELTA_GRPC" {
					t.Run("from the gateway", func(t *testing.T) { a.checkGateway(t, w) })
					t.Run("from a gateway that the policy names", func(t *testing.T) { a.checkAdmittedGateway(t, w) })
				}
				a.checkAnotherNetwork(w, replayResources(t, "waypoint", "lds"+variant.suffix, "cds"+variant.suffix, "eds"))
			})
		}
		wantEqual(t, "tunnels to the workload under a caller's identity",
			trafficMetric(a.reviews, "istio_tcp_connections_opened_total", "source_principal="+replayIdentity("amb", "vm")), 0)
		wantEqual(t, "the workload was reached under the waypoint's identity",
			trafficMetric(a.reviews, "istio_tcp_connections_opened_total", "source_principal="+replayIdentity("amb", "waypoint")) > 0, true)
	})
}

// replayTunnel sends text through the waypoint, as ztunnel would, and returns the replies and a way to half-close.
func replayTunnel(t *testing.T, leaf *devca.Leaf, authority, text string) (*bufio.Reader, func(), error) {
	transport := &http.Transport{Protocols: protocols(h2), TLSClientConfig: &tls.Config{
		InsecureSkipVerify:   true, // A SPIFFE certificate names no host.
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &leaf.TLS, nil },
	}}
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	rest, upload := io.Pipe()
	t.Cleanup(func() {
		cancel()
		_ = upload.Close()
		transport.CloseIdleConnections()
	})
	req := &http.Request{
		Method: http.MethodConnect, URL: &url.URL{Scheme: "https", Host: replayWaypointIP + ":15008"}, Host: authority,
		Header: http.Header{}, Body: rest,
	}
	resp, err := transport.RoundTrip(req.WithContext(ctx)) //nolint:bodyclose // The test's end cancels it.
	if err != nil {
		return nil, nil, err
	}
	_, _ = io.WriteString(upload, text) // A refusal may come first, which the reader then shows.
	return bufio.NewReader(resp.Body), func() { _ = upload.Close() }, nil
}

// checkCallers has net/http stand for the callers' ztunnels.
func (a *replayAmbient) checkCallers(w *replayNode, saas *upstream) {
	t := w.t
	vm, stranger := issue(t, a.ca, "vm", replayIdentity("amb", "vm")), issue(t, a.ca, "echo", replayIdentity("amb", "echo"))
	request := func(leaf *devca.Leaf, authority, method, host string) reply {
		t.Helper()
		replies, _, err := replayTunnel(t, leaf, authority, method+" / HTTP/1.1\r\nHost: "+host+"\r\nContent-Length: 0\r\n\r\n")
		return (&rawConn{t: t, reader: must(replies, err)(t)}).reply()
	}
	const service, denied = replayReviewsVIP + ":80", "RBAC: access denied"
	// A caller that is refused follows one that is not, and must not be lent its connection.
	request(vm, service, "GET", "reviews").want(t, 200, "GET via waypoint")
	request(stranger, service, "GET", "reviews").want(t, 403, denied)
	request(vm, service, "POST", "reviews").want(t, 403, denied)
	request(stranger, replayReviewsIP+":8080", "POST", "reviews").want(t, 200, "POST via ")
	request(stranger, "240.240.0.1:80", "GET", "saas.example.com").want(t, 200, "ok")
	wantEqual(t, "the server name of the service outside", saas.last(t).TLS.ServerName, "saas.example.com")
	wantEqual(t, "status for a name that its certificate lacks", request(stranger, "240.240.0.1:80", "GET", "other.example.com").status, 503)

	const text = "\x00not HTTP\n"
	for authority, want := range map[string]string{
		replayReviewsIP + ":9000": text, replayReviewsVIP + ":9000": "", replayReviewsVIP + ":81": "", "10.1.0.30:8080": "",
	} {
		var got []byte
		if replies, finish, err := replayTunnel(t, vm, authority, text); err == nil {
			finish()
			got, _ = io.ReadAll(replies)
		}
		wantEqual(t, "the echo of "+authority, string(got), want)
	}
	for name, leaf := range map[string]*devca.Leaf{
		"another CA":           issue(t, newCA(t, "other"), "vm", replayIdentity("amb", "vm")),
		"another trust domain": issue(t, a.ca, "vm", "spiffe://other.local/ns/amb/sa/vm"),
	} {
		if _, _, err := replayTunnel(t, leaf, service, ""); err == nil {
			t.Errorf("a caller of %s got a tunnel", name)
		}
	}

	fromVM := "source_principal=" + replayIdentity("amb", "vm")
	waitTrafficMetric(w.proxy, 1, "istio_requests_total", "reporter=waypoint", fromVM, replayReviewsService, "response_code=200",
		"connection_security_policy=mutual_tls")
	waitTrafficMetric(w.proxy, 2, "istio_requests_total", "reporter=waypoint", replayReviewsService, "response_code=403")
	for _, family := range []string{"istio_tcp_received_bytes_total", "istio_tcp_sent_bytes_total"} {
		waitTrafficMetric(w.proxy, len(text), family, "reporter=waypoint", fromVM, "request_protocol=tcp")
	}
	w.stdout.waitLine(t, `"GET / HTTP/1.1" 200 - via_upstream`, "inbound-vip|80|http|reviews.amb.svc.cluster.local", " "+service+" 10.1.0.10:", "amb.reviews.0")
}

// checkAnotherNetwork moves the service's endpoints there, in the form that istiod gives such
// endpoints, so that the captured listeners for a tunnel within a tunnel are used.
func (a *replayAmbient) checkAnotherNetwork(w *replayNode, resources []replayObject) {
	t := w.t
	const target = "reviews.amb.svc.cluster.local:80"
	for _, resource := range resources {
		if resource["cluster_name"] != "inbound-vip|80|http|reviews.amb.svc.cluster.local" {
			continue
		}
		replayVisit(resource, "envoy_internal_address", func(address replayObject) {
			address["server_listener_name"], address["endpoint_id"] = "inner_connect_originate", replayEastWest
		})
		replayVisit(resource, "filter_metadata", func(metadata replayObject) {
			metadata["envoy.filters.listener.original_dst"] = replayObject{"local": replayEastWest}
			metadata["istio"] = replayObject{"double_hbone": replayObject{"hbone_target_address": target}}
		})
	}
	w.plane.waitAck(edsType, w.push(resources))
	replies, _, err := replayTunnel(t, issue(t, a.ca, "vm", replayIdentity("amb", "vm")), replayReviewsVIP+":80", "GET / HTTP/1.1\r\nHost: reviews\r\n\r\n")
	(&rawConn{t: t, reader: must(replies, err)(t)}).reply().want(t, 200, "GET via waypoint")
	wantEqual(t, "the outer tunnel", receive(t, "an outer tunnel", a.outerTunnels), target+" from waypoint")
}

// startGateway has the gateway's route for echo.example.com lead to the service behind the
// waypoint. aim gives it another target, and names the waypoint as istiod does.
func (a *replayAmbient) startGateway(t *testing.T, identity string) (g *replayGateway, aim func(target, waypoint string)) {
	g = newReplayGateway(t, a.ca, identity, "lds", "cds")
	push := func(target, waypoint string) string {
		resources := g.resources()
		replayVisit(resources, "envoy_internal_address", func(address replayObject) {
			address["endpoint_id"] = strings.Replace(address["endpoint_id"].(string), "10.1.0.30:8080", target, 1)
		})
		replayVisit(resources, "envoy.filters.listener.original_dst", func(metadata replayObject) {
			if metadata["local"] != "10.1.0.30:8080" {
				return
			}
			if metadata["local"] = target; waypoint != "" {
				metadata["waypoint"] = waypoint
			}
		})
		return g.push(resources)
	}
	push(replayReviewsVIP+":80", "")
	g.start(a.home, "DELTA_GRPC")
	return g, func(target, waypoint string) { g.plane.waitAck(edsType, push(target, waypoint)) }
}

func (a *replayAmbient) checkGateway(t *testing.T, w *replayNode) {
	identity := replayIdentity("egress", "gateway")
	g, aim := a.startGateway(t, identity)
	g.call(g.plain(), "echo.example.com").want(t, 403, "RBAC: access denied")
	waitTrafficMetric(w.proxy, 1, "istio_requests_total", "reporter=waypoint", "response_code=403", replayReviewsService,
		"source_principal="+identity, "source_workload=gateway-0", "source_workload_namespace=egress")

	// The policy is the service's. The gateway has no route to the Pod but by the waypoint.
	aim(replayReviewsIP+":8080", replayWaypointIP+":15008")
	eventually(t, "the Pod is reached", func() bool { return g.call(g.plain(), "echo.example.com").body == "GET via " })
}

func (a *replayAmbient) checkAdmittedGateway(t *testing.T, w *replayNode) {
	g, _ := a.startGateway(t, replayIdentity("amb", "vm"))
	c := g.plain()
	for range 3 {
		g.call(c, "echo.example.com").want(t, 200, "GET via waypoint")
	}
	c.do(c.request("DELETE", "/", nil, "host", "echo.example.com", "authorization", g.bearer(g.key, nil))).want(t, 403, "RBAC: access denied")
	waitTrafficMetric(g.proxy, 3, "istio_requests_total", "reporter=source", "response_code=200", "destination_service=echo.amb.svc.cluster.local")
	waitTrafficMetric(w.proxy, 4, "istio_requests_total", "reporter=waypoint", "response_code=200", replayReviewsService,
		"destination_workload=reviews-0", "destination_workload_namespace=amb", "destination_canonical_revision=v1")
}
