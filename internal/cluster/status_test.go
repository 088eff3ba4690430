package cluster

import (
	"errors"
	"maps"
	"testing"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
)

func TestStatus(t *testing.T) {
	r, a, b := newDiscoveryRig(t), startPatient(t), startServer(t)
	r.pushEDS("circuit_breakers { thresholds { max_retries { value: 8 } } }")
	check(t, r.tryAssign(inZone("east", 2, listed(a.Addr, "load_balancing_weight { value: 5 }"))+inZone("west", 1, "priority: 1"+listed(b, "health_status: TIMEOUT"))))

	a.failsRequests.Store(true)
	r.get("/")
	a.failsRequests.Store(false)
	busy, err := r.cluster.Send(r.request("/stream"), extension.SendOptions{})
	check(t, err)
	defer busy.Close()
	late, result := r.request("/hang"), make(chan error)
	go func() {
		_, err := r.send(late)
		result <- err
	}()
	// One that is cancelled before it is sent leaves its connection open.
	r.eventually("the third request has arrived", func() bool { return a.arrivals.Load() == 3 })
	late.Cancel(message.RouteTimeout)
	if err := <-result; !errors.Is(err, message.RouteTimeout) {
		t.Fatalf("err = %v", err)
	}
	r.awaitStat("upstream_cx_active", 1)

	status := r.manager.Status().GetClusterStatuses()[0]
	if !status.GetAddedViaApi() || status.GetEdsServiceName() != "service" || status.GetCircuitBreakers().GetThresholds()[0].GetMaxRetries().GetValue() != 8 {
		t.Errorf("status = %v", status)
	}
	hosts, got := status.GetHostStatuses(), make(map[string]uint64)
	for _, metric := range hosts[0].GetStats() {
		got[metric.GetName()] = metric.GetValue()
	}
	want := map[string]uint64{"cx_active": 1, "cx_total": 2, "cx_connect_fail": 0, "rq_active": 1, "rq_total": 3, "rq_success": 1, "rq_error": 2, "rq_timeout": 1}
	if !maps.Equal(got, want) || hosts[0].GetWeight() != 5 || hosts[0].GetHealthStatus().GetEdsHealthStatus() != corev3.HealthStatus_HEALTHY {
		t.Errorf("first host = %v, want the counts %v", hosts[0], want)
	}
	hosts[1].Stats = nil
	second := compiletest.Parse(t, &adminv3.HostStatus{},
		"address {"+addressText(b)+"} weight: 1 priority: 1 locality { zone: 'west' } health_status { eds_health_status: TIMEOUT }")
	if !proto.Equal(hosts[1], second) {
		t.Errorf("second host = %v, want %v", hosts[1], second)
	}
}

func TestEndpointsDump(t *testing.T) {
	r, a, b := newDiscoveryRig(t), startServer(t), startServer(t)
	r.pushEDS("")
	const weight = " load_balancing_weight { value: 3 } "
	assignment := "policy { overprovisioning_factor { value: 120 } }" +
		inZone("east", 2, listed(a, "health_status: HEALTHY"+weight)) + inZone("east", 4, "priority: 1"+listed(b, "health_status: DEGRADED"+weight))
	check(t, r.tryAssign(assignment))

	dump, got := r.manager.EndpointsDump().GetDynamicEndpointConfigs()[0], new(endpointv3.ClusterLoadAssignment)
	check(t, dump.GetEndpointConfig().UnmarshalTo(got))
	want := compiletest.Parse(t, &endpointv3.ClusterLoadAssignment{}, "cluster_name: 'service' "+assignment)
	if !proto.Equal(got, want) || dump.GetVersionInfo() != "v7" {
		t.Errorf("dump = %v, want version v7 of %v", dump, want)
	}
}
