package e2e

import (
	"encoding/base64"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"testing"
)

// startParentProxy relays to target each CONNECT that has these credentials, which may be none.
func startParentProxy(t *testing.T, target, credentials string) *upstream {
	if credentials != "" {
		credentials = "Basic " + base64.StdEncoding.EncodeToString([]byte(credentials))
	}
	return startUpstream(t, func(w http.ResponseWriter, req *http.Request) {
		if req.Method != http.MethodConnect || req.Header.Get("Proxy-Authorization") != credentials {
			w.WriteHeader(http.StatusProxyAuthRequired)
			return
		}
		origin, err := net.Dial("tcp", target)
		if err != nil {
			w.WriteHeader(http.StatusBadGateway)
			return
		}
		defer origin.Close()
		conn, buffered, err := http.NewResponseController(w).Hijack()
		if err != nil {
			return
		}
		_, _ = io.WriteString(conn, "HTTP/1.1 200 Connection established\r\n\r\n")
		go func() {
			defer conn.Close()
			_, _ = io.Copy(conn, origin)
		}()
		_, _ = io.Copy(origin, buffered)
	})
}

// wantPassedOnByName checks a dynamic forward proxy whose next hop leads to a server for api.test.
func wantPassedOnByName(t *testing.T, r dynamicRig, c *client, hop *upstream) {
	t.Helper()
	c.get("/", "Host", "api.test").want(t, 200, "api.test api.test")
	if got := hop.last(t).Host; got != "api.test:443" {
		t.Errorf("the next hop was asked for %s", got)
	}
	wantDynamicFailure(t, c.get("/", "Host", "refused.test"), "TLS")
	asked := len(hop.seen())
	c.get("/", "Host", "127.0.0.2").want(t, 503, "the destination's address is not allowed")
	if got := c.get("/", "Host", "0x7f.2"); got.status != 400 || len(hop.seen()) != asked || r.names.Queries() > 0 {
		t.Errorf("status %d, %d more tunnels, and %d DNS queries", got.status, len(hop.seen())-asked, r.names.Queries())
	}
}

func TestDynamicForwardProxyThroughAParent(t *testing.T) {
	t.Parallel()
	r, sds, password := startDynamicRig(t), startSDS(t), newSecret()
	origin, _, ca := startDynamicOrigin(t)
	parent := startParentProxy(t, origin.address(), "ci:"+password)
	sds.pushToken("password", newSecret())
	socket := "transport_socket: " + mapping("name: parent", "typed_config: "+mapping(`"@type": type.googleapis.com/sendling.parent.v1.Proxy`,
		"address: "+strconv.Quote(parent.address()), "user: ci, password: "+fromSDS("password"), dynamicTLS(ca)))
	p := startProxy(t, r.bootstrap(listener{filters: []string{r.filter()}}, socket, sds.cluster()))
	c := p.client(h1)

	wantDynamicFailure(t, c.get("/", "Host", "api.test"), "parent proxy error: it answered 407")
	p.waitStat("cluster.up.parent.tunnels_refused", 1)
	sds.pushToken("password", password)
	eventually(t, "the new password is used", func() bool { return c.get("/", "Host", "api.test").status == 200 })
	wantPassedOnByName(t, r, c, parent)
	if got := origin.last(t).Header.Get("Proxy-Authorization"); got != "" {
		t.Error("the parent's credentials reached the origin")
	}
	if strings.Contains(p.stderr.String(), base64.StdEncoding.EncodeToString([]byte("ci:"+password))) {
		t.Error("the parent's credentials are in the log")
	}
	p.admin("/clusters?format=json")
}

func TestHTTP11ProxySocket(t *testing.T) {
	t.Parallel()
	r := startDynamicRig(t)
	origin, _, ca := startDynamicOrigin(t)
	parent := startParentProxy(t, origin.address(), "")
	socket := "transport_socket: " + extension("proxy", "transport_sockets.http_11_proxy.v3.Http11ProxyUpstreamTransport",
		"default_proxy_address: "+socketAddress(parent.address()), dynamicTLS(ca))
	wantPassedOnByName(t, r, startProxy(t, r.bootstrap(listener{}, socket)).client(h1), parent)
}

func TestDynamicForwardProxyThroughAnHBONEGateway(t *testing.T) {
	t.Parallel()
	r := startDynamicRig(t)
	origin, _, ca := startDynamicOrigin(t)
	mesh := startHBONESocketRig(t, origin.address(), nil)
	socket := strings.Replace(mesh.socket(hboneSocketPeerID, "use_hostname: true", dynamicTLS(ca)),
		"peer_port: "+portOfUpstream(t, mesh.peer), "peer_address: "+strconv.Quote(mesh.peer.address()), 1)
	wantPassedOnByName(t, r, startProxy(t, r.bootstrap(listener{}, socket, mesh.sds.cluster())).client(h1), mesh.peer)
}

func TestADynamicDestinationIsItsOwnHBONEPeer(t *testing.T) {
	t.Parallel()
	r := startDynamicRig(t)
	origin, _, ca := startDynamicOrigin(t)
	mesh := startHBONESocketRig(t, origin.address(), nil)
	c := startProxy(t, r.bootstrap(listener{}, mesh.socket(hboneSocketPeerID, "use_hostname: true", dynamicTLS(ca)), mesh.sds.cluster())).client(h1)

	c.get("/", "Host", "api.test").want(t, 200, "api.test api.test")
	c.get("/", "Host", "refused.test").want(t, 503, "the destination's address is not allowed")
	if seen := mesh.peer.seen(); len(seen) != 1 || seen[0].Host != "api.test:443" {
		t.Errorf("the peer saw %v", seen)
	}
	wantDynamicFailure(t, c.get("/", "Host", "other.test"), "TLS")
}
