package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	netproxy "golang.org/x/net/proxy"

	"github.com/sendling/sendling/internal/mesh/workloadpb"
)

const trafficService = trafficVIP + ":80"

func TestMeshTrafficByServiceAddress(t *testing.T) {
	r := startTrafficRig(t)
	web, api := r.start(trafficNode{workload: r.web, redirected: trafficService}), r.start(trafficNode{workload: r.api})
	conn := dialRaw(t, web.address("to_outbound"))
	wantEqual(t, "it echoes", hboneSocketEchoes(conn), true)

	labels := []string{
		"source_workload=web", "source_workload_namespace=shop", "source_principal=" + meshIdentity("web"), "source_app=web", "source_version=v1",
		"source_canonical_service=web", "source_canonical_revision=v1", "source_cluster=Kubernetes",
		"destination_workload=api", "destination_principal=" + meshIdentity("api"), "destination_service=api.shop.svc.cluster.local",
		"destination_service_name=api", "destination_service_namespace=shop",
		"request_protocol=tcp", "connection_security_policy=mutual_tls", "response_flags=-",
	}
	wantCounts := func(closed, received, sent int) {
		t.Helper()
		for p, reporter := range map[*proxy]string{web: "reporter=source", api: "reporter=destination"} {
			for family, want := range map[string]int{"connections_opened": 1, "connections_closed": closed, "received_bytes": received, "sent_bytes": sent} {
				waitTrafficMetric(p, want, "istio_tcp_"+family+"_total", append(labels, reporter)...)
			}
		}
	}
	wantCounts(0, 4, 4)

	payload := strings.Repeat("0123456789", 200_000)
	go func() {
		_, _ = io.WriteString(conn, payload)
		_ = conn.CloseWrite()
	}()
	wantEqual(t, "the payload and the words after a half-close came back", string(must(io.ReadAll(conn))(t)) == payload+"bye", true)
	wantCounts(1, len(payload)+4, len(payload)+7)
	line := web.stderr.waitLine(t, "[access] connection complete", "direction=outbound", "dst.target="+trafficService, "bytes_sent=2000007")
	api.waitLog("[access] connection complete", "direction=inbound", "src.identity="+meshIdentity("web"), regexp.MustCompile(`traceparent=\S{55}`).FindString(line))

	for _, target := range []string{trafficService, r.echo.String(), "api.shop.svc.cluster.local:80", "API:80"} {
		wantTrafficEcho(web, target)
	}
	wantEqual(t, "connections to the peer", web.stat("mesh.peer_connections"), 1)

	var dump struct{ Workloads, Services []struct{ Name string } }
	if err := json.Unmarshal([]byte(web.admin("/mesh").body), &dump); err != nil || len(dump.Workloads) != 2 || dump.Services[0].Name != "api" {
		t.Errorf("/mesh gave %+v, %v", dump, err)
	}
}

func TestMeshTrafficBySOCKS5(t *testing.T) {
	r := startTrafficRig(t)
	down := meshService("down", "127.96.0.2", 80, 80)
	r.plane.put(down)
	web := r.start(trafficNode{workload: r.web})
	r.start(trafficNode{workload: r.api})
	socks := must(netproxy.SOCKS5("tcp", web.address("socks"), nil, netproxy.Direct))(t)
	plain := startTrafficEcho(t, "127.0.0.1")
	for _, target := range []string{trafficService, "api.shop:80", plain.String(), "localhost:" + strconv.Itoa(int(plain.Port()))} {
		conn := must(socks.Dial("tcp", target))(t)
		must(io.WriteString(conn, "ping"))(t)
		wantEqual(t, "echo from "+target, string(must(io.ReadAll(io.LimitReader(conn, 4)))(t)), "ping")
		_ = conn.Close()
	}
	waitTrafficMetric(web, 2, "istio_tcp_connections_closed_total", "connection_security_policy=unknown", "destination_workload=unknown")
	for target, reason := range map[string]string{
		"127.96.0.2:80": "host unreachable", closedAddress(t): "connection refused", "127.0.0.1:" + r.hbonePort: "not allowed", "a b:80": "general",
	} {
		if _, err := socks.Dial("tcp", target); err == nil || !strings.Contains(err.Error(), reason) {
			t.Errorf("%s gave %v, want %q", target, err, reason)
		}
	}
}

func TestMeshTrafficToNetHTTP(t *testing.T) {
	r := startTrafficRig(t)
	peer := r.startPeer(trafficAPIIP, issue(t, r.ca, "api", meshIdentity("api")), nil)
	pair := writeFile(t, "pair.pem", r.pair(meshIdentity("web")))
	web := r.start(trafficNode{workload: r.web, pair: pair})
	held := wantTrafficEcho(web, trafficService)
	first := peer.last()
	wantEqual(t, "authority", first.Host, r.echo.String())
	wantEqual(t, "SNI", first.TLS.ServerName, "")
	wantEqual(t, "client", first.TLS.PeerCertificates[0].URIs[0].String(), meshIdentity("web"))
	wantEqual(t, "baggage", first.Header.Get("Baggage"),
		"k8s.cluster.name=Kubernetes,k8s.namespace.name=shop,k8s.deployment.name=web,service.name=web,service.version=v1")
	wantEqual(t, "forwarded", first.Header.Get("Forwarded"), `for="`+held.LocalAddr().String()+`";host=api.shop.svc.cluster.local`)
	wantEqual(t, "traceparent is well formed", regexp.MustCompile(`^00-[0-9a-f]{32}-[0-9a-f]{16}-00$`).MatchString(first.Header.Get("Traceparent")), true)

	r.replaceFile(pair, r.pair(meshIdentity("web")))
	eventually(t, "a tunnel has the new certificate", func() bool {
		_ = wantTrafficEcho(web, trafficService).Close()
		return !peer.last().TLS.PeerCertificates[0].Equal(first.TLS.PeerCertificates[0])
	})
	wantEqual(t, "the tunnel from before the rotation echoes", hboneSocketEchoes(held), true)
}

func TestMeshTrafficFromNetHTTP(t *testing.T) {
	r := startTrafficRig(t)
	api, web := r.start(trafficNode{workload: r.api}), issue(t, r.ca, "web", meshIdentity("web"))
	for _, authority := range []string{r.echo.String(), "api.shop.svc.cluster.local:80"} {
		tunnel := must(r.call(web, "CONNECT", authority, "Baggage", `k8s.pod.name=we"b:%0A,cloud.region=north`))(t)
		wantContains(t, "baggage", tunnel.Header.Get("Baggage"), "k8s.deployment.name=api")
		wantEqual(t, "echo", tunnel.finish(t, "ping"), "pingbye")
	}
	waitTrafficMetric(api, 2, "istio_tcp_connections_closed_total", "source_workload=we\"b:\n", "source_region=north", "destination_service_name=api")

	unused := meshService("unused", "127.96.0.2", 80, 1)
	for _, c := range []struct {
		method, authority string
		status            int
		reason            string
	}{
		{"POST", r.echo.String(), 400, "only CONNECT"},
		{"CONNECT", trafficThirdIP + ":80", 400, "is not the address connected to"},
		{"CONNECT", unused.GetHostname() + ":80", 503, "no service is named"},
		{"CONNECT", r.service.GetHostname() + ":81", 503, "has no port 81"},
		{"CONNECT", trafficAPIIP + ":" + r.hbonePort, 503, "the proxy's own"},
		{"CONNECT", strings.Replace(closedAddress(t), "127.0.0.1", trafficAPIIP, 1), 503, "connection refused"},
	} {
		wantEqual(t, "status for "+c.reason, must(r.call(web, c.method, c.authority, "Content-Type", "application/grpc"))(t).StatusCode, c.status)
		api.waitLog("[access] connection failed", c.reason)
	}

	foreigner := issue(t, r.ca, "web", "spiffe://cluster.local.example/ns/shop/sa/web")
	wantEqual(t, "status for another trust domain", must(r.call(foreigner, "CONNECT", r.echo.String()))(t).StatusCode, 401)
	api.waitLog("connection failed", "no SPIFFE ID in the trust domain cluster.local")
	if _, err := r.call(issue(t, newCA(t, "other"), "web", meshIdentity("web")), "CONNECT", r.echo.String()); err == nil {
		t.Error("a client of another CA was answered")
	}
}

func TestMeshTrafficNeverFallsBackToPlaintext(t *testing.T) {
	r := startTrafficRig(t)
	third, far := meshWorkload("third", trafficThirdIP), meshWorkload("far", "127.0.7.4")
	far.Network = "elsewhere"
	far.NetworkGateway = &workloadpb.GatewayAddress{HboneMtlsPort: 1, Destination: &workloadpb.GatewayAddress_Address{
		Address: &workloadpb.NetworkAddress{Network: "elsewhere", Address: []byte{127, 0, 7, 5}},
	}}
	r.plane.put(meshService("far", "127.96.0.2", 80, 80, far), far, third)
	web := r.start(trafficNode{workload: r.web})
	// The workload itself would take a plain connection.
	wantTrafficRefused(web, r.echo.String(), 503, "HBONE peer", "connection refused")

	impostor := r.startPeer(trafficAPIIP, issue(t, r.ca, "third", meshIdentity("third")), nil)
	wantTrafficRefused(web, trafficService, 503, "is not for "+meshIdentity("api"))
	stranger := r.startPeer(trafficThirdIP, issue(t, newCA(t, "other"), "third", meshIdentity("third")), nil)
	wantTrafficRefused(web, trafficThirdIP+":80", 503, "is not signed by this bundle")
	wantEqual(t, "CONNECTs sent", len(impostor.seen())+len(stranger.seen()), 0)
	wantEqual(t, "TLS failures", trafficMetric(web, "istio_tcp_connections_failed_total", "response_flags=TLS_FAILURE"), 2)
	wantTrafficRefused(web, "127.96.0.2:80", 503, "double HBONE is not supported")
}

func TestMeshTrafficGoesThroughAWaypoint(t *testing.T) {
	r := startTrafficRig(t)
	waypoint := meshWorkload("waypoint", trafficThirdIP)
	waypoint.TunnelProtocol = workloadpb.Workload_NONE
	r.service.Waypoint = &workloadpb.GatewayAddress{HboneMtlsPort: 15008, Destination: &workloadpb.GatewayAddress_Hostname{
		Hostname: &workloadpb.NamespacedHostname{Namespace: meshNamespace, Hostname: "waypoint.shop.svc.cluster.local"},
	}}
	r.plane.put(meshService("waypoint", "127.96.0.2", 15008, uint16(must(strconv.Atoi(r.hbonePort))(t)), waypoint), waypoint, r.service)
	peer := r.startPeer(trafficThirdIP, issue(t, r.ca, "waypoint", meshIdentity("waypoint")), nil)
	wantTrafficEcho(r.start(trafficNode{workload: r.web}), trafficService)
	wantEqual(t, "authority", peer.last().Host, trafficService)
}

func TestMeshTrafficSandwich(t *testing.T) {
	r := startTrafficRig(t)
	inner := startTrafficEcho(t, "127.0.0.1")
	r.api.ApplicationTunnel = &workloadpb.ApplicationTunnel{Protocol: workloadpb.ApplicationTunnel_PROXY, Port: uint32(inner.Port())}
	r.plane.put(r.api)
	r.start(trafficNode{workload: r.api})
	identity := meshIdentity("web")
	got := must(r.call(issue(t, r.ca, "web", identity), "CONNECT", "127.96.0.9:443"))(t).finish(t, "ping")
	wantEqual(t, "up to the source port", got[:24], "\r\n\r\n\x00\r\nQUIT\n\x21\x11\x00"+string(rune(15+len(identity)))+"\x7f\x00\x00\x01\x7f\x60\x00\x09")
	wantEqual(t, "after it", got[26:], "\x01\xbb\xd0\x00"+string(rune(len(identity)))+identity+"pingbye")
}

func TestMeshTrafficIsCutByAPolicyPush(t *testing.T) {
	r := startTrafficRig(t)
	web, api := r.start(trafficNode{workload: r.web}), r.start(trafficNode{workload: r.api, redirected: r.echo.String()})
	tunnelled, plain := wantTrafficEcho(web, trafficService), dialRaw(t, api.address("to_plaintext"))
	wantEqual(t, "plaintext echoes", hboneSocketEchoes(plain), true)

	r.plane.put(meshPolicy("only-web", workloadpb.Authorization_ALLOW, "web"))
	wantTrafficCut(t, plain)
	wantTrafficReset(api, "to_plaintext")
	api.waitLog("connection failed", "entrance=redirect", "no ALLOW policy matches")
	wantEqual(t, "the allowed tunnel echoes", hboneSocketEchoes(tunnelled), true)

	r.plane.put(meshPolicy("not-web", workloadpb.Authorization_DENY, "web"))
	wantTrafficCut(t, tunnelled)
	api.waitLog("connection cut", "entrance=hbone", "shop/not-web")
	wantTrafficRefused(web, trafficService, 403, "401")
	waitTrafficMetric(api, 4, "istio_tcp_connections_closed_total", "response_flags=DENY")
	api.waitStat("mesh.connections_active", 0)

	r.plane.remove("shop/not-web")
	waitTrafficStatus(web, trafficService, 200)
}

func TestMeshTrafficWaitsForAListedPolicyAndItsOwnWorkload(t *testing.T) {
	r := startTrafficRig(t)
	r.plane.remove(r.api.GetUid())
	api, web := r.start(trafficNode{workload: r.api}), issue(t, r.ca, "web", meshIdentity("web"))
	wantEqual(t, "status once the wait is over", must(r.call(web, "CONNECT", r.echo.String()))(t).StatusCode, 503)
	api.waitLog("connection failed", "has sent no workload shop/api")
	api.waitStat("http.InboundHbone.downstream_rq_active", 0)

	answered := make(chan int)
	go func() {
		defer close(answered)
		if tunnel, err := r.call(web, "CONNECT", r.echo.String()); err == nil {
			answered <- tunnel.StatusCode
		}
	}()
	api.waitStat("http.InboundHbone.downstream_rq_active", 1)
	r.api.AuthorizationPolicies = []string{"shop/listed"}
	r.plane.put(r.api)
	wantEqual(t, "status", receive(t, "the answer", answered), 401)
	api.waitLog("connection failed", "has not arrived", "shop/listed")

	listed := meshPolicy("listed", workloadpb.Authorization_ALLOW, "web")
	listed.Scope = workloadpb.Authorization_WORKLOAD_SELECTOR
	r.plane.put(listed)
	eventually(t, "the tunnel is allowed", func() bool { return must(r.call(web, "CONNECT", r.echo.String()))(t).StatusCode == 200 })
}

func TestMeshTrafficOnDemand(t *testing.T) {
	r := startTrafficRig(t)
	r.plane.put(meshWorkload("third", trafficThirdIP))
	web := r.start(trafficNode{workload: r.web, fields: "on_demand: true"})
	r.start(trafficNode{workload: r.api, fields: "on_demand: true"})
	web.waitStat("mesh.workloads", 1)
	wantTrafficEcho(web, trafficService)
	wantTrafficEcho(web, startTrafficEcho(t, "127.0.0.1").String())
	wantEqual(t, "workloads held", web.stat("mesh.workloads"), 2)
	wantEqual(t, "tunnels", trafficMetric(web, "istio_tcp_connections_opened_total", "connection_security_policy=mutual_tls"), 1)
	r.plane.stop()
	wantTrafficEcho(web, trafficService)
}

func TestMeshTrafficToAnOutsidePeer(t *testing.T) {
	r := startTrafficRig(t)
	const identity = "spiffe://partner.example/gateway"
	partnerCA, idp, key := newCA(t, "partner"), &issuer{t: t, name: "https://idp.example.org"}, newKey(t, "k")
	subjectOf := func(req *http.Request) string {
		var claims jwt.Claims
		token, err := jwt.ParseSigned(strings.TrimPrefix(req.Header.Get("Authorization"), "Bearer "), []jose.SignatureAlgorithm{jose.ES256})
		if err != nil || token.Claims(key.Public(), &claims) != nil {
			return ""
		}
		return claims.Subject
	}
	partner := r.startPeer(trafficThirdIP, issue(t, partnerCA, "gateway", identity), func(req *http.Request) bool { return subjectOf(req) != "" })
	member := r.startPeer(trafficAPIIP, issue(t, r.ca, "api", meshIdentity("api")), nil)
	r.plane.put(meshService("ledger", "127.96.0.2", 80, 80))
	peer := func(fields string) string {
		return mapping(fields, "peer_address: "+trafficThirdIP+":"+r.hbonePort, "peer_identities: "+list(strconv.Quote(identity)), "ca_bundle: {name: partner}")
	}
	token := writeFile(t, "token", idp.bearer(key, "first", time.Hour))
	web := r.start(trafficNode{
		workload: r.web,
		secrets:  []string{staticToken("token", mapping("filename: "+token)), mapping("name: partner", "validation_context: {trusted_ca: "+inline(partnerCA.PEM())+"}")},
		fields: "outside_peers: " + list(
			peer(`cidrs: [127.8.0.0/16], hosts: ["*.partner.test", ledger.shop.svc.cluster.local], ports: [80], bearer_token: {name: token}`),
			peer("cidrs: [127.8.0.1, 127.0.0.1]"),
			peer("cidrs: [127.9.0.1], bearer_token: {name: absent, sds_config: {ads: {}, initial_fetch_timeout: 0.01s}}")),
	})
	wantTrafficRefused(web, "127.8.0.1:81", 403, "401")
	wantTrafficRefused(web, "localhost:81", 403, "401")
	wantTrafficRefused(web, "127.9.0.1:80", 503, "token is missing")
	wantEqual(t, "CONNECTs", len(partner.seen()), 2)

	held := wantTrafficEcho(web, "127.8.0.1:80")
	for target, authority := range map[string]string{"DB.partner.test.:80": "db.partner.test:80", "127.96.0.2:80": "ledger.shop.svc.cluster.local:80"} {
		wantTrafficEcho(web, target)
		wantEqual(t, "authority", partner.last().Host, authority)
	}
	wantEqual(t, "what the partner learns of the mesh", partner.last().Header.Get("Baggage")+partner.last().Header.Get("Forwarded"), "")

	r.replaceFile(token, idp.bearer(key, "second", time.Hour))
	eventually(t, "a CONNECT has the new token", func() bool {
		_ = wantTrafficEcho(web, "127.8.0.1:80").Close()
		return subjectOf(partner.last()) == "second"
	})
	wantEqual(t, "the tunnel from before the rotation echoes", hboneSocketEchoes(held), true)
	wantTrafficEcho(web, trafficService)
	wantEqual(t, "token at a peer in the mesh", member.last().Header.Get("Authorization"), "")
}

func TestMeshTrafficIsCutByARevocation(t *testing.T) {
	r := startTrafficRig(t)
	client, server := issue(t, r.ca, "web", meshIdentity("web")), issue(t, r.ca, "third", meshIdentity("third"))
	r.plane.put(meshWorkload("third", trafficThirdIP))
	peer := r.startPeer(trafficThirdIP, server, nil)
	crl := writeFile(t, "crl.pem", string(must(r.ca.Revoke())(t)))
	api := r.start(trafficNode{workload: r.api, fields: "crl: {name: crl}", secrets: []string{"{name: crl, validation_context: {crl: {filename: " + crl + "}}}"}})
	inbound, outbound := must(r.call(client, "CONNECT", r.echo.String()))(t), wantTrafficEcho(api, trafficThirdIP+":80")
	spared := must(r.call(issue(t, r.ca, "web", meshIdentity("web")), "CONNECT", r.echo.String()))(t)
	wantEqual(t, "status", inbound.StatusCode, 200)

	r.replaceFile(crl, string(must(r.ca.Revoke(client.TLS.Leaf, server.TLS.Leaf))(t)))
	waitTrafficMetric(api, 2, "istio_tcp_connections_closed_total", "response_flags=CERT_REVOKED")
	wantTrafficCut(t, inbound.Body)
	wantTrafficCut(t, outbound)
	wantEqual(t, "status afterwards", must(r.call(client, "CONNECT", r.echo.String()))(t).StatusCode, 401)
	wantTrafficRefused(api, trafficThirdIP+":80", 503, "is revoked")
	wantEqual(t, "CONNECTs to the revoked peer", len(peer.seen()), 1)
	wantEqual(t, "another client's tunnel", spared.finish(t, "ping"), "pingbye")
}

func TestMeshTrafficLoopGuards(t *testing.T) {
	r := startTrafficRig(t)
	own := "127.0.0.1:" + r.hbonePort
	api := r.start(trafficNode{workload: r.api, redirected: own})
	for listener, reason := range map[string][]string{
		"straight_outbound": {"direction=outbound", "was not redirected"}, "straight_plaintext": {"direction=inbound", "was not redirected"},
		"to_outbound": {"direction=outbound", "the proxy's own"}, "to_plaintext": {"direction=inbound", "the proxy's own"},
	} {
		wantTrafficReset(api, listener)
		api.waitLog(reason...)
	}
	wantTrafficRefused(api, own, 403, "the proxy's own")
	wantEqual(t, "status of a GET", newClient(t, api.address("connect"), h1, nil).get("/").status, 405)
}

func TestMeshTrafficReadinessAndDrain(t *testing.T) {
	r := startTrafficRig(t)
	r.plane.stop()
	api := launchProxy(t, r.bootstrap(trafficNode{workload: r.api}), "--drain-time-s", "60")
	eventually(t, "both types are awaited", func() bool {
		waiting := api.admin("/ready/waiting").body
		return strings.Contains(waiting, "waiting for: workloads and services") && strings.Contains(waiting, "waiting for: authorization policies")
	})
	r.plane.start()
	api.waitReady()

	web := r.start(trafficNode{workload: r.web})
	held := wantTrafficEcho(web, trafficService)
	if err := api.cmd.Process.Signal(syscall.SIGTERM); err != nil {
		t.Fatal(err)
	}
	waitTrafficStatus(web, trafficService, 503)
	wantEqual(t, "the open tunnel echoes", hboneSocketEchoes(held), true)
	_ = held.Close()
	receive(t, "the exit", api.exited)
}

func TestMeshTrafficInsistsOnItsCertificate(t *testing.T) {
	r := startTrafficRig(t)
	sds := startSDS(t)
	config := strings.NewReplacer(
		"certificate: {name: default}", "certificate: "+fromSDS("late", "initial_fetch_timeout: 0.01s"), "clusters: [", "clusters: ["+sds.cluster().String()+", ",
	).Replace(r.bootstrap(trafficNode{workload: r.web}))
	web := launchProxy(t, config)
	web.waitStat("mesh.workloads", 2)
	web.waitLog("late", "[warning]")
	wantContains(t, "/ready/waiting", web.admin("/ready/waiting").body, "waiting for: the mesh's certificate")
	sds.pushCertificate("late", issue(t, r.ca, "web", meshIdentity("web")))
	web.waitReady()
}

func TestMeshTrafficDNS(t *testing.T) {
	r := startTrafficRig(t)
	const identity = "spiffe://partner.example/gateway"
	partner := r.startPeer(trafficThirdIP, issue(t, r.ca, "gateway", identity), nil)
	node := trafficNode{workload: r.web, fields: joinNonEmpty([]string{
		"dns: " + mapping(`addresses: ["127.0.0.1:0"]`, "resolvers: "+list(strconv.Quote(closedAddress(t)))),
		"outside_peers: " + list(mapping(`hosts: [db.test, "*.partner.test"]`, "peer_address: "+trafficThirdIP+":"+r.hbonePort, "peer_identities: "+list(strconv.Quote(identity)))),
	})}
	web := r.start(node)
	address := regexp.MustCompile(`127\.0\.0\.1:\d+`).FindString(web.stderr.waitLine(t, "serving DNS"))
	lookUp := func(network, name string) string {
		resolver := net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) { return net.Dial(network, address) }}
		return must(resolver.LookupNetIP(t.Context(), "ip", name))(t)[0].String()
	}
	for _, network := range []string{"udp", "tcp"} {
		wantEqual(t, "address by "+network, lookUp(network, "api.shop.svc.cluster.local."), trafficVIP)
	}

	// A redirected connection has only the address that DNS gave for an outside peer's name.
	wantTrafficEcho(web, lookUp("udp", "A.partner.test.")+":80")
	wantEqual(t, "authority", partner.last().Host, "a.partner.test:80")
	node.workload, node.redirected = r.api, lookUp("udp", "db.test.")+":5432"
	wantEqual(t, "the address echoes at a new process", hboneSocketEchoes(dialRaw(t, r.start(node).address("to_outbound"))), true)
	wantEqual(t, "authority", partner.last().Host, "db.test:5432")
}

func TestMeshTrafficConfigurationErrors(t *testing.T) {
	r := startTrafficRig(t)
	validate := func(config string) string {
		output, err := sendling(t, "--mode", "validate", "-c", writeFile(t, "envoy.yaml", config)).CombinedOutput()
		if err == nil {
			t.Errorf("this was accepted:\n%s", config)
		}
		return string(output)
	}
	bad := r.bootstrap(trafficNode{workload: r.web, fields: `on_demand: true, dns: {addresses: [nowhere], resolvers: ["127.0.0.1:1"]}, crl: {name: ROOTCA},
		outside_peers: [{}, {cidrs: [10.0.0.0/33], hosts: ["a*"], ports: [70000]}]`})
	wantContains(t, "errors", validate(strings.ReplaceAll(bad, "\t", " ")), "needs the whole mesh", `"nowhere" is not an IP address and a port`, "has no revocation list",
		"no destination is listed", "no identity is listed", "is not a host and a port", "is not an address range", `"a*" is not a host name`, "70000 is not a port")
	wantContains(t, "errors", validate(mapping("bootstrap_extensions: "+list(trafficExtension("Mesh")))),
		"shared (per-node) mode is not supported", "no source is given", "HBONE is mutual TLS")
	wantContains(t, "errors", validate(gateway(listener{network: trafficExtension("Socks5")})), "this filter needs a mesh")
}

func TestMeshTrafficWithoutAControlPlane(t *testing.T) {
	r := startTrafficRig(t)
	r.start(trafficNode{workload: r.api})
	contents := "workloads: " + list(
		mapping("uid: web, name: web, namespace: shop, serviceAccount: web, protocol: HBONE", "workloadIps: "+list(trafficWebIP)),
		mapping("uid: api, name: api, namespace: shop, serviceAccount: api, protocol: HBONE", "workloadIps: "+list(trafficAPIIP)))
	web := startProxy(t, strings.Replace(r.bootstrap(trafficNode{workload: r.web}), "config_source: {ads: {}}", "contents: "+inline(contents), 1))
	wantTrafficEcho(web, r.echo.String())
	wantEqual(t, "connections to the peer", web.stat("mesh.peer_connections"), 1)
}

func TestMeshTrafficOutlivesALockOut(t *testing.T) {
	r := startTrafficRig(t)
	var lockedOut atomic.Bool
	r.plane = startMeshPlane(t, meshPlaneOptions{authenticate: func(context.Context) error {
		if lockedOut.Load() {
			return errors.New("locked out")
		}
		return nil
	}})
	r.plane.put(r.web, r.api, r.service)
	web := r.start(trafficNode{workload: r.web})
	r.start(trafficNode{workload: r.api})
	held := wantTrafficEcho(web, trafficService)

	lockedOut.Store(true)
	r.plane.dropStreams()
	eventually(t, "a stream is refused", func() bool { return r.plane.refusals() > 0 })
	r.plane.put(meshPolicy("not-web", workloadpb.Authorization_DENY, "web"))
	wantTrafficEcho(web, trafficService)
	wantEqual(t, "the open tunnel echoes", hboneSocketEchoes(held), true)

	lockedOut.Store(false)
	wantTrafficCut(t, held)
	eventually(t, "both proxies are back", func() bool { return len(r.plane.streams()) == 4 })
	wantEqual(t, "NACKs", len(r.plane.rejections()), 0)
}

func TestMeshTrafficNeedsAVerifiedClient(t *testing.T) {
	r := startTrafficRig(t)
	api := startProxy(t, strings.Replace(r.bootstrap(trafficNode{workload: r.api}), "validation_context_sds_secret_config: {name: ROOTCA}",
		"validation_context: {trust_chain_verification: ACCEPT_UNTRUSTED, trusted_ca: "+inline(r.ca.PEM())+"}", 1))
	stranger := issue(t, newCA(t, "other"), "web", meshIdentity("web"))
	wantEqual(t, "status", must(r.call(stranger, "CONNECT", r.echo.String()))(t).StatusCode, 401)
	api.waitLog("connection failed", "no verified certificate")
}

func TestMeshTrafficSandwichLetsNoPeerChooseALoopbackPort(t *testing.T) {
	r := startTrafficRig(t)
	r.api.ApplicationTunnel = &workloadpb.ApplicationTunnel{Protocol: workloadpb.ApplicationTunnel_PROXY}
	r.plane.put(r.api)
	api := r.start(trafficNode{workload: r.api})
	target := trafficAPIIP + ":" + strconv.Itoa(int(startTrafficEcho(t, "0.0.0.0").Port()))
	tunnel := must(r.call(issue(t, r.ca, "web", meshIdentity("web")), "CONNECT", target))(t)
	wantContains(t, "echo", tunnel.finish(t, "ping"), "QUIT", "pingbye")
	wantContains(t, "log", api.stderr.waitLine(t, "connection complete"), "dst.addr="+target)
}

func TestMeshTrafficOutlivesTheAgeLimitOfItsConnection(t *testing.T) {
	r := startTrafficRig(t)
	web := r.start(trafficNode{workload: r.web})
	startProxy(t, strings.Replace(r.bootstrap(trafficNode{workload: r.api}), "stat_prefix: InboundHbone",
		"stat_prefix: InboundHbone, drain_timeout: 0.1s, common_http_protocol_options: {max_connection_duration: 1s}", 1))
	held := wantTrafficEcho(web, trafficService)
	eventually(t, "tunnels move to a new handshake", func() bool {
		_ = wantTrafficEcho(web, trafficService).Close()
		return web.stat("mesh.peer_connections") > 2
	})
	wantEqual(t, "the first tunnel echoes", hboneSocketEchoes(held), true)
}
