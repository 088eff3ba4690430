package e2e

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"testing"
	"time"

	"github.com/coder/websocket"
)

func TestSandboxDoubleProxy(t *testing.T) {
	t.Parallel()
	ca := newCA(t, "sandbox")
	// The proxies between the application and its database carry any bytes, so HTTP will do.
	places := sandboxPlaces{"postgres:5432": sandboxService(t, "rows", nil).address(), "certs/cacert.pem": writeFile(t, "ca.pem", string(ca.PEM()))}
	sandboxIdentity(t, issue(t, ca, "proxy-postgres-backend.example.com"), "certs/servercert.pem", "certs/serverkey.pem", places)
	places["proxy-postgres-backend.example.com:5432"] = startSandbox(t, "double-proxy/envoy-backend.yaml", places, 5432).at(5432)
	through := func(identity string) reply {
		sandboxIdentity(t, issue(t, ca, identity), "certs/clientcert.pem", "certs/clientkey.pem", places)
		places["app:8080"] = startSandbox(t, "double-proxy/envoy-frontend.yaml", places, 5432).at(5432)
		return startSandbox(t, "double-proxy/envoy.yaml", places, 10000).clientOf(10000).get("/")
	}
	through("proxy-postgres-frontend.example.com").want(t, 200, "rows")
	wantEqual(t, "status with another certificate", through("other.example.com").status, 503)
}

func TestSandboxTLS(t *testing.T) {
	t.Parallel()
	ca := newCA(t, "sandbox")
	service := sandboxService(t, "service-https", serverTLS(issue(t, ca, "service"), nil))
	places := sandboxPlaces{"service-https:443": service.address()}
	startSandbox(t, "tls/envoy-http-https.yaml", places, 10000).clientOf(10000).get("/").want(t, 200, "service-https")
	wantHeaders(t, service.last(t).Header, "x-forwarded-proto", "http")
	passing := startSandbox(t, "tls/envoy-https-passthrough.yaml", places, 10000)
	newClient(t, passing.at(10000), h1, &tls.Config{RootCAs: ca.Pool(), ServerName: "service"}).get("/").want(t, 200, "service-https")
	wantHeaders(t, service.last(t).Header, "x-forwarded-proto", "")
}

func TestSandboxTLSInspector(t *testing.T) {
	t.Parallel()
	ca := newCA(t, "sandbox")
	config := serverTLS(issue(t, ca, "service"), nil)
	p := startSandbox(t, "tls-inspector/envoy.yaml", sandboxPlaces{
		"service-https0:443": sandboxService(t, "https0", config).address(), "service-https1:443": sandboxService(t, "https1", config).address(),
		"service-http:80": sandboxService(t, "http", nil).address(),
	}, 10000, 12345)
	newClient(t, p.at(10000), h1, &tls.Config{RootCAs: ca.Pool(), ServerName: "service", NextProtos: []string{"http/1.1"}}).get("/").want(t, 200, "https0")
	newClient(t, p.at(10000), h2, &tls.Config{RootCAs: ca.Pool(), ServerName: "service"}).get("/").want(t, 200, "https1")
	p.clientOf(10000).get("/").want(t, 200, "http")
	for name, want := range map[string]int{"alpn_found": 2, "sni_found": 2, "tls_found": 2, "tls_not_found": 1} {
		p.waitStat("tls_inspector."+name, want)
	}
}

func TestSandboxTLSSNI(t *testing.T) {
	t.Parallel()
	ca := newCA(t, "sandbox")
	places := sandboxPlaces{
		"service-http0:80": sandboxService(t, "domain1", nil).address(), "service-http1:80": sandboxService(t, "domain2", nil).address(),
		"service-https:443": sandboxService(t, "domain3", serverTLS(issue(t, ca, "domain3.example.com"), nil)).address(),
	}
	for _, domain := range []string{"domain1", "domain2"} {
		sandboxIdentity(t, issue(t, ca, domain+".example.com"), "certs/"+domain+".crt.pem", "certs/"+domain+".key.pem", places)
	}
	places["proxy:10000"] = startSandbox(t, "tls-sni/envoy.yaml", places, 10000).at(10000)
	c := startSandbox(t, "tls-sni/envoy-client.yaml", places, 10000).clientOf(10000)
	for _, domain := range []string{"domain1", "domain2", "domain3"} {
		newClient(t, places["proxy:10000"], h1, &tls.Config{RootCAs: ca.Pool(), ServerName: domain + ".example.com"}).get("/").want(t, 200, domain)
		c.get("/"+domain).want(t, 200, domain)
	}
}

func TestSandboxUDP(t *testing.T) {
	t.Parallel()
	service := must(net.ListenPacket("udp4", "127.0.0.1:0"))(t)
	defer service.Close()
	p := startSandbox(t, "udp/envoy.yaml", sandboxPlaces{"service-udp:5005": service.LocalAddr().String()}, 10000, 10001)
	sender := must(net.Dial("udp4", p.at(10000)))(t)
	defer sender.Close()
	_ = service.SetReadDeadline(time.Now().Add(patience))
	for _, text := range []string{"HELO", "OLEH"} {
		must(io.WriteString(sender, text))(t)
		got := make([]byte, 16)
		n, _, err := service.ReadFrom(got)
		wantEqual(t, "datagram", string(got[:must(n, err)(t)]), text)
	}
	p.waitStat("udp.service.downstream_sess_rx_datagrams", 2)
}

func TestSandboxWebSocket(t *testing.T) {
	t.Parallel()
	echo := func(w http.ResponseWriter, r *http.Request) {
		if conn, err := websocket.Accept(w, r, nil); err == nil {
			defer func() { _ = conn.CloseNow() }()
			kind, text, _ := conn.Read(r.Context())
			_ = conn.Write(r.Context(), kind, text)
		}
	}
	ca := newCA(t, "sandbox")
	places := sandboxPlaces{
		"service-ws:80": startUpstream(t, echo).address(), "service-wss:443": startTLSUpstream(t, serverTLS(issue(t, ca, "service"), nil), echo).address(),
	}
	byRoute := startSandbox(t, "websocket/envoy-ws-route.yaml", places, 10000).clientOf(10000)
	byRoute.get("/").want(t, 200, "NotWebSocket\n")
	passing := startSandbox(t, "websocket/envoy-wss-passthrough.yaml", places, 10000).at(10000)
	for _, c := range []*client{
		startSandbox(t, "websocket/envoy-ws.yaml", places, 10000).clientOf(10000), byRoute,
		newClient(t, passing, h1, &tls.Config{RootCAs: ca.Pool(), ServerName: "service"}),
	} {
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		t.Cleanup(cancel)
		conn, _, err := websocket.Dial(ctx, c.base+"/ws", &websocket.DialOptions{HTTPClient: c.http})
		must(0, must(conn, err)(t).Write(ctx, websocket.MessageText, []byte("HELO")))(t)
		_, text, err := conn.Read(ctx)
		wantEqual(t, "echo", string(must(text, err)(t)), "HELO")
		_ = conn.CloseNow()
	}
}
