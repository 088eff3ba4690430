package e2e

import (
	"net"
	"os"
	"strings"
	"testing"
)

// localExample returns an example on free ports, with each further pair of texts replaced.
func localExample(t *testing.T, name string, pairs ...string) string {
	pairs = append(pairs, "port_value: 9901", "port_value: 0", "port_value: 10000", "port_value: 0")
	text := string(must(os.ReadFile("../examples/" + name))(t))
	// Replacing in one pass keeps a port that is put in from being taken for one to replace.
	return strings.NewReplacer(pairs...).Replace(text)
}

func portOfUpstream(t *testing.T, u *upstream) string {
	_, port, err := net.SplitHostPort(u.address())
	if err != nil {
		t.Fatal(err)
	}
	return port
}

func TestInjectTokenExample(t *testing.T) {
	t.Parallel()
	u, token := startUpstream(t, nil), newSecret()
	p := startProxy(t, localExample(t, "inject-token.yaml", "8080", portOfUpstream(t, u), "token.txt", writeFile(t, "token.txt", token+"\n")))
	c := newClient(t, p.address("gateway"), h1, nil)
	for path, want := range map[string]string{"/": "Bearer " + token, "/public/x": ""} {
		c.get(path).want(t, 200, "ok")
		wantEqual(t, "authorization on "+path, u.last(t).Header.Get("Authorization"), want)
	}
}

func TestMutualTLSExample(t *testing.T) {
	t.Parallel()
	clientCA, serverCA, sds := newCA(t, "client CA"), newCA(t, "server CA"), startSDS(t)
	u := startTLSUpstream(t, serverTLS(issue(t, serverCA, "api.example.com"), clientCA), nil)
	sds.pushCertificate("client-certificate", issue(t, clientCA, "gateway"))
	sds.pushBundle("upstream-ca", serverCA)
	p := startProxy(t, localExample(t, "mtls-sds.yaml", "8443", portOfUpstream(t, u),
		"socket_address: {address: 127.0.0.1, port_value: 8234}", "pipe: {path: "+sds.socket+"}"))
	newClient(t, p.address("gateway"), h1, nil).get("/").want(t, 200, "ok")
	wantEqual(t, "client certificate", clientName(u.last(t).TLS), "gateway")

	sds.pushBundle("upstream-ca", clientCA)
	p.waitStat("sds.upstream-ca.update_success", 2)
	wantHandshakeFailure(t, newClient(t, p.address("gateway"), h1, nil).get("/"))
	p.waitLog("TLS handshake failed", "cluster=api", "ca_bundle=upstream-ca", "is not signed by this bundle")
}
