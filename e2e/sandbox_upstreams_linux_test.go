package e2e

import (
	"io"
	"maps"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
)

func TestSandboxDynamicConfigFromFiles(t *testing.T) {
	t.Parallel()
	resources := func(name, service string) string {
		return replayedBootstrap(t, "envoy-examples/dynamic-config-fs/configs/"+name, sandboxPlaces{"service1:8080": service}.with(10000))
	}
	first, second := sandboxService(t, "service1", nil).address(), sandboxService(t, "service2", nil).address()
	clusters := writeFile(t, "cds.yaml", resources("cds.yaml", first))
	places := sandboxPlaces{"/var/lib/envoy/cds.yaml": clusters, "/var/lib/envoy/lds.yaml": writeFile(t, "lds.yaml", resources("lds.yaml", first))}
	p := startSandbox(t, "dynamic-config-fs/envoy.yaml", places, 10000, 19000)
	c := p.clientOf(10000)
	c.get("/").want(t, 200, "service1")
	must(0, os.Rename(writeFile(t, "cds.yaml", resources("cds.yaml", second)), clusters))(t)
	eventually(t, "the second service answers", func() bool { return c.get("/").body == "service2" })
	_, port, _ := net.SplitHostPort(second)
	wantContains(t, "the dump", p.admin("/config_dump").body, "dynamic_active_clusters", port)
}

func TestSandboxDynamicConfigFromAControlPlane(t *testing.T) {
	t.Parallel()
	plane := startControlPlaneWith(t, controlPlaneOptions{loopback: true})
	plane.set("1", listener{}.resource(), sandboxService(t, "service1", nil).cluster(h1).resource())
	p := startSandbox(t, "dynamic-config-cp/envoy.yaml", sandboxPlaces{"go-control-plane:18000": plane.address}, 19000)
	plane.waitAck(ldsType, "1")
	c := p.client(h1)
	c.get("/").want(t, 200, "service1")
	plane.set("2", listener{}.resource(), sandboxService(t, "service2", nil).cluster(h1).resource())
	eventually(t, "the second service answers", func() bool { return c.get("/").body == "service2" })
	plane.stop()
	p.waitStat("control_plane.connected_state", 0)
	c.get("/").want(t, 200, "service2")
}

func TestSandboxLocalityLoadBalancing(t *testing.T) {
	t.Parallel()
	places := sandboxPlaces{}
	var failing sync.Map
	for _, name := range []string{"local-1", "local-2", "remote-1", "remote-2"} {
		places["backend-"+name+":8080"] = startUpstream(t, func(w http.ResponseWriter, _ *http.Request) {
			if _, fails := failing.Load(name); fails {
				w.WriteHeader(http.StatusServiceUnavailable)
			}
			_, _ = io.WriteString(w, name)
		}).address()
	}
	p := startSandbox(t, "locality-load-balancing/envoy.yaml", places, 3000, 8001)
	c := p.clientOf(3000)
	wantServing := func(healthy int, want string) {
		t.Helper()
		p.waitStat("cluster.backend.membership_healthy", healthy)
		served := map[string]bool{}
		for range 100 {
			served[c.get("/").body] = true
		}
		wantEqual(t, "those that served", strings.Join(slices.Sorted(maps.Keys(served)), " "), want)
	}
	wantServing(4, "local-1")
	failing.Store("local-1", true)
	wantServing(3, "local-2 remote-1")
	// Half of a priority carries 70% of its load.
	failing.Store("local-2", true)
	wantServing(2, "remote-1 remote-2")
}

func TestSandboxRouteMirror(t *testing.T) {
	t.Parallel()
	places, services := sandboxPlaces{}, map[string]*upstream{}
	for _, name := range []string{"service1", "service1-mirror", "service2", "service2-mirror"} {
		services[name] = sandboxService(t, name, nil)
		places[name+":8080"] = services[name].address()
	}
	c := startSandbox(t, "route-mirror/envoy.yaml", places, 10000).clientOf(10000)
	c.get("/service/1", "Host", "localhost:10000").want(t, 200, "service1")
	for _, mirror := range []string{"", "absent", "service2-mirror"} {
		c.get("/service/2", "Host", "localhost:10000", "x-mirror-cluster", mirror).want(t, 200, "service2")
	}
	for _, name := range []string{"service1-mirror", "service2-mirror"} {
		eventually(t, name+" has a copy", func() bool { return len(services[name].seen()) == 1 })
		wantEqual(t, "the copy's host", services[name].last(t).Host, "localhost-shadow:10000")
	}
	wantHeaders(t, services["service2-mirror"].last(t).Header, "x-mirror-cluster", "service2-mirror")
}

// wantOneTrace checks that the spans of a request through several proxies form one tree, and returns their names.
func wantOneTrace(t *testing.T, collector *tracingCollector, spans int) string {
	t.Helper()
	found := collector.wait("every span", spans, func(tracedSpan) bool { return true })
	var names []string
	for _, span := range found {
		wantEqual(t, "trace of "+span.name, span.trace, found[0].trace)
		if span.parent != "" && !slices.ContainsFunc(found, func(other tracedSpan) bool { return other.id == span.parent }) {
			t.Errorf("the parent of %s was not reported", span.name)
		}
		names = append(names, strings.ToLower(span.name))
	}
	return strings.Join(names, " ")
}

func TestSandboxZipkinAndOpenTelemetry(t *testing.T) {
	t.Parallel()
	for _, sandbox := range []string{"zipkin", "opentelemetry"} {
		t.Run(sandbox, func(t *testing.T) {
			t.Parallel()
			collector := startTracingCollector(t)
			places := sandboxPlaces{
				"zipkin:9411": collector.web.address(), "opentelemetry:4317": collector.clusters[0].endpoints[0],
				"service-1:8080": sandboxService(t, "service1", nil).address(), "service-2:8080": sandboxService(t, "service2", nil).address(),
			}
			places["envoy-2:10000"] = startSandbox(t, sandbox+"/envoy-2.yaml", places, 10000).at(10000)
			first := startSandbox(t, sandbox+"/envoy-1.yaml", places, 10000, 10001)
			places["envoy-1:10000"], places["envoy-1:10001"] = first.at(10000), first.at(10001)
			c := startSandbox(t, sandbox+"/envoy-front-proxy.yaml", places, 10000).clientOf(10000)
			c.get("/trace/2").want(t, 200, "service2")
			// An inbound span takes the name of its caller's.
			wantContains(t, "the spans", wantOneTrace(t, collector, 3), "routetoenvoy2viaenvoy1")
			c.get("/trace/1").want(t, 200, "service1")
			collector.wait("the other trace", 1, func(span tracedSpan) bool { return strings.EqualFold(span.name, "routeToEnvoy1") })
		})
	}
}

func TestSandboxJaegerTracing(t *testing.T) {
	t.Parallel()
	collector := startTracingCollector(t)
	places := sandboxPlaces{"jaeger:9411": collector.web.address(), "127.0.0.1:8080": sandboxService(t, "stock", nil).address()}
	places["service2:8000"] = startSandbox(t, "jaeger-tracing/service2-envoy-jaeger.yaml", places, 8000, 8001).at(8000)
	// The first service calls the second through its own proxy, and passes the trace's headers on.
	var outbound atomic.Pointer[client]
	places["127.0.0.1:8080"] = startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		call := outbound.Load().request("GET", "/trace/2", nil)
		call.Header = r.Header.Clone()
		got, _ := outbound.Load().try(call)
		_, _ = io.WriteString(w, got.body)
	}).address()
	first := startSandbox(t, "jaeger-tracing/service1-envoy-jaeger.yaml", places, 8000, 9000, 8001)
	outbound.Store(first.clientOf(9000))
	places["service1:8000"] = first.at(8000)
	startSandbox(t, "jaeger-tracing/envoy.yaml", places, 10000).clientOf(10000).get("/trace/1").want(t, 200, "stock")
	wantContains(t, "the spans", wantOneTrace(t, collector, 4), "checkavailability", "checkstock")
}
