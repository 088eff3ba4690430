package e2e

import (
	"fmt"
	"strings"
	"testing"
)

func TestRequestsStayInTheProxysZone(t *testing.T) {
	t.Parallel()
	near, far, plane := startBackend(t, "near"), startBackend(t, "far"), startControlPlane(t)
	inZone := func(zone string, entries ...string) string {
		return localityOf("locality: {zone: "+zone+"}", entries...)
	}
	assignment := func(name string, localities ...string) string {
		return xdsResource(edsType, mapping("cluster_name: "+name, "endpoints: "+list(localities...)))
	}
	// Nothing connects to the replicas.
	replica := func(port int) string {
		return "{endpoint: {address: " + socketAddress(fmt.Sprint("127.0.0.1:", port)) + "}}"
	}
	push := func(version string, replicas ...string) {
		plane.set(version, assignment("up", inZone("a", near.entry()), inZone("b", far.entry())), assignment("fleet", replicas...))
	}
	push("1", inZone("a", replica(1)), inZone("b", replica(2)))

	config := bootstrap{
		listeners: []listener{{}},
		clusters: []cluster{
			plane.cluster(modeXDS),
			cluster{fields: "common_lb_config: {zone_aware_lb_config: {min_cluster_size: 2}}"}.withEDS(modeXDS.source()),
			cluster{name: "fleet"}.withEDS(modeXDS.source()),
		},
		fields: "cluster_manager: {local_cluster_name: fleet}",
	}.String()
	p := startProxy(t, strings.Replace(config, "node: {", "node: {locality: {zone: a}, ", 1))
	client := p.client(h1)
	wantAnswers(t, client, map[string]int{"near": 10})
	wantEqual(t, "requests routed directly", p.stat("cluster.up.lb_zone_routing_all_directly"), 10)

	// With three quarters of the replicas and half of the endpoints, the zone sends a third away.
	push("2", inZone("a", replica(1), replica(3), replica(4)), inZone("b", replica(2)))
	eventually(t, "a request leaves the zone", func() bool { return client.get("/").body == "far" })
	wantEqual(t, "requests across zones", p.stat("cluster.up.lb_zone_routing_cross_zone"), 1)
}
