package e2e

import (
	"bufio"
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/sendling/sendling/internal/egress/audit"
)

func gateMessage(name string, fields ...string) string {
	return mapping(`"@type": type.googleapis.com/sendling.egress.v1.`+name, joinNonEmpty(fields))
}

func gateListener(entrance string, routes ...string) listener {
	return listener{
		filters: []string{mapping("name: gate", "typed_config: "+gateMessage("Gate", entrance, "audit: stdout"))},
		manager: "upgrade_configs: [{upgrade_type: CONNECT}], http_protocol_options: {allow_absolute_url: true, accept_http_10: true}",
		routes:  routes,
	}
}

// gateRoutes send a destination's tunnels and requests to the cluster "up".
func gateRoutes(target string) string {
	state := fmt.Sprintf("filter_state: [{key: sendling.destination, string_match: {exact: %q}}]", target)
	settings := "typed_per_filter_config: {gate: " + gateMessage("GateRoute", fmt.Sprintf("upstream: %q", target), "passthrough: true") + "}"
	return mapping("match: {connect_matcher: {}, "+state+"}", settings, "route: {cluster: up, upgrade_configs: [{upgrade_type: CONNECT, connect_config: {}}]}") +
		", " + mapping("match: {prefix: /, "+state+"}", settings, "route: {cluster: up}")
}

// gateRequest takes headers as whole lines.
func gateRequest(method, target, host string, headers ...string) string {
	return strings.Join(append([]string{method + " " + target + " HTTP/1.1", "Host: " + host}, headers...), "\r\n") + "\r\n\r\n"
}

func gateBasic(user, password string) string {
	return "Proxy-Authorization: Basic " + base64.StdEncoding.EncodeToString([]byte(user+":"+password))
}

// gateConn is a connection to a proxy port, or a tunnel through one.
type gateConn struct {
	t *testing.T
	net.Conn
	reader *bufio.Reader
}

func dialGate(t *testing.T, address string) *gateConn {
	c := dialRaw(t, address)
	return &gateConn{t, c.TCPConn, c.reader}
}

func (c *gateConn) Read(p []byte) (int, error) { return c.reader.Read(p) }

func (c *gateConn) ask(request string) reply {
	c.t.Helper()
	must(io.WriteString(c, request))(c.t)
	resp := must(http.ReadResponse(c.reader, nil))(c.t)
	if strings.HasPrefix(request, "CONNECT") && resp.StatusCode == http.StatusOK {
		return reply{status: resp.StatusCode}
	}
	defer resp.Body.Close()
	return reply{status: resp.StatusCode, header: resp.Header, body: string(must(io.ReadAll(resp.Body))(c.t))}
}

func (c *gateConn) tunnel(target string, headers ...string) *gateConn {
	c.t.Helper()
	if r := c.ask(gateRequest("CONNECT", target, target, headers...)); r.status != http.StatusOK {
		c.t.Fatalf("CONNECT %s = %d %s", target, r.status, r.body)
	}
	return c
}

func (c *gateConn) startTLS(config *tls.Config) (*gateConn, error) {
	conn := tls.Client(c, config)
	return &gateConn{c.t, conn, bufio.NewReader(conn)}, conn.Handshake()
}

// gateAudit waits for the first audit line that holds all of the parts.
func gateAudit(p *proxy, parts ...string) audit.Line {
	p.t.Helper()
	text := p.stdout.waitLine(p.t, parts...)
	line, ok := audit.Parse([]byte(text))
	if !ok {
		p.t.Fatalf("this is no audit line: %s", text)
	}
	return line
}

func wantGateRefusal(t *testing.T, r reply, status int, reason audit.Reason, parts ...string) {
	t.Helper()
	wantEqual(t, "status", r.status, status)
	wantEqual(t, "content type", r.header.Get("Content-Type"), "text/plain")
	wantEqual(t, "sniffing", r.header.Get("X-Content-Type-Options"), "nosniff")
	wantContains(t, "Proxy-Status", r.header.Get("Proxy-Status"), "sendling; error=", string(reason))
	wantContains(t, "the refusal", r.body, parts...)
}

func TestGateGoesByTheTargetAndNotByHost(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, nil)
	l := gateListener("proxy: {}", gateRoutes("api.test:80"), gateRoutes("api.test:443"))
	l.manager += ", internal_address_config: {cidr_ranges: [{address_prefix: 10.0.0.0, prefix_len: 8}]}"
	p := startProxy(t, gateway(l, u.cluster(h1)))
	c := dialGate(t, p.address("in"))

	c.ask(gateRequest("GET", "http://API.test.:80/a%2fb/../c?key="+newSecret(), "other.test", gateBasic("a", "b"),
		"Proxy-Connection: keep-alive", "X-Forwarded-Host: other.test", "X-Forwarded-For: 10.0.0.1", "X-Envoy-Upstream-Rq-Timeout-Ms: 9000")).want(t, 200, "ok")
	seen := u.last(t)
	wantEqual(t, "Host", seen.Host, "api.test")
	wantContains(t, "target", seen.RequestURI, "/a%2fb/../c?key=")
	wantEqual(t, "the route's timeout", seen.Header.Get("X-Envoy-Expected-Rq-Timeout-Ms"), "15000")
	for _, name := range []string{"Proxy-Authorization", "Proxy-Connection", "X-Forwarded-Host", "X-Forwarded-Proto", "X-Envoy-Internal"} {
		wantEqual(t, name, seen.Header.Get(name), "")
	}
	line := gateAudit(p, `"allow"`)
	wantEqual(t, "audit", fmt.Sprintln(line.Client, line.Method, line.Destination, line.Path, line.Upstream, line.Status),
		fmt.Sprintln(c.LocalAddr(), "GET api.test:80 /a%2fb/../c api.test:80 200"))

	c.ask(gateRequest("GET", "https://api.test:443/", "api.test")).want(t, 200, "ok")
	wantEqual(t, "Host", u.last(t).Host, "api.test")
	wantGateRefusal(t, c.ask(gateRequest("GET", "http://other.test/", "api.test")), 403, audit.HostNotListed, "- host: other.test:80\n")
	wantGateRefusal(t, c.ask(gateRequest("GET", "/", "api.test")), 400, audit.BadTarget, "HTTPS_PROXY")
	wantGateRefusal(t, c.ask(gateRequest("GET", "http://0x7f.1/", "api.test")), 400, audit.BadTarget, "four decimal numbers")
	wantEqual(t, "requests upstream", len(u.seen()), 2)
	wantEqual(t, "denials", p.stat("http.in.egress.denied"), 3)

	python := dialGate(t, p.address("in"))
	wantEqual(t, "CONNECT without Host", python.ask("CONNECT api.test:80 HTTP/1.0\r\n\r\n").status, 200)
	python.ask(gateRequest("GET", "/", "api.test")).want(t, 200, "ok")
}

// Scenario 17.
func TestGateChallengesOnAConnectionThatStaysUsable(t *testing.T) {
	t.Parallel()
	u, password := startUpstream(t, nil), newSecret()
	p := startProxy(t, bootstrap{
		listeners: []listener{gateListener("proxy: {callers: {git: {password: {name: password}}}}", gateRoutes("api.test:80"))},
		clusters:  []cluster{u.cluster(h1)}, secrets: []string{staticToken("password", inline(password))},
	}.String())

	c := dialGate(t, p.address("in"))
	for _, shown := range []string{"Accept: */*", gateBasic("git", password+"x"), gateBasic("other", password), gateBasic("git", ""), "Proxy-Authorization: Basic !"} {
		r := c.ask(gateRequest("CONNECT", "api.test:80", "api.test:80", shown))
		wantGateRefusal(t, r, 407, audit.Unauthenticated)
		wantEqual(t, "challenge", r.header.Get("Proxy-Authenticate"), `Basic realm="sendling"`)
	}
	c.tunnel("api.test:80", gateBasic("git", password)).ask(gateRequest("GET", "/", "api.test")).want(t, 200, "ok")
	wantEqual(t, "caller", gateAudit(p, `"allow"`).Caller, "git")

	// What was meant for the tunnel must not be taken for a request to the proxy.
	eager := dialGate(t, p.address("in"))
	wantEqual(t, "status", eager.ask(gateRequest("CONNECT", "api.test:80", "api.test:80")+gateRequest("GET", "http://api.test/", "api.test", gateBasic("git", password))).status, 407)
	wantEqual(t, "what follows", string(must(io.ReadAll(eager))(t)), "")
	wantEqual(t, "requests upstream", len(u.seen()), 1)
}

func TestGateCutsATunnelWhoseTLSNamesAnotherHost(t *testing.T) {
	t.Parallel()
	ca := newCA(t, "root")
	u := startTLSUpstream(t, serverTLS(issue(t, ca, "api.test"), nil), nil)
	p := startProxy(t, gateway(gateListener("proxy: {}", gateRoutes("api.test:443")), u.cluster(h1)))

	own := must(dialGate(t, p.address("in")).tunnel("api.test:443").startTLS(&tls.Config{ServerName: "API.test", RootCAs: ca.Pool()}))(t)
	own.ask(gateRequest("GET", "/", "api.test")).want(t, 200, "ok")
	if _, err := dialGate(t, p.address("in")).tunnel("api.test:443").startTLS(&tls.Config{ServerName: "other.test", InsecureSkipVerify: true}); err == nil {
		t.Error("a handshake for another host went through")
	}
	line := gateAudit(p, `"deny"`)
	wantEqual(t, "reason", line.Reason, audit.ServerNameMismatch)
	wantContains(t, "detail", line.Detail, "api.test:443", "other.test")
}

func TestGateLetsAServerSpeakFirst(t *testing.T) {
	t.Parallel()
	l := must(net.Listen("tcp", "127.0.0.1:0"))(t)
	t.Cleanup(func() { _ = l.Close() })
	go func() {
		if conn, err := l.Accept(); err == nil {
			defer conn.Close()
			_ = conn.SetDeadline(time.Now().Add(patience))
			_, _ = io.Copy(conn, io.MultiReader(strings.NewReader("220 ready\n"), conn))
		}
	}()
	p := startProxy(t, gateway(gateListener("proxy: {}", gateRoutes("mail.test:25")), cluster{endpoints: []string{l.Addr().String()}}))
	c := dialGate(t, p.address("in")).tunnel("mail.test:25")
	wantEqual(t, "greeting", must(c.reader.ReadString('\n'))(t), "220 ready\n")
	must(io.WriteString(c, "\n"))(t)
	wantEqual(t, "echo of one byte", must(c.reader.ReadString('\n'))(t), "\n")
}

func TestGateLocalPortKeepsWebPagesOut(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, nil)
	open := gateListener(`local: {destination: "api.test:443", any_host: true}`, gateRoutes("api.test:443"))
	open.name = "open"
	p := startProxy(t, bootstrap{
		listeners: []listener{gateListener(`local: {destination: "api.test:443"}`, gateRoutes("api.test:443")), open}, clusters: []cluster{u.cluster(h1)},
	}.String())
	c := p.client(h1)
	c.get("/").want(t, 200, "ok")
	wantEqual(t, "Host", u.last(t).Host, "api.test")
	c.get("/", "Host", "localhost:1", "Origin", "http://localhost:3000").want(t, 200, "ok")
	wantGateRefusal(t, c.get("/", "Host", "rebound.test"), 421, audit.HostMismatch)
	wantGateRefusal(t, c.get("/", "Origin", "https://page.test"), 403, audit.WebPage)
	wantGateRefusal(t, c.get("/", "Sec-Fetch-Site", "cross-site"), 403, audit.WebPage)
	wantGateRefusal(t, dialGate(t, p.address("in")).ask(gateRequest("CONNECT", "localhost:1", "localhost:1")), 400, audit.BadTarget)
	wantEqual(t, "requests upstream", len(u.seen()), 2)
	newClient(t, p.address("open"), h1, nil).get("/", "Host", "sidecar.test").want(t, 200, "ok")
}

func TestGateTakesNoNameFromAnUntrustedCertificate(t *testing.T) {
	t.Parallel()
	u, ca := startUpstream(t, nil), newCA(t, "root")
	l := gateListener("proxy: {callers: {batch: {certificate: batch.test}}}", gateRoutes("api.test:80"))
	l.tls = "common_tls_context: " + mapping(inlineCertificate(issue(t, ca, "proxy.test")),
		"validation_context: {trust_chain_verification: ACCEPT_UNTRUSTED, trusted_ca: "+inline(ca.PEM())+"}")
	p := startProxy(t, gateway(l, u.cluster(h1)))
	c := must(dialGate(t, p.address("in")).startTLS(&tls.Config{
		ServerName: "proxy.test", RootCAs: ca.Pool(), Certificates: []tls.Certificate{issue(t, newCA(t, "other"), "batch.test").TLS},
	}))(t)
	wantGateRefusal(t, c.ask(gateRequest("GET", "http://api.test/", "api.test")), 407, audit.Unauthenticated)
}
