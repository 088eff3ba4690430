package e2e

import (
	"bufio"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
)

func protocolPreserveCase(fields string) string {
	return "header_key_format: {stateful_formatter: " +
		extension("preserve_case", "http.header_formatters.preserve_case.v3.PreserveCaseFormatterConfig", fields) + "}"
}

// protocolReadHead returns a message's head as it was written.
func protocolReadHead(r *bufio.Reader) (head string) {
	for !strings.HasSuffix(head, "\r\n\r\n") {
		line, err := r.ReadString('\n')
		if head += line; err != nil {
			break
		}
	}
	return head
}

// protocolRawUpstream answers each connection's first request with response, and passes on its head.
func protocolRawUpstream(t *testing.T, response string) (address string, heads <-chan string) {
	l, seen := must(net.Listen("tcp", "127.0.0.1:0"))(t), make(chan string, 16)
	t.Cleanup(func() { _ = l.Close() })
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			seen <- protocolReadHead(bufio.NewReader(conn))
			_, _ = io.WriteString(conn, response)
			_ = conn.Close()
		}
	}()
	return l.Addr().String(), seen
}

func TestPreserveCase(t *testing.T) {
	t.Parallel()
	address, heads := protocolRawUpstream(t, "HTTP/1.1 200 Just Fine\r\nX-rePLY: 1\r\nCONTENT-length: 0\r\nConnection: close\r\n\r\n")
	p := startProxy(t, bootstrap{
		listeners: []listener{
			{manager: "http_protocol_options: " + mapping(protocolPreserveCase("formatter_type_on_envoy_headers: PROPER_CASE")),
				routes: []string{"{match: {prefix: /, headers: [{name: x-odd, present_match: true}]}, route: {cluster: up}}"}},
			{name: "plain"},
			{name: "injecting", filters: []string{injector("{name: token}")}},
		},
		clusters: []cluster{{endpoints: []string{address}, protocolOptions: protocolPreserveCase("forward_reason_phrase: true")}},
		secrets:  []string{staticToken("token", inline(newSecret()))},
	}.String())
	ask := func(listener string) (sent, got string) {
		conn := dialRaw(t, p.address(listener)).send("GET / HTTP/1.1\r\nHOST: a\r\nx-oDD: 1\r\nX-ODD: 2\r\n\r\n")
		return receive(t, "the request", heads), protocolReadHead(conn.reader)
	}

	sent, got := ask("in")
	wantContains(t, "the request", sent, "\nHOST: a\r", "\nx-oDD: 1\r\nx-oDD: 2\r", "\nX-Request-Id: ")
	wantContains(t, "the response", got, " 200 Just Fine\r", "\nX-rePLY: 1\r", "\nCONTENT-length: 0\r", "\nserver: envoy\r")
	sent, _ = ask("plain")
	wantContains(t, "a request from another listener", sent, "\nhost: a\r", "\nx-odd: 1\r", "\nx-request-id: ")
	_, got = ask("injecting")
	wantContains(t, "the response to a request with a credential", got, " 200 OK\r")
}

func TestIgnoredUpgradesAndObsoleteText(t *testing.T) {
	t.Parallel()
	u := startUpstream(t, nil)
	p := startProxy(t, bootstrap{
		listeners: []listener{
			{manager: "http_protocol_options: {ignore_http_11_upgrade: [{prefix: odd/}]}, http2_protocol_options: {disallow_obs_text: true}"},
			{name: "plain"},
		},
		clusters: []cluster{u.cluster(h1)},
	}.String())
	c, plain := p.client(h1), newClient(t, p.address("plain"), h1, nil)
	c.get("/", "Connection", "upgrade", "Upgrade", "odd/1, odd/2").want(t, 200, "ok")
	wantEqual(t, "upgrade", u.last(t).Header.Get("Upgrade"), "")
	c.get("/", "Connection", "upgrade", "Upgrade", "odd/1, other").want(t, 403, "")
	plain.get("/", "Connection", "upgrade", "Upgrade", "odd/1").want(t, 403, "")

	newClient(t, p.address("plain"), h2, nil).get("/", "X-Name", "caf\xe9").want(t, 200, "ok")
	c = p.client(h2)
	c.get("/").want(t, 200, "ok")
	if got, err := c.try(c.request(http.MethodPost, "/", io.MultiReader(strings.NewReader("a")), "X-Name", "caf\xe9")); err == nil {
		t.Errorf("a value beyond ASCII got %d", got.status)
	}
}

func TestTicketKeysFromSDS(t *testing.T) {
	t.Parallel()
	ca, sds := newCA(t, "CA"), startSDS(t)
	key := func(letter string) string { return secretMark + strings.Repeat(letter, 80-len(secretMark)) }
	push := func(letter string) {
		sds.push(&tlsv3.Secret{Name: "keys", Type: &tlsv3.Secret_SessionTicketKeys{SessionTicketKeys: &tlsv3.TlsSessionTicketKeys{
			Keys: []*corev3.DataSource{inlineBytes([]byte(key(letter)))},
		}}})
	}
	push("a")
	common := "common_tls_context: " + mapping(inlineCertificate(issue(t, ca, "a.test")))
	p := startProxy(t, bootstrap{
		listeners: []listener{
			{tls: common + ", session_ticket_keys_sds_secret_config: " + fromSDS("keys")},
			{name: "twin", tls: common + ", session_ticket_keys: {keys: " + list(inline(key("a"))) + "}"},
		},
		clusters: []cluster{startUpstream(t, nil).cluster(h1), sds.cluster()},
	}.String())
	config := &tls.Config{ServerName: "a.test", RootCAs: ca.Pool(), ClientSessionCache: tls.NewLRUClientSessionCache(1)}
	resumes := func(listener string) bool {
		c := newClient(t, p.address(listener), h1, config)
		resp := must(c.http.Get(c.base))(t)
		defer resp.Body.Close()
		return resp.TLS.DidResume
	}
	wantEqual(t, "the first session resumed", resumes("in"), false)
	wantEqual(t, "it resumed on another listener", resumes("twin"), true)
	push("b")
	p.waitStat("sds.keys.update_success", 2)
	wantEqual(t, "it resumed once its key was gone", resumes("in"), false)
}
