package e2e

import (
	"fmt"
	"strings"
	"testing"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
)

func TestAResponseOfTwentyMegabytes(t *testing.T) {
	forEachMode(t, func(t *testing.T, mode xdsMode) {
		count, size := 50_000, 20_000_000
		if raceEnabled() {
			// Far slower there, and a quarter is still above gRPC's default limit.
			count, size = count/4, size/4
		}
		path := func(i int) string { return fmt.Sprintf("/%05d/%s", i, strings.Repeat("x", 400)) }
		host := &routev3.VirtualHost{Name: "all", Domains: []string{"*"}}
		for i := range count {
			host.Routes = append(host.Routes, &routev3.Route{
				Match:  &routev3.RouteMatch{PathSpecifier: &routev3.RouteMatch_Path{Path: path(i)}},
				Action: &routev3.Route_Route{Route: &routev3.RouteAction{ClusterSpecifier: &routev3.RouteAction_Cluster{Cluster: "up"}}},
			})
		}
		routes := &routev3.RouteConfiguration{Name: "routes", VirtualHosts: []*routev3.VirtualHost{host}}
		wantEqual(t, "the routes are large enough", proto.Size(routes) > size, true)

		plane := startControlPlane(t)
		in := decodeResource(t, listener{}.withRDS("routes", mode.source("initial_fetch_timeout: 0s")).resource())
		up := decodeResource(t, startUpstream(t, nil).cluster(h1).resource())
		plane.setMessages("1", in, up, routes)
		p := startProxy(t, plane.bootstrap(mode).String())
		plane.waitAck(rdsType, "1")
		c := p.client(h1)
		c.get(path(count-1)).want(t, 200, "ok")
		c.get(path(count)).want(t, 404, "")

		// The admin pages are searched for secrets at the end, which this would make slow.
		plane.setMessages("2", in, up, decodeResource(t, routesResource("routes", routeAllTo("up"))))
		plane.waitAck(rdsType, "2")
	}, modeADS, modeDelta)
}

func TestAServerThatRefusesALargeRequest(t *testing.T) {
	forEachMode(t, func(t *testing.T, mode xdsMode) {
		const limit = 32 << 10
		plane := startControlPlaneWith(t, controlPlaneOptions{grpc: []grpc.ServerOption{grpc.MaxRecvMsgSize(limit)}})
		serving := []string{listener{}.resource(), startUpstream(t, nil).cluster(h1).resource()}
		plane.set("1", serving...)
		p := startProxy(t, plane.bootstrap(mode).String())

		// Asking for the endpoints of all these takes more than the limit.
		for i := range 2 * limit >> 10 {
			serving = append(serving, cluster{name: fmt.Sprint(strings.Repeat("x", 1<<10), i)}.withEDS(mode.source()).resource())
		}
		plane.set("2", serving...)
		p.waitLog("ResourceExhausted", "larger than max")
		eventually(t, "the proxy has tried again", func() bool { return len(plane.admitted()) >= 2 })
		c := p.client(h1)
		for range 100 {
			c.get("/").want(t, 200, "ok")
		}
		// Without a back-off there would be a stream for every request or two.
		if streams := len(plane.admitted()); streams > 10+2*p.stat("server.uptime") {
			t.Errorf("the proxy opened %d streams", streams)
		}
	}, modeADS, modeDeltaADS)
}
