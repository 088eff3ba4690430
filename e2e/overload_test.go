package e2e

import (
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const overloadRequest = "GET / HTTP/1.1\r\nHost: a\r\n\r\n"

// overloadListener answers "ok" by itself, and has statistics under its name.
func overloadListener(name string, fields ...string) string {
	l := listener{name: name, manager: "append_local_overload: true", routes: []string{"{match: {prefix: /}, direct_response: {status: 200, body: " + inline("ok") + "}}"}}
	return "{stat_prefix: " + name + ", " + strings.Join(append(fields, ""), ", ") + l.String()[1:]
}

func overloadBootstrap(manager string, listeners ...string) string {
	return mapping("admin: {address: "+socketAddress("127.0.0.1:0")+"}", "static_resources: {listeners: "+list(listeners...)+"}",
		"layered_runtime: {layers: [{name: admin, admin_layer: {}}]}", manager)
}

func overloadSetRuntime(p *proxy, query string) {
	c := newClient(p.t, strings.TrimPrefix(p.adminURL, "http://"), h1, nil)
	wantEqual(p.t, "status of /runtime_modify", c.do(c.request(http.MethodPost, "/runtime_modify?"+query, nil)).status, 200)
}

func overloadHold(p *proxy, name string) *rawConn {
	p.t.Helper()
	conn := dialRaw(p.t, p.address(name))
	conn.send(overloadRequest).reply().want(p.t, 200, "ok")
	return conn
}

func overloadWantClosed(p *proxy, name string) {
	p.t.Helper()
	_, err := dialRaw(p.t, p.address(name)).reader.ReadByte()
	wantEqual(p.t, "the first read from "+name, err, io.EOF)
}

func overloadAwaitRoom(p *proxy, name string) {
	c := newClient(p.t, p.address(name), h1, nil)
	eventually(p.t, name+" has room again", func() bool {
		got, _ := c.try(c.request(http.MethodGet, "/", nil))
		return got.status == 200
	})
}

func TestOverloadGlobalConnectionLimit(t *testing.T) {
	t.Parallel()
	monitor := extension("envoy.resource_monitors.global_downstream_max_connections",
		"resource_monitors.downstream_connections.v3.DownstreamConnectionsConfig", "max_active_downstream_connections: 2")
	p := startProxy(t, overloadBootstrap("overload_manager: {resource_monitors: ["+monitor+"]}", overloadListener("a"), overloadListener("b"),
		overloadListener("ignores", "ignore_global_conn_limit: true"), overloadListener("bypasses", "bypass_overload_manager: true")))
	first := overloadHold(p, "a")
	overloadHold(p, "b")
	overloadWantClosed(p, "a")
	p.waitStat("listener.a.downstream_global_cx_overflow", 1)
	for _, conn := range []*rawConn{overloadHold(p, "ignores"), overloadHold(p, "bypasses"), first} {
		overloadWantClosed(p, "b")
		_ = conn.Close()
	}
	overloadAwaitRoom(p, "b")
}

func TestOverloadRuntimeLimits(t *testing.T) {
	t.Parallel()
	p := startProxy(t, overloadBootstrap("", overloadListener("a"), overloadListener("b")))
	first := overloadHold(p, "a")
	overloadSetRuntime(p, "envoy.resource_limits.listener.a.connection_limit=1&overload.global_downstream_max_connections=2")
	overloadWantClosed(p, "a")
	p.waitStat("listener.a.downstream_cx_overflow", 1)
	overloadHold(p, "b")
	overloadWantClosed(p, "b")
	p.waitStat("listener.b.downstream_global_cx_overflow", 1)
	_ = first.Close()
	overloadAwaitRoom(p, "a")
}

func TestOverloadActions(t *testing.T) {
	t.Parallel()
	// Each action has a file of its own as its resource.
	folder := t.TempDir()
	var monitors []string
	triggered := func(prefix, trigger string, names ...string) string {
		var items []string
		for _, name := range names {
			monitors = append(monitors, extension(name, "resource_monitors.injected_resource.v3.InjectedResourceConfig", "filename: "+filepath.Join(folder, name)))
			items = append(items, mapping("name: "+prefix+name, "triggers: [{name: "+name+", "+trigger+"}]"))
		}
		return joinNonEmpty(items)
	}
	const action, point, threshold = "envoy.overload_actions.", "envoy.load_shed_points.", "threshold: {value: 0.5}"
	actions := list(triggered(action, threshold, "disable_http_keepalive", "stop_accepting_connections", "reject_incoming_connections"),
		triggered(action, "scaled: {scaling_threshold: 0.25, saturation_threshold: 0.75}", "stop_accepting_requests"))
	points := list(triggered(point, threshold, "tcp_listener_accept", "http_connection_manager_decode_headers"))
	p := startProxy(t, overloadBootstrap(
		"overload_manager: "+mapping("refresh_interval: 0.01s", "resource_monitors: "+list(monitors...), "actions: "+actions, "loadshed_points: "+points),
		overloadListener("in"), overloadListener("bypasses", "bypass_overload_manager: true")))
	press := func(prefix, name, pressure string, percent int) {
		if err := os.WriteFile(filepath.Join(folder, name), []byte(pressure), 0o600); err != nil {
			t.Fatal(err)
		}
		p.waitStat("overload."+prefix+name+".scale_percent", percent)
	}
	during := func(prefix, name string, check func()) {
		press(prefix, name, "0.9", 100)
		check()
		spared := overloadHold(p, "bypasses")
		spared.send(overloadRequest).reply().want(t, 200, "ok")
		press(prefix, name, "0.1", 0)
		overloadHold(p, "in")
	}
	kept := overloadHold(p, "in")
	wantRefusal := func() {
		got := kept.send(overloadRequest).reply()
		got.want(t, 503, "envoy overloaded")
		wantEqual(t, "x-envoy-local-overloaded", got.header.Get("x-envoy-local-overloaded"), "true")
	}
	during(action, "stop_accepting_requests", wantRefusal)
	during(point, "http_connection_manager_decode_headers", wantRefusal)
	p.waitStat("http.in.downstream_rq_overload_close", 2)

	during(action, "reject_incoming_connections", func() { overloadWantClosed(p, "in") })
	during(point, "tcp_listener_accept", func() { overloadWantClosed(p, "in") })
	p.waitStat("listener.in.downstream_cx_overload_reject", 2)
	p.waitStat("overload."+point+"tcp_listener_accept.shed_load_count", 1)

	var waiting *rawConn
	during(action, "stop_accepting_connections", func() {
		before := p.stat("listener.in.downstream_cx_total")
		waiting = dialRaw(t, p.address("in")).send(overloadRequest)
		kept.send(overloadRequest).reply().want(t, 200, "ok")
		overloadHold(p, "bypasses")
		wantEqual(t, "connections taken", p.stat("listener.in.downstream_cx_total"), before)
	})
	waiting.reply().want(t, 200, "ok")

	press(action, "stop_accepting_requests", "0.5", 50)
	statuses := map[int]int{}
	for range 60 {
		statuses[kept.send(overloadRequest).reply().status]++
	}
	if statuses[200] == 0 || statuses[503] == 0 {
		t.Errorf("at half scale the statuses were %v", statuses)
	}
	press(action, "stop_accepting_requests", "0", 0)

	during(action, "disable_http_keepalive", func() {
		kept.send(overloadRequest).reply().want(t, 200, "ok")
		_, err := kept.reader.ReadByte()
		wantEqual(t, "the read after the response", err, io.EOF)
	})
	p.waitStat("http.in.downstream_cx_overload_disable_keepalive", 1)
}

func TestOverloadFixedHeap(t *testing.T) {
	t.Parallel()
	const triggers = "triggers: [{name: heap, threshold: {value: 0.9}}]"
	p := startProxy(t, overloadBootstrap("overload_manager: "+mapping("refresh_interval: 0.05s",
		"resource_monitors: "+list(extension("heap", "resource_monitors.fixed_heap.v3.FixedHeapConfig", "max_heap_size_bytes_runtime: {default_value: 8000000000, runtime_key: heap}")),
		"actions: "+list(mapping("name: envoy.overload_actions.stop_accepting_requests", triggers), mapping("name: envoy.overload_actions.shrink_heap", triggers,
			`typed_config: {"@type": type.googleapis.com/envoy.config.overload.v3.ShrinkHeapConfig, timer_interval: 1s, max_unfreed_memory_bytes: 0}`))),
		overloadListener("in")))
	c := p.client(h2)
	c.get("/").want(t, 200, "ok")
	overloadSetRuntime(p, "heap=100000")
	p.waitStat("overload.envoy.overload_actions.stop_accepting_requests.active", 1)
	c.get("/").want(t, 503, "envoy overloaded")
	eventually(t, "the heap was shrunk", func() bool { return p.stat("overload.envoy.overload_actions.shrink_heap.shrink_count") > 0 })
	overloadSetRuntime(p, "heap=")
	p.waitStat("overload.envoy.overload_actions.stop_accepting_requests.active", 0)
	c.get("/").want(t, 200, "ok")
}
