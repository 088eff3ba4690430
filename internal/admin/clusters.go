package admin

import (
	"cmp"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"
)

func (h *handler) serveClusters(w http.ResponseWriter, q query) *refusal {
	if refused := q.allowOnly("format"); refused != nil {
		return refused
	}
	page := h.source.Clusters()
	if q["format"] == "json" {
		return writeJSON(w, page)
	}
	for _, cluster := range page.GetClusterStatuses() {
		writeLines(w, "", prefixed(cluster.GetName(), clusterLines(cluster)))
	}
	return nil
}

func prefixed(prefix string, lines []string) []string {
	for i := range lines {
		lines[i] = prefix + "::" + lines[i]
	}
	return lines
}

func clusterLines(cluster *adminv3.ClusterStatus) []string {
	lines := []string{"observability_name::" + cluster.GetObservabilityName()}
	if threshold := cluster.GetSuccessRateEjectionThreshold(); threshold != nil {
		lines = append(lines, "outlier::success_rate_ejection_threshold::"+rate(threshold))
	}
	if threshold := cluster.GetLocalOriginSuccessRateEjectionThreshold(); threshold != nil {
		lines = append(lines, "outlier::local_origin_success_rate_ejection_threshold::"+rate(threshold))
	}
	for _, limits := range cluster.GetCircuitBreakers().GetThresholds() {
		lines = append(lines, prefixed(strings.ToLower(limits.GetPriority().String())+"_priority", []string{
			fmt.Sprint("max_connections::", limits.GetMaxConnections().GetValue()),
			fmt.Sprint("max_pending_requests::", limits.GetMaxPendingRequests().GetValue()),
			fmt.Sprint("max_requests::", limits.GetMaxRequests().GetValue()),
			fmt.Sprint("max_retries::", limits.GetMaxRetries().GetValue()),
		})...)
	}
	lines = append(lines, fmt.Sprint("added_via_api::", cluster.GetAddedViaApi()))
	if name := cluster.GetEdsServiceName(); name != "" {
		lines = append(lines, "eds_service_name::"+name)
	}
	for _, host := range cluster.GetHostStatuses() {
		lines = append(lines, prefixed(addressText(host.GetAddress()), hostLines(host))...)
	}
	return lines
}

func hostLines(host *adminv3.HostStatus) (lines []string) {
	for _, stat := range host.GetStats() {
		lines = append(lines, fmt.Sprint(stat.GetName(), "::", stat.GetValue()))
	}
	slices.Sort(lines)
	return append(lines,
		"hostname::"+host.GetHostname(),
		"health_flags::"+healthFlags(host.GetHealthStatus()),
		fmt.Sprint("weight::", host.GetWeight()),
		"region::"+host.GetLocality().GetRegion(),
		"zone::"+host.GetLocality().GetZone(),
		"sub_zone::"+host.GetLocality().GetSubZone(),
		fmt.Sprint("priority::", host.GetPriority()),
		"success_rate::"+rate(host.GetSuccessRate()),
		"local_origin_success_rate::"+rate(host.GetLocalOriginSuccessRate()),
	)
}

func healthFlags(health *adminv3.HostHealthStatus) string {
	var flags string
	add := func(name string, set bool) {
		if set {
			flags += "/" + name
		}
	}
	eds := health.GetEdsHealthStatus()
	add("failed_active_hc", health.GetFailedActiveHealthCheck())
	add("failed_outlier_check", health.GetFailedOutlierCheck())
	add("failed_eds_health", eds == corev3.HealthStatus_UNHEALTHY || eds == corev3.HealthStatus_TIMEOUT)
	add("degraded_active_hc", health.GetFailedActiveDegradedCheck())
	add("degraded_eds_health", eds == corev3.HealthStatus_DEGRADED)
	add("pending_dynamic_removal", health.GetPendingDynamicRemoval())
	add("pending_active_hc", health.GetPendingActiveHc())
	add("excluded_via_immediate_hc_fail", health.GetExcludedViaImmediateHcFail())
	add("active_hc_timeout", health.GetActiveHcTimeout())
	add("eds_status_draining", eds == corev3.HealthStatus_DRAINING)
	return cmp.Or(flags, "healthy")
}

// rate is -1 where too few requests were seen to give one.
func rate(percent *typev3.Percent) string {
	if percent == nil {
		return "-1"
	}
	return fmt.Sprint(percent.GetValue())
}

func addressText(address *corev3.Address) string {
	if socket := address.GetSocketAddress(); socket != nil {
		return net.JoinHostPort(socket.GetAddress(), strconv.FormatUint(uint64(socket.GetPortValue()), 10))
	}
	if inner := address.GetEnvoyInternalAddress(); inner != nil {
		return "envoy://" + inner.GetServerListenerName() + "/" + inner.GetEndpointId()
	}
	return address.GetPipe().GetPath()
}
