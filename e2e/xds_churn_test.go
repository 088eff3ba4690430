package e2e

import (
	"bufio"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
)

// churn is a control plane's state, which it changes in steps, make-before-break.
type churn struct {
	t         *testing.T
	plane     *controlPlane
	proxy     *proxy
	mode      xdsMode
	backends  []*upstream
	resources map[string]string
	// updates counts the snapshots after the first, and is the version.
	updates int
}

func (c *churn) send() (version string) {
	c.updates++
	version = strconv.Itoa(c.updates)
	c.plane.set(version, slices.Collect(maps.Values(c.resources))...)
	return version
}

// push sends a change of one type, and waits until it serves.
func (c *churn) push(typeURL string) {
	c.t.Helper()
	c.plane.waitAck(typeURL, c.send())
	// An ACK says accepted, and not yet warm.
	eventually(c.t, "nothing is warming", func() bool {
		page := c.proxy.admin("/stats?filter=warming").body
		return strings.Contains(page, "cluster_manager.warming_clusters: 0") && strings.Contains(page, "listener_manager.total_listeners_warming: 0")
	})
}

func (c *churn) backend(round int) *upstream { return c.backends[round%len(c.backends)] }

func (c *churn) setCluster(name string, round int) {
	c.resources["cluster "+name] = cluster{name: name, protocol: []protocol{h1, h2}[round%2]}.withEDS(c.mode.source()).resource()
}

// replaceCluster changes one that is in use, and then sends the endpoints that it warms with.
func (c *churn) replaceCluster(name string, round int) {
	modified := c.proxy.stat("cluster_manager.cluster_modified")
	c.setCluster(name, round)
	c.send()
	c.proxy.waitStat("cluster_manager.cluster_modified", modified+1)
	c.setEndpoints(name, round)
	c.push(edsType)
}

func (c *churn) setEndpoints(name string, round int) {
	c.resources["endpoints "+name] = endpointsResource(name, c.backend(round).address())
}

func (c *churn) setRoutes(cluster string) {
	c.resources["routes"] = routesResource("routes", "{match: {prefix: /}, route: {cluster: "+cluster+", timeout: 0s}}")
}

func (c *churn) setListeners(round int) {
	c.resources["http"] = listener{manager: fmt.Sprint("server_name: round-", round)}.withRDS("routes", c.mode.source()).resource()
	c.resources["tcp"] = listener{name: "tcp", network: extension("relay", "filters.network.tcp_proxy.v3.TcpProxy",
		"stat_prefix: relay", "cluster: relayed", fmt.Sprintf("idle_timeout: %ds", 1000+round))}.resource()
}

// round makes nine updates.
func (c *churn) round(n int) {
	old, next := fmt.Sprint("up-", n-1), fmt.Sprint("up-", n)
	c.setCluster(next, n)
	c.setEndpoints(next, n)
	c.push(cdsType)
	c.setRoutes(next)
	c.push(rdsType)
	delete(c.resources, "cluster "+old)
	delete(c.resources, "endpoints "+old)
	c.push(cdsType)
	c.setListeners(n)
	c.push(ldsType)
	c.setEndpoints(next, n+1)
	c.push(edsType)
	c.replaceCluster(next, n+3)
	c.replaceCluster("relayed", n)
}

func TestFiveHundredUpdatesFailNoRequest(t *testing.T) {
	forEachMode(t, func(t *testing.T, mode xdsMode) {
		c := &churn{t: t, plane: startControlPlane(t), mode: mode, resources: make(map[string]string)}
		for i := range 3 {
			c.backends = append(c.backends, startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
				body, _ := io.ReadAll(r.Body)
				w.Header().Set("X-Backend", strconv.Itoa(i))
				_, _ = w.Write(body)
			}))
		}
		for _, name := range []string{"up-0", "relayed"} {
			c.setCluster(name, 0)
			c.setEndpoints(name, 0)
		}
		c.setRoutes("up-0")
		c.setListeners(0)
		c.plane.set("0", slices.Collect(maps.Values(c.resources))...)
		c.proxy = startProxy(t, c.plane.bootstrap(mode).String(), "-l", "info", "--drain-time-s", "600", "--drain-strategy", "immediate")

		address, relay, viaH2 := c.proxy.address("in"), c.proxy.address("tcp"), c.proxy.client(h2)
		overH1, overRelay := &strictClient{address: address}, &strictClient{address: relay}
		traffic := startEchoLoad(t, map[string]func(string) (string, error){
			"HTTP/1 kept alive":    overH1.post,
			"HTTP/1 once":          func(body string) (string, error) { return postOnce(address, body) },
			"TCP kept alive":       overRelay.post,
			"TCP once":             func(body string) (string, error) { return postOnce(relay, body) },
			"HTTP/2":               viaH2.post,
			"HTTP/2 second stream": viaH2.post,
		})
		round := 0
		for c.updates < 500 && !t.Failed() {
			round++
			c.round(round)
			traffic.await(t, 12)
		}
		traffic.stop()
		overH1.close()
		overRelay.close()

		last := c.proxy.client(h1).get("/")
		wantEqual(t, "the last listener", last.header.Get("Server"), fmt.Sprint("round-", round))
		wantEqual(t, "the last endpoint", last.header.Get("X-Backend"), strconv.Itoa((round+3)%len(c.backends)))
		wantEqual(t, "clusters removed", c.proxy.stat("cluster_manager.cluster_removed"), round)
		wantEqual(t, "rejections", c.plane.rejections(), "")
		t.Logf("%d updates, %d requests", c.updates, traffic.sent.Load())
	}, modeADS, modeDeltaADS)
}

// startEchoLoad runs each sender in a loop, and fails the test unless it gets its own body back.
func startEchoLoad(t *testing.T, senders map[string]func(body string) (string, error)) *load {
	l := &load{}
	deadline := time.Now().Add(5 * patience)
	for name, send := range senders {
		l.workers.Go(func() {
			// The pace leaves two cores some time for the updates, and the system some ports.
			pace := time.NewTicker(2 * time.Millisecond)
			defer pace.Stop()
			for ; !l.stopping.Load() && time.Now().Before(deadline); <-pace.C {
				body := fmt.Sprint(name, " ", l.sent.Add(1))
				if got, err := send(body); err != nil || got != body {
					t.Errorf("request %q under load: %q, %v", body, got, err)
					l.stopping.Store(true)
				}
			}
		})
	}
	t.Cleanup(l.stop)
	return l
}

func (c *client) post(body string) (string, error) {
	got, err := c.try(c.request(http.MethodPost, "/", strings.NewReader(body)))
	return got.body, err
}

// strictClient keeps one HTTP/1 connection until it is told to close it. Unlike
// net/http's it never retries, so a connection that is closed under it shows.
type strictClient struct {
	address string
	conn    net.Conn
	reader  *bufio.Reader
}

func (c *strictClient) post(body string) (string, error) { return c.postWith("keep-alive", body) }

func (c *strictClient) postWith(connection, body string) (string, error) {
	if c.conn == nil {
		conn, err := net.Dial("tcp4", c.address)
		if err != nil {
			return "", err
		}
		c.conn, c.reader = conn, bufio.NewReader(conn)
	}
	_ = c.conn.SetDeadline(time.Now().Add(patience))
	const request = "POST / HTTP/1.1\r\nHost: test\r\nConnection: %s\r\nContent-Length: %d\r\n\r\n%s"
	if _, err := fmt.Fprintf(c.conn, request, connection, len(body), body); err != nil {
		return "", err
	}
	resp, err := http.ReadResponse(c.reader, nil)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	echoed, err := io.ReadAll(resp.Body)
	if resp.Close {
		c.close()
	}
	return string(echoed), err
}

func (c *strictClient) close() {
	if c.conn != nil {
		_ = c.conn.Close()
		c.conn = nil
	}
}

func postOnce(address, body string) (string, error) {
	c := strictClient{address: address}
	defer c.close()
	return c.postWith("close", body)
}
