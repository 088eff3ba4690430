package e2e

import (
	"crypto/tls"
	"crypto/x509"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sendling/sendling/internal/devca"
)

// egressFolder holds a short file, egress.yaml, and the files beside it. At first those are
// token, which holds a canary, and roots.pem, which is the CA of its APIs.
type egressFolder struct {
	t      *testing.T
	folder string
	token  string
	ca     *devca.CA
}

func newEgressFolder(t *testing.T) *egressFolder {
	f := &egressFolder{t: t, folder: t.TempDir(), token: newSecret(), ca: newCA(t, "APIs")}
	f.put("token", f.token+"\n")
	f.put("roots.pem", string(f.ca.PEM()))
	return f
}

func (f *egressFolder) path(name string) string { return filepath.Join(f.folder, name) }

// put replaces a file whole, and returns its path.
func (f *egressFolder) put(name, content string) string {
	f.t.Helper()
	wantEqual(f.t, "writing", os.WriteFile(f.path(name+".new"), []byte(content), 0o600), nil)
	wantEqual(f.t, "renaming", os.Rename(f.path(name+".new"), f.path(name)), nil)
	return f.path(name)
}

// apiLeaf is a certificate for localhost and 127.0.0.1, and for any further names.
func (f *egressFolder) apiLeaf(names ...string) *devca.Leaf {
	return must(f.ca.Issue(devca.Subject{DNSNames: append(names, "localhost"), IPs: []net.IP{net.IPv4(127, 0, 0, 1)}}))(f.t)
}

// startAPI serves handler over TLS. A nil one answers "ok".
func (f *egressFolder) startAPI(handler http.HandlerFunc) *upstream {
	return startTLSUpstream(f.t, serverTLS(f.apiLeaf(), nil), handler)
}

// configure writes the short file from lines, and adds free ports and a file for the CA.
func (f *egressFolder) configure(lines ...string) string {
	return f.put("egress.yaml", strings.Join(lines, "\n")+"\nlisten: 0\nadmin: 0\nintercept: {write_ca: ca.pem}\n")
}

// egress is a proxy that serves a short file. Its audit lines are in stdout.
type egress struct {
	*proxy
	files *egressFolder
}

func (f *egressFolder) serve(lines ...string) *egress {
	f.t.Helper()
	// The later flag wins.
	return &egress{proxy: startProxy(f.t, "{}", "-c", f.configure(lines...), "--drain-time-s", "60"), files: f}
}

// proxyURL has no user. Set one for a proxy with callers.
func (e *egress) proxyURL() *url.URL { return &url.URL{Scheme: "http", Host: e.address("proxy")} }

// roots trusts both the proxy's CA and the APIs' own.
func (e *egress) roots() *x509.CertPool {
	roots := e.files.ca.Pool()
	roots.AppendCertsFromPEM(must(os.ReadFile(e.files.path("ca.pem")))(e.t))
	return roots
}

// clientOf returns a net/http client of base, such as https://127.0.0.1:8443, through the proxy. user may be nil.
func (e *egress) clientOf(base string, via protocol, user *url.Userinfo) *client {
	through := e.proxyURL()
	through.User = user
	transport := &http.Transport{
		Proxy: http.ProxyURL(through), Protocols: protocols(via), TLSClientConfig: &tls.Config{RootCAs: e.roots()}, DisableCompression: true,
	}
	e.t.Cleanup(transport.CloseIdleConnections)
	return &client{t: e.t, base: base, http: &http.Client{Transport: transport, Timeout: patience}}
}
