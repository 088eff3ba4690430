package e2e

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/coder/websocket"
)

const tokenFromFile = "secrets: {api: {file: token}}"

func entryFor(api *upstream, fields string) string {
	return fmt.Sprintf(`upstreams: [{host: %q, ca: roots.pem, %s}]`, api.address(), fields)
}

func TestAShortFileAddsItsCredentialAndNothingElse(t *testing.T) {
	t.Parallel()
	f := newEgressFolder(t)
	api := f.startAPI(nil)
	e := f.serve(tokenFromFile, entryFor(api, "bearer: api"))
	for _, via := range []protocol{h1, h2} {
		reply := e.clientOf(api.URL, via, nil).get("/a?b", "Authorization", "theirs", "Proxy-Authorization", "theirs", "User-Agent", "test")
		reply.want(t, 200, "ok")
		got := api.last(t)
		wantEqual(t, "request", got.Host+got.RequestURI, api.address()+"/a?b")
		wantEqual(t, "headers upstream", fmt.Sprint(got.Header), fmt.Sprintf("map[Authorization:[Bearer %s] User-Agent:[test]]", f.token))
		wantEqual(t, "headers of the reply", fmt.Sprint(slices.Sorted(maps.Keys(reply.header))), "[Content-Length Content-Type Date]")
	}
}

func TestOnlyHostsWithACredentialOrRulesAreIntercepted(t *testing.T) {
	t.Parallel()
	f := newEgressFolder(t)
	open, ruled := f.startAPI(nil), f.startAPI(nil)
	e := f.serve("upstreams:", "- host: "+open.address(), "- {host: '"+ruled.address()+"', ca: roots.pem, allow: [GET /**]}")
	for api, issuer := range map[*upstream]string{open: "APIs", ruled: "Sendling interception CA"} {
		resp := must(e.clientOf(api.URL, h2, nil).http.Get(api.URL))(t)
		resp.Body.Close()
		wantEqual(t, "status", resp.StatusCode, 200)
		wantContains(t, "issuer", resp.TLS.PeerCertificates[0].Issuer.CommonName, issuer)
	}
}

func TestACredentialGoesOnlyOverTLSThatIsVerifiedForItsHost(t *testing.T) {
	t.Parallel()
	f := newEgressFolder(t)
	for name, api := range map[string]*upstream{
		"another name": startTLSUpstream(t, serverTLS(issue(t, f.ca, "other.test"), nil), nil),
		"another CA":   newEgressFolder(t).startAPI(nil),
		"no TLS":       startUpstream(t, nil),
	} {
		e := f.serve(tokenFromFile, entryFor(api, "bearer: api"))
		for _, scheme := range []string{"https://", "http://"} {
			if status := e.clientOf(scheme+api.address(), h1, nil).get("/").status; status < 500 || len(api.seen()) > 0 {
				t.Errorf("%s, asked by %s: status %d, and %d requests arrived", name, scheme, status, len(api.seen()))
			}
		}
	}
	plain := startUpstream(t, nil)
	e := f.serve(tokenFromFile, "upstreams: [{host: '"+plain.address()+"', plaintext: true, bearer: api}]")
	e.clientOf(plain.URL, h1, nil).get("/").want(t, 200, "ok")
	wantEqual(t, "with the opt-in", plain.last(t).Header.Get("Authorization"), "Bearer "+f.token)
}

func TestANameThatResolvesToLoopbackNeedsLeave(t *testing.T) {
	t.Parallel()
	f := newEgressFolder(t)
	api := f.startAPI(nil)
	host := strings.Replace(api.address(), "127.0.0.1", "localhost", 1)
	for fields, want := range map[string]int{
		"": 403, "allow_addresses: [127.0.0.2]": 403, "allow_addresses: [127.0.0.0/30]": 200, "allow_private: true": 200,
	} {
		e := f.serve(tokenFromFile, "upstreams: [{host: '"+host+"', ca: roots.pem, bearer: api, "+fields+"}]")
		wantEqual(t, "status with "+fields, e.clientOf("https://"+host, h1, nil).get("/").status, want)
	}
	wantEqual(t, "requests that arrived", len(api.seen()), 2)
}

func TestEachFormOfCredentialWithAClientCertificateAndALocalPort(t *testing.T) {
	t.Parallel()
	f := newEgressFolder(t)
	api, ours := startTLSUpstream(t, serverTLS(f.apiLeaf(), f.ca), nil), issue(t, f.ca, "workload")
	f.put("tls.crt", string(ours.CertPEM))
	f.put("tls.key", string(ours.KeyPEM))
	e := f.serve(tokenFromFile, entryFor(api, `local_port: 0, client_cert: {cert: tls.crt, key: tls.key}, basic: {user: me, password: api},
  header: {name: X-Key, prefix: "key ", secret: api}, query: {name: k, secret: api}, placeholder: {header: X-Mine, secret: api}`))
	newClient(t, e.address("local/"+api.address()), h1, nil).get("/p?a=1", "X-Mine", "<sendling-placeholder-api>").want(t, 200, "ok")
	got := api.last(t)
	user, password, _ := got.BasicAuth()
	wantEqual(t, "what arrived",
		strings.Join([]string{got.TLS.PeerCertificates[0].Subject.CommonName, got.Host, got.RequestURI, user, password, got.Header.Get("X-Key"), got.Header.Get("X-Mine")}, " "),
		strings.ReplaceAll("workload "+api.address()+" /p?a=1&k=TOKEN me TOKEN key TOKEN <TOKEN>", "TOKEN", f.token))
}

func TestAWebSocketCarriesTheCredential(t *testing.T) {
	t.Parallel()
	f := newEgressFolder(t)
	api := f.startAPI(func(w http.ResponseWriter, r *http.Request) {
		if conn, err := websocket.Accept(w, r, nil); err == nil {
			_ = conn.Write(r.Context(), websocket.MessageText, fmt.Append(nil, r.Header.Get("Authorization") == "Bearer "+f.token))
			_ = conn.Close(websocket.StatusNormalClosure, "")
		}
	})
	c := f.serve(tokenFromFile, entryFor(api, "bearer: api")).clientOf(api.URL, h1, nil)
	conn, _, err := websocket.Dial(t.Context(), api.URL, &websocket.DialOptions{HTTPClient: c.http})
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = conn.CloseNow() }()
	_, answer, _ := conn.Read(t.Context())
	wantEqual(t, "authorised", string(answer), "true")
}

func TestASecretFromATokenServer(t *testing.T) {
	t.Parallel()
	f, next := newEgressFolder(t), newSecret()
	server := newTokenDaemon(t, "token", f.token).start("secrets: {billing: {file: token}}", "grants: [{to: {uid: ME}, secrets: [billing]}]")
	api := f.startAPI(nil)
	c := f.serve("secrets: {api: {sds: {address: 'unix://"+server.socket()+"', name: billing}}}", entryFor(api, "bearer: api")).clientOf(api.URL, h2, nil)
	for _, token := range []string{f.token, next} {
		server.write("token", token)
		eventually(t, "the token is sent", func() bool {
			return c.get("/").status == 200 && api.last(t).Header.Get("Authorization") == "Bearer "+token
		})
	}
}

func TestAnUpstreamBehindAParentProxy(t *testing.T) {
	t.Parallel()
	f := newEgressFolder(t)
	api := startTLSUpstream(t, serverTLS(f.apiLeaf("api.test"), nil), nil)
	parent := startUpstream(t, func(w http.ResponseWriter, _ *http.Request) {
		outer, _, _ := http.NewResponseController(w).Hijack()
		defer outer.Close()
		if inner, err := net.Dial("tcp", api.address()); err == nil {
			defer inner.Close()
			_, _ = io.WriteString(outer, "HTTP/1.1 200 OK\r\n\r\n")
			go func() { _, _ = io.Copy(outer, inner) }()
			_, _ = io.Copy(inner, outer)
		}
	})
	e := f.serve(tokenFromFile, "proxy: {address: '"+parent.address()+"'}", "upstreams: [{host: api.test, ca: roots.pem, bearer: api}]")
	e.clientOf("https://api.test", h2, nil).get("/").want(t, 200, "ok")
	wantEqual(t, "asked of the parent", parent.last(t).RequestURI+parent.last(t).Header.Get("Authorization"), "api.test:443")
	wantEqual(t, "at the host", api.last(t).Host+" "+api.last(t).Header.Get("Authorization"), "api.test Bearer "+f.token)
}

func TestAnUpstreamBehindAnHBONEPeer(t *testing.T) {
	t.Parallel()
	f := newEgressFolder(t)
	api, ours := startTLSUpstream(t, serverTLS(f.apiLeaf("api.test"), nil), nil), issue(t, f.ca, "us", "spiffe://test/us")
	f.put("us.pem", string(ours.CertPEM)+string(ours.KeyPEM))
	peer := startTLSUpstream(t, serverTLS(issue(t, f.ca, "peer", "spiffe://test/peer"), f.ca), func(w http.ResponseWriter, r *http.Request) {
		inner, err := net.Dial("tcp", api.address())
		if err != nil {
			return
		}
		go func() {
			_, _ = io.Copy(inner, r.Body)
			inner.Close()
		}()
		for chunk := make([]byte, 4096); err == nil; {
			_ = http.NewResponseController(w).Flush()
			var n int
			n, err = inner.Read(chunk)
			_, _ = w.Write(chunk[:n])
		}
	})
	e := f.serve(tokenFromFile, "upstreams: [{host: api.test, ca: roots.pem, bearer: api, hbone: {peer: '"+peer.address()+
		"', identity: 'spiffe://test/peer', client_cert: {cert: us.pem}, ca: roots.pem}}]")
	e.clientOf("https://api.test", h1, nil).get("/").want(t, 200, "ok")
	wantEqual(t, "asked of the peer", peer.last(t).Host+peer.last(t).Header.Get("Authorization"), "api.test:443")
	wantEqual(t, "at the host", api.last(t).Header.Get("Authorization"), "Bearer "+f.token)
}

func TestThePrintedBootstrapServesAlikeAndHoldsNoSecret(t *testing.T) {
	t.Parallel()
	f := newEgressFolder(t)
	api := f.startAPI(nil)
	printed := string(must(sendling(t, "config", "print", "-c", f.configure(tokenFromFile, entryFor(api, "bearer: api, allow: [GET /a]"))).Output())(t))
	wantNoSecret(t, "the printed bootstrap", printed)
	c := (&egress{proxy: startProxy(t, printed), files: f}).clientOf(api.URL, h1, nil)
	c.get("/a").want(t, 200, "ok")
	wantEqual(t, "authorization", api.last(t).Header.Get("Authorization"), "Bearer "+f.token)
	wantEqual(t, "outside the rule", c.get("/b").status, 403)
}

func TestTheUsersOwnCASignsTheLeaves(t *testing.T) {
	t.Parallel()
	f := newEgressFolder(t)
	api, own := f.startAPI(nil), newCA(t, "own")
	f.put("own.pem", string(own.PEM())+string(must(own.KeyPEM())(t)))
	path := f.put("egress.yaml", strings.Join([]string{tokenFromFile, entryFor(api, "bearer: api"), "listen: 0", "admin: 0", "intercept: {ca: {cert: own.pem}}"}, "\n"))
	tunnel := must(net.Dial("tcp", startProxy(t, "{}", "-c", path).address("proxy")))(t)
	defer tunnel.Close()
	must(io.WriteString(tunnel, "CONNECT "+api.address()+" HTTP/1.0\r\n\r\n"))(t)
	wantEqual(t, "status", must(http.ReadResponse(bufio.NewReader(tunnel), &http.Request{Method: "CONNECT"}))(t).StatusCode, 200)
	wantEqual(t, "handshake", tls.Client(tunnel, &tls.Config{RootCAs: own.Pool(), ServerName: "127.0.0.1"}).Handshake(), nil)
}

func TestTrailersPassOverHTTP1WithTLS(t *testing.T) {
	t.Parallel()
	f := newEgressFolder(t)
	only1 := serverTLS(f.apiLeaf(), nil)
	only1.GetConfigForClient = func(*tls.ClientHelloInfo) (*tls.Config, error) {
		return &tls.Config{Certificates: []tls.Certificate{f.apiLeaf().TLS}}, nil
	}
	api := startTLSUpstream(t, only1, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Trailer", "Checksum")
		_, _ = io.WriteString(w, "ok")
		w.Header().Set("Checksum", r.Proto)
	})
	resp := must(f.serve(tokenFromFile, entryFor(api, "bearer: api")).clientOf(api.URL, h1, nil).http.Get(api.URL))(t)
	defer resp.Body.Close()
	must(io.ReadAll(resp.Body))(t)
	wantEqual(t, "trailer", resp.Trailer.Get("Checksum"), "HTTP/1.1")
}
