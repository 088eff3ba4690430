package e2e

import (
	"flag"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/sendling/sendling/internal/devca"
)

var statusScreenshots = flag.String("status-screenshots", "", "the `folder` to write pictures of the status page to")

// TestStatusPageScreenshot takes a minute, which is the least that fills the plots.
func TestStatusPageScreenshot(t *testing.T) {
	if *statusScreenshots == "" {
		t.Skip("it runs only with -status-screenshots")
	}
	b, files := startBrowser(t), newEgressFolder(t)
	api := startTLSUpstream(t, serverTLS(files.apiLeaf("*.example.com"), nil), func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/busy" {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	})
	// The parent proxy leads every name to the one server, so none is resolved.
	parent := startUpstream(t, func(w http.ResponseWriter, _ *http.Request) {
		server, err := net.Dial("tcp", api.address())
		if err != nil {
			return
		}
		defer server.Close()
		if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
			defer conn.Close()
			fmt.Fprint(conn, "HTTP/1.1 200 OK\r\n\r\n")
			go func() { _, _ = io.Copy(server, conn) }()
			_, _ = io.Copy(conn, server)
		}
	})
	leaf := must(files.ca.Issue(devca.Subject{CommonName: "billing", NotAfter: time.Now().Add(12 * 24 * time.Hour)}))(t)
	files.put("billing.pem", string(leaf.CertPEM)+string(leaf.KeyPEM))
	files.put("billing.jwt", expiringToken(time.Hour))
	t.Setenv("GIT_TOKEN", expiringToken(8*time.Hour))
	p := files.serve(
		"secrets: {git: {env: GIT_TOKEN}, billing: {file: billing.jwt}}",
		"proxy: {address: "+strconv.Quote(parent.address())+"}",
		"upstreams:",
		"- {host: git.example.com, allow: [GET /repos/acme/**], bearer: git, ca: roots.pem}",
		"- {host: billing.example.com, bearer: billing, client_cert: {cert: billing.pem}, ca: roots.pem}")
	clientOf := func(host string) *client { return p.clientOf("https://"+host, h1, nil) }
	git, billing, unlisted := clientOf("git.example.com"), clientOf("billing.example.com"), clientOf("paste.example.net")

	pace := time.NewTicker(time.Second)
	defer pace.Stop()
	for second := range 61 {
		for range int(22 + 9*math.Sin(float64(second)/6) + 4*math.Sin(float64(second)/1.7)) {
			git.get("/repos/acme/site")
		}
		billing.get("/invoices")
		switch {
		case second == 45:
			files.put("billing.jwt", expiringToken(15*time.Minute))
		case second >= 24 && second < 30:
			billing.get("/busy")
			billing.get("/busy")
		case second%9 == 3:
			git.do(git.request("DELETE", "/repos/acme/site", nil))
		case second%14 == 10:
			_, _ = unlisted.try(unlisted.request("GET", "/", nil))
		}
		<-pace.C
	}

	for name, window := range map[string]struct {
		width   int
		colours string
	}{"status.png": {1120, "light"}, "status-dark.png": {1120, "dark"}, "status-narrow.png": {400, "light"}} {
		b.setWindow(window.width, 600, window.colours)
		b.open("about:blank")
		b.open(p.adminURL + "/status")
		b.waitText("#refusals", "paste.example.net")
		b.setWindow(window.width, must(strconv.Atoi(b.evaluate("document.documentElement.scrollHeight")))(t), window.colours)
		wantEqual(t, "writing", os.WriteFile(filepath.Join(*statusScreenshots, name), b.screenshot(), 0o644), nil)
	}
}
