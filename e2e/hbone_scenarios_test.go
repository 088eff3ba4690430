package e2e

import (
	"bytes"
	"crypto/rand"
	"io"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sendling/sendling/internal/devca"
)

const tunnelledDownloadSize = 200 << 20

// tunnelPath is two proxies: near takes clients, and tunnels to far, which dials the backend.
type tunnelPath struct{ near, far *proxy }

// tunnelOrigin is how the near proxy is configured to open tunnels.
type tunnelOrigin string

const (
	httpOverHBONESocket tunnelOrigin = "HTTP over the transport socket"
	tcpOverHBONESocket  tunnelOrigin = "TCP over the transport socket"
	tcpOverTunneling    tunnelOrigin = "tunneling_config"
)

func startTunnelPath(t *testing.T, origin tunnelOrigin, backend string) tunnelPath {
	const farID = "spiffe://example.org/far"
	ca := newCA(t, "mesh")
	roots := "validation_context: {trusted_ca: " + inline(ca.PEM()) + "}"
	mutual := func(leaf *devca.Leaf) string {
		return "common_tls_context: " + mapping("alpn_protocols: [h2]", inlineCertificate(leaf), roots)
	}
	far := startProxy(t, gateway(listener{
		tls:     "require_client_certificate: true, " + mutual(issue(t, ca, "far", farID)),
		manager: "codec_type: HTTP2, upgrade_configs: [{upgrade_type: CONNECT}]",
		routes:  []string{"{match: {connect_matcher: {}}, route: {cluster: up, timeout: 0s, upgrade_configs: [{upgrade_type: CONNECT, connect_config: {}}]}}"},
	}, cluster{endpoints: []string{backend}}))

	own := issue(t, ca, "near", "spiffe://example.org/near")
	tcpProxy := func(fields ...string) listener {
		return listener{network: extension("tcp", "filters.network.tcp_proxy.v3.TcpProxy", "stat_prefix: in, cluster: up", joinNonEmpty(fields))}
	}
	near := bootstrap{
		listeners: []listener{{routes: []string{"{match: {prefix: /}, route: {cluster: up, timeout: 0s}}"}}},
		secrets:   []string{mapping("name: own", "tls_certificate: "+mapping("certificate_chain: "+inline(own.CertPEM), "private_key: "+inline(own.KeyPEM))), mapping("name: roots", roots)},
		clusters: []cluster{{endpoints: []string{backend}, fields: "transport_socket: " + mapping("name: hbone", "typed_config: "+mapping(
			`"@type": type.googleapis.com/sendling.hbone.v1.Upstream`, "certificate: {name: own}, ca_bundle: {name: roots}",
			"peer_address: "+strconv.Quote(far.address("in")), "peer_identities: "+list(strconv.Quote(farID))))}},
	}
	switch origin {
	case tcpOverHBONESocket:
		near.listeners[0] = tcpProxy()
	case tcpOverTunneling:
		near.listeners[0] = tcpProxy("tunneling_config: {hostname: " + strconv.Quote(backend) + "}")
		near.clusters[0] = cluster{endpoints: []string{far.address("in")}, protocol: h2, tls: mutual(own)}
	}
	return tunnelPath{near: startProxy(t, near.String()), far: far}
}

func forEachTunnelOrigin(t *testing.T, test func(*testing.T, tunnelOrigin), origins ...tunnelOrigin) {
	t.Parallel()
	for _, origin := range origins {
		t.Run(string(origin), func(t *testing.T) {
			t.Parallel()
			test(t, origin)
		})
	}
}

// tunnelledFiles serves as many bytes as the path says.
type tunnelledFiles struct {
	*upstream
	serving, written atomic.Int64
}

func startTunnelledFiles(t *testing.T) *tunnelledFiles {
	f, block := new(tunnelledFiles), make([]byte, 64<<10)
	f.upstream = startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		left, err := strconv.Atoi(r.URL.Path[1:])
		if err != nil {
			_, _ = io.WriteString(w, "ok")
			return
		}
		f.serving.Add(1)
		defer f.serving.Add(-1)
		w.Header().Set("content-length", strconv.Itoa(left))
		for n := 0; left > 0 && err == nil; left -= n {
			n, err = w.Write(block[:min(left, len(block))])
			f.written.Add(int64(n))
		}
	})
	return f
}

// download returns once the response has begun.
func (p tunnelPath) download(t *testing.T, size int) io.ReadCloser {
	t.Helper()
	transport := &http.Transport{DisableKeepAlives: true, ResponseHeaderTimeout: patience}
	req := must(http.NewRequestWithContext(t.Context(), "GET", "http://"+p.near.address("in")+"/"+strconv.Itoa(size), nil))(t)
	resp := must(transport.RoundTrip(req))(t)
	wantEqual(t, "status", resp.StatusCode, 200)
	return resp.Body
}

func TestAbortedDownloadsEndTheirTunnels(t *testing.T) {
	forEachTunnelOrigin(t, func(t *testing.T, origin tunnelOrigin) {
		files := startTunnelledFiles(t)
		p := startTunnelPath(t, origin, files.address())
		for range 10 {
			var bodies []io.ReadCloser
			for range 10 {
				bodies = append(bodies, p.download(t, tunnelledDownloadSize))
			}
			for _, body := range bodies {
				must(io.CopyN(io.Discard, body, 1000))(t)
				_ = body.Close()
			}
		}
		eventually(t, "the backend has stopped sending", func() bool { return files.serving.Load() == 0 })
		p.near.waitStat("cluster.up.upstream_rq_active", 0)
		p.far.waitStat("http.in.downstream_rq_active", 0)
		p.far.waitStat("cluster.up.upstream_cx_active", 0)
		wantEqual(t, "the next download", must(io.Copy(io.Discard, p.download(t, 8<<20)))(t), 8<<20)
	}, httpOverHBONESocket, tcpOverHBONESocket, tcpOverTunneling)
}

func TestTinyWritesThroughATunnel(t *testing.T) {
	forEachTunnelOrigin(t, func(t *testing.T, origin tunnelOrigin) {
		p := startTunnelPath(t, origin, startHBONESocketEcho(t))
		busy, other := dialRaw(t, p.near.address("in")), dialRaw(t, p.near.address("in"))
		wantEqual(t, "the second tunnel is up", hboneSocketEchoes(other), true)
		data := make([]byte, 150_000)
		_, _ = rand.Read(data)

		// Waiting for each echo keeps any hop from joining writes.
		const inTurn = 6000
		got := make([]byte, len(data))
		for i := 0; i < inTurn; i += 3 {
			_ = busy.SetDeadline(time.Now().Add(patience))
			must(busy.Write(data[i : i+3]))(t)
			must(io.ReadFull(busy, got[i:i+3]))(t)
		}
		var writing sync.WaitGroup
		writing.Go(func() {
			for i := inTurn; i < len(data); i += 3 {
				_, _ = busy.Write(data[i : i+3])
			}
			_ = busy.CloseWrite()
		})
		got = append(got[:inTurn], must(io.ReadAll(busy))(t)...)
		writing.Wait()
		wantEqual(t, "all arrived in order", bytes.Equal(got, append(data, "bye"...)), true)

		_ = other.SetDeadline(time.Now().Add(patience))
		wantEqual(t, "the second tunnel is still up", hboneSocketEchoes(other), true)
		wantEqual(t, "connections between the proxies", p.far.stat("http.in.downstream_cx_total"), 1)
	}, tcpOverHBONESocket, tcpOverTunneling)
}

func TestPausedReadersStallNoOtherTunnel(t *testing.T) {
	forEachTunnelOrigin(t, func(t *testing.T, origin tunnelOrigin) {
		// Most of what a paused transfer holds is in the kernel, on three TCP connections.
		const transfers, heldByEach = 3, 48 << 20
		files := startTunnelledFiles(t)
		p := startTunnelPath(t, origin, files.address())
		small := p.near.client(h1)
		var paused []io.ReadCloser
		for range transfers {
			paused = append(paused, p.download(t, tunnelledDownloadSize))
		}
		eventually(t, "the transfers stand still while small requests pass", func() bool {
			before := files.written.Load()
			for range 50 {
				small.get("/small").want(t, 200, "ok")
			}
			return files.written.Load() == before
		})
		if held := files.written.Load(); held > transfers*heldByEach {
			t.Errorf("the backend could send %d MiB that nobody read", held>>20)
		}
		for _, body := range paused {
			wantEqual(t, "a resumed transfer", must(io.Copy(io.Discard, body))(t), tunnelledDownloadSize)
		}
	}, httpOverHBONESocket, tcpOverTunneling)
}
