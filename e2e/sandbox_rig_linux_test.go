package e2e

import (
	"crypto/tls"
	"fmt"
	"io"
	"maps"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/sendling/sendling/internal/devca"
)

// The sandbox tests run the configurations of envoyproxy/examples, from the public corpus, and
// check what each one's guide says will happen. Mocks take the place of their other containers.

// sandboxPlaces maps the addresses and paths in a sandbox's files to the test's own.
type sandboxPlaces map[string]string

// sandboxProxy is the proxy of one container.
type sandboxProxy struct {
	*proxy
	places sandboxPlaces
}

// with adds a loopback address of its own for each port that is listened on, which is how a listener without a name is found.
func (places sandboxPlaces) with(ports ...int) sandboxPlaces {
	all := maps.Clone(places)
	for i, port := range ports {
		all[fmt.Sprint("0.0.0.0:", port)] = fmt.Sprintf("127.0.0.%d:0", i+2)
	}
	return all
}

// startSandbox adds an admin port to a file without one. ports are those that the file listens on.
func startSandbox(t *testing.T, file string, places sandboxPlaces, ports ...int) sandboxProxy {
	t.Helper()
	places = places.with(ports...)
	text := replayedBootstrap(t, "envoy-examples/"+file, places)
	return sandboxProxy{startProxy(t, text, "--config-yaml", "admin: {address: "+socketAddress("127.0.0.1:0")+"}"), places}
}

// at returns where the sandbox's port is.
func (p sandboxProxy) at(port int) string {
	p.t.Helper()
	host := strings.TrimSuffix(p.places[fmt.Sprint("0.0.0.0:", port)], "0")
	for line := range strings.Lines(p.admin("/listeners").body) {
		if _, bound, found := strings.Cut(line, "::"+host); found {
			return host + strings.TrimSpace(bound)
		}
	}
	p.t.Fatalf("nothing listens in place of port %d", port)
	return ""
}

func (p sandboxProxy) clientOf(port int) *client { return newClient(p.t, p.at(port), h1, nil) }

// sandboxService answers with its name.
func sandboxService(t *testing.T, name string, config *tls.Config) *upstream {
	return startTLSUpstream(t, config, func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, name) })
}

// sandboxAdminRelay stands for the fixed address at which a sandbox's proxy reaches its own admin port.
func sandboxAdminRelay(t *testing.T, target *atomic.Pointer[proxy]) *upstream {
	return startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		page := target.Load().admin(r.RequestURI)
		w.Header().Set("content-type", page.header.Get("content-type"))
		_, _ = io.WriteString(w, page.body)
	})
}

func sandboxIdentity(t *testing.T, leaf *devca.Leaf, certificate, key string, places sandboxPlaces) {
	places[certificate], places[key] = writeFile(t, "cert.pem", string(leaf.CertPEM)), writeFile(t, "key.pem", string(leaf.KeyPEM))
}
