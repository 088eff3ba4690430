package e2e

import (
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/miekg/dns"

	"github.com/sendling/sendling/internal/mesh/workloadpb"
)

// serveMeshTestNames answers A queries for one name.
func (h *netHost) serveMeshTestNames(address, name, ip string) {
	server := &dns.Server{Handler: dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		answer := new(dns.Msg).SetReply(query)
		answer.RecursionAvailable = true
		if question := query.Question[0]; question.Name == name && question.Qtype == dns.TypeA {
			answer.Answer = []dns.RR{&dns.A{Hdr: dns.RR_Header{Name: name, Rrtype: dns.TypeA, Class: dns.ClassINET}, A: net.ParseIP(ip)}}
		}
		_ = w.WriteMsg(answer)
	})}
	h.do(func() { server.PacketConn = must(net.ListenPacket("udp4", address))(h.t) })
	go func() { _ = server.ActivateAndServe() }()
	h.t.Cleanup(func() { _ = server.PacketConn.Close() })
}

// askForMeshName sends an A query as the workload would, and returns the one address.
func (h *netHost) askForMeshName(network, server, name string) string {
	h.t.Helper()
	var answer *dns.Msg
	var err error
	h.do(func() {
		answer, _, err = (&dns.Client{Net: network, Timeout: patience}).Exchange(new(dns.Msg).SetQuestion(name, dns.TypeA), server)
	})
	if err != nil || len(answer.Answer) != 1 {
		h.t.Fatalf("%s from %s: %v\n%v", name, server, err, answer)
	}
	return answer.Answer[0].(*dns.A).A.String()
}

// joinMesh runs the binary as deploy/ does, with the host's own resolv.conf.
func (h *netHost) joinMesh(environment []string, nameServer string) (p *proxy) {
	t := h.t
	h.nft(string(must(os.ReadFile("../deploy/sendling.nft"))(t)))
	for line := range strings.Lines(string(must(os.ReadFile("../deploy/sendling-mesh.service"))(t))) {
		if variables, ok := strings.CutPrefix(line, "Environment="); ok {
			environment = append(environment, strings.Fields(strings.ReplaceAll(variables, "%S", t.TempDir()))...)
		}
	}
	cmd := meshCommand(t, append(environment, "CONNECTION_TERMINATION_DEADLINE=0s"))
	cmd.Path, cmd.SysProcAttr = must(exec.LookPath("sh"))(t), &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	cmd.Args = append([]string{"sh", "-c", `mount --bind "$0" /etc/resolv.conf && exec "$@"`, writeFile(t, "resolv.conf", "nameserver "+nameServer)}, cmd.Args...)
	exposed := h.expose(func() string { return "127.0.0.1:15000" })
	h.do(func() { p = launchMeshCommand(t, cmd) })
	p.adminURL = "http://" + exposed
	p.waitReady()
	return p
}

func TestMeshedHostsUnderTheDeployedRules(t *testing.T) {
	inOwnNetwork(t, func(t *testing.T) {
		web, api := joinedHosts(t)
		outside := newNetHost(t)
		web.join([]string{"10.9.1.2/24"}, outside, []string{"10.9.1.1/24"})
		api.join([]string{"10.9.2.2/24"}, outside, []string{"10.9.2.1/24"})
		web.ip("route add default via 10.9.1.1")
		web.ip("-6 route add default via fd09::2")
		api.ip("route add default via 10.9.2.1")

		// Only a marked query reaches the server that knows istiod, and only a marked connection istiod.
		outside.serveMeshTestNames("10.9.1.1:53", "istiod.test.", "10.9.1.1")
		outside.serveMeshTestNames("10.9.1.1:5353", "www.test.", "10.9.1.1")
		istiod := startMockIstiod(t, func() net.Listener { return outside.listen("10.9.1.1:15012") })
		tokens := &http.Server{Handler: istiod.serveTokens("web")}
		go func(l net.Listener) { _ = tokens.Serve(l) }(outside.listen("10.9.1.1:8181"))
		t.Cleanup(func() { _ = tokens.Close() })
		webWorkload, apiWorkload := meshWorkload("web", "10.9.0.1"), meshWorkload("api", "10.9.0.2")
		webWorkload.Addresses = append(webWorkload.Addresses, netip.MustParseAddr("fd09::1").AsSlice())
		apiWorkload.Addresses = append(apiWorkload.Addresses, netip.MustParseAddr("fd09::2").AsSlice())
		service := meshService("api", "10.96.0.1", 80, 8080, apiWorkload)
		service.Addresses = append(service.Addresses, &workloadpb.NetworkAddress{Address: netip.MustParseAddr("fd96::1").AsSlice()})
		istiod.put(webWorkload, apiWorkload, service)

		api.serveWord(":8080", "api")
		api.serveWord(":22", "ssh")
		outside.serveWord("10.9.1.1:80", "outside")
		older := outside.dial("10.9.2.2:8080")
		join := func(h *netHost, name string, token ...string) *proxy {
			environment := append(istiodEnvironment("istiod.test:15012", istiod.roots, name), "SENDLING_DNS_RESOLVERS=10.9.1.1:5353")
			return h.joinMesh(append(environment, token...), "10.9.1.1")
		}
		webProxy := join(web, "web", "TOKEN_URL=http://istiod.test:8181", "TOKEN_HEADER_METADATA_FLAVOR=Test")
		apiProxy := join(api, "api", "AUTH_TOKEN="+istiod.token("api", "istio-ca", patience))
		older.ask().want(t, 200, "api")

		const opened = "istio_tcp_connections_opened_total"
		open := web.dial("10.96.0.1:80")
		open.ask().want(t, 200, "api")
		for _, target := range []string{"[fd96::1]:80", "10.9.0.2:8080", "[fd09::2]:8080"} {
			web.dial(target).ask().want(t, 200, "api")
		}
		for _, via := range [][2]string{{"udp", "10.9.1.1:53"}, {"tcp", "10.9.1.1:53"}, {"udp", "[fd09::2]:53"}} {
			web.dial(web.askForMeshName(via[0], via[1], service.GetHostname()+".")+":80").ask().want(t, 200, "api")
		}
		waitTrafficMetric(apiProxy, 7, opened, "source_principal="+meshIdentity("web"), "connection_security_policy=mutual_tls")
		web.dial(web.askForMeshName("udp", "10.9.1.1:53", "www.test.")+":80").ask().want(t, 200, "outside")
		plaintext := outside.dial("10.9.2.2:8080")
		plaintext.ask().want(t, 200, "api")

		istiod.put(meshPolicy("nobody", workloadpb.Authorization_ALLOW, "someone-else"))
		wantTrafficCut(t, open)
		wantTrafficCut(t, plaintext)
		wantLeftAlone := func() {
			t.Helper()
			web.dial("10.9.0.2:22").ask().want(t, 200, "ssh")
			web.dial("[fd09::2]:22").ask().want(t, 200, "ssh")
			outside.dial("10.9.2.2:22").ask().want(t, 200, "ssh")
			api.dial("127.0.0.1:8080").ask().want(t, 200, "api")
			api.dial("10.9.0.2:8080").ask().want(t, 200, "api")
		}
		wantLeftAlone()
		outside.dial("10.9.2.2:15021").send("GET /healthz/ready HTTP/1.1\r\nHost: api\r\n\r\n").reply().want(t, 200, "ready\n")
		wantContains(t, "metrics", outside.dial("10.9.2.2:15020").send("GET /metrics HTTP/1.1\r\nHost: api\r\n\r\n").reply().body, `response_flags="DENY"`)

		webProxy.stopAndInspect()
		apiProxy.stopAndInspect()
		wantLeftAlone()
		for from, target := range map[*netHost]string{web: "10.9.1.1:80", outside: "10.9.2.2:8080"} {
			from.do(func() {
				if conn, err := net.DialTimeout("tcp", target, patience); err == nil {
					_ = conn.Close()
					t.Errorf("%s was reached although the proxy is down", target)
				}
			})
		}
	})
}
