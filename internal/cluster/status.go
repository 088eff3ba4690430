package cluster

import (
	"net"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"google.golang.org/protobuf/types/known/timestamppb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sendling/sendling/internal/cluster/balancer"
	"github.com/sendling/sendling/internal/cluster/outlier"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/protopart"
)

// Status describes the clusters in service, for /clusters.
func (m *Manager) Status() *adminv3.Clusters {
	all := new(adminv3.Clusters)
	for _, c := range m.all() {
		external, localOrigin := c.outliers.EjectionThresholds()
		status := &adminv3.ClusterStatus{
			Name:                                    c.name,
			ObservabilityName:                       c.statName,
			EdsServiceName:                          c.serviceName,
			AddedViaApi:                             c.discovered,
			CircuitBreakers:                         c.limits.Proto(),
			SuccessRateEjectionThreshold:            percentOf(external),
			LocalOriginSuccessRateEjectionThreshold: percentOf(localOrigin),
		}
		c.forEach(func(e *endpoint) { status.HostStatuses = append(status.HostStatuses, e.hostStatus()) })
		all.ClusterStatuses = append(all.ClusterStatuses, status)
	}
	return all
}

func (e *endpoint) hostStatus() *adminv3.HostStatus {
	checked := e.monitor.State()
	external, localOrigin := e.record.SuccessRates()
	listed := e.status
	if listed == corev3.HealthStatus_UNKNOWN {
		listed = corev3.HealthStatus_HEALTHY
	}
	return &adminv3.HostStatus{
		Address:  addressOf(e.location.Load().addresses[0]),
		Hostname: e.hostname,
		Weight:   e.currentWeight(),
		Priority: e.priority,
		Locality: localityOf(e.locality),
		Stats:    e.metrics(),
		HealthStatus: &adminv3.HostHealthStatus{
			EdsHealthStatus:                listed,
			FailedActiveHealthCheck:        checked.Failed,
			FailedActiveDegradedCheck:      checked.Degraded,
			ActiveHcTimeout:                checked.TimedOut,
			ExcludedViaImmediateHcFail:     checked.Excluded,
			PendingActiveHc:                checked.Pending && e.cluster.members.excludePending,
			FailedOutlierCheck:             e.record.Ejected(),
			FailedDegradedOutlierDetection: e.record.Degraded(),
			PendingDynamicRemoval:          e.lingering,
		},
		SuccessRate:            percentOf(external),
		LocalOriginSuccessRate: percentOf(localOrigin),
	}
}

// metrics are in Envoy's order: the counters, and then the gauges.
func (e *endpoint) metrics() []*adminv3.SimpleMetric {
	usage := e.pool.Usage()
	return []*adminv3.SimpleMetric{
		{Name: "cx_connect_fail", Value: usage.ConnectFailures},
		{Name: "cx_total", Value: usage.Connections},
		{Name: "rq_error", Value: e.outcomes.failed.Load()},
		{Name: "rq_success", Value: e.outcomes.succeeded.Load()},
		{Name: "rq_timeout", Value: e.outcomes.timedOut.Load()},
		{Name: "rq_total", Value: usage.Requests},
		{Name: "cx_active", Value: usage.OpenConnections, Type: adminv3.SimpleMetric_GAUGE},
		{Name: "rq_active", Value: usage.OpenRequests, Type: adminv3.SimpleMetric_GAUGE},
	}
}

// EndpointsDump describes the endpoints of the clusters in service as they are now, for
// /config_dump?include_eds. As in Envoy, those of a cluster that CDS sent are the dynamic ones.
func (m *Manager) EndpointsDump() *adminv3.EndpointsConfigDump {
	dump := new(adminv3.EndpointsConfigDump)
	for _, c := range m.all() {
		packed := compile.Pack(c.members.describe())
		version, at := c.eds.received()
		var updated *timestamppb.Timestamp
		if !at.IsZero() {
			updated = timestamppb.New(at)
		}
		if c.discovered {
			dump.DynamicEndpointConfigs = append(dump.DynamicEndpointConfigs,
				&adminv3.EndpointsConfigDump_DynamicEndpointConfig{EndpointConfig: packed, VersionInfo: version, LastUpdated: updated})
		} else {
			dump.StaticEndpointConfigs = append(dump.StaticEndpointConfigs,
				&adminv3.EndpointsConfigDump_StaticEndpointConfig{EndpointConfig: packed, LastUpdated: updated})
		}
	}
	return dump
}

func (m *membership) describe() *endpointv3.ClusterLoadAssignment {
	m.mu.Lock()
	defer m.mu.Unlock()
	described := &endpointv3.ClusterLoadAssignment{
		ClusterName: m.cluster.assignmentName(),
		Policy: &endpointv3.ClusterLoadAssignment_Policy{
			OverprovisioningFactor: wrapperspb.UInt32(m.assignment.failover.Overprovisioning),
			WeightedPriorityHealth: m.assignment.failover.ByWeight,
		},
	}
	groups := make(map[place]*endpointv3.LocalityLbEndpoints)
	for _, e := range m.endpoints {
		group := groups[e.place]
		if group == nil {
			group = &endpointv3.LocalityLbEndpoints{Priority: e.priority, Locality: localityOf(e.locality)}
			if weight, ok := m.assignment.localityWeights[e.place]; ok {
				group.LoadBalancingWeight = wrapperspb.UInt32(weight)
			}
			groups[e.place] = group
			described.Endpoints = append(described.Endpoints, group)
		}
		group.LbEndpoints = append(group.LbEndpoints, e.describe())
	}
	return described
}

func (e *endpoint) describe() *endpointv3.LbEndpoint {
	status := corev3.HealthStatus_UNHEALTHY
	switch e.health() {
	case balancer.Healthy:
		status = corev3.HealthStatus_HEALTHY
	case balancer.Degraded:
		status = corev3.HealthStatus_DEGRADED
	}
	return &endpointv3.LbEndpoint{
		HostIdentifier: &endpointv3.LbEndpoint_Endpoint{
			Endpoint: &endpointv3.Endpoint{Address: addressOf(e.location.Load().addresses[0]), Hostname: e.hostname},
		},
		HealthStatus:        status,
		LoadBalancingWeight: wrapperspb.UInt32(e.weight),
	}
}

func addressOf(address net.Addr) *corev3.Address {
	if inner, ok := address.(internalAddress); ok {
		return &corev3.Address{Address: &corev3.Address_EnvoyInternalAddress{EnvoyInternalAddress: &corev3.EnvoyInternalAddress{
			AddressNameSpecifier: &corev3.EnvoyInternalAddress_ServerListenerName{ServerListenerName: inner.listener},
			EndpointId:           inner.id,
		}}}
	}
	if to, ok := address.(destination); ok {
		return protopart.SocketAddress(to.host.String(), uint32(to.port))
	}
	tcp, ok := address.(*net.TCPAddr)
	if !ok {
		return &corev3.Address{Address: &corev3.Address_Pipe{Pipe: &corev3.Pipe{Path: address.String()}}}
	}
	return protopart.SocketAddress(tcp.AddrPort().Addr().Unmap().String(), uint32(tcp.Port))
}

func localityOf(l balancer.Locality) *corev3.Locality {
	return &corev3.Locality{Region: l.Region, Zone: l.Zone, SubZone: l.SubZone}
}

// percentOf returns nil for a rate that is not known.
func percentOf(rate outlier.Rate) *typev3.Percent {
	if !rate.Known {
		return nil
	}
	return &typev3.Percent{Value: rate.Percent}
}
