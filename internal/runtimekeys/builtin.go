package runtimekeys

import (
	"strings"

	"github.com/sendling/sendling/internal/compile"
)

// RejectFragmentKey is set to false to have a fragment cut off a request's path, which is otherwise refused.
const RejectFragmentKey = "envoy.reloadable_features.http_reject_path_with_fragment"

// noteBuiltIn says so if Envoy would act on key without any resource naming it. Other keys
// get no note, since a resource that names them may yet be discovered.
func noteBuiltIn(s compile.Scope, key string) {
	if reason := tuningReason(key); reason != "" {
		s.Key(key).Harmless(reason)
	} else if instead := replacement(key); instead != "" {
		s.Key(key).Warn("Envoy may act on this key by itself, but here it has no effect unless a resource names it; " + instead)
	}
}

// tuningReason returns "" unless leaving the key out changes nothing that matters.
func tuningReason(key string) string {
	switch {
	case hasAnyPrefix(key, "re2.max_program_size."):
		return "matching takes linear time at any size"
	case hasAnyPrefix(key, "tracing.opentelemetry.min_flush_spans", "tracing.zipkin.min_flush_spans", "tracing.zipkin.request_timeout"):
		return "spans are sent at each flush interval, within the collector's own timeout"
	case hasAnyPrefix(key, "envoy.deprecated_features:", "envoy.features.enable_all_deprecated_features"):
		return "a field that is supported is accepted even if it is deprecated"
	case hasAnyPrefix(key, "health_check.min_interval", "health_check.max_interval", "upstream.base_retry_backoff_ms"):
		return "the configured intervals apply"
	case hasAnyPrefix(key, "envoy.disallow_global_stats", "envoy.restart_features.use_eds_cache_for_ads",
		"envoy.reloadable_features.fixed_heap_use_allocated", "envoy.reloadable_features.coalesce_lb_rebuilds_on_batch_update"):
		return "it tunes Envoy's internals"
	}
	return ""
}

// replacement returns what to do in the key's place, or "" if the key acts here too or is not one of Envoy's.
func replacement(key string) string {
	switch {
	case actsHere(key):
		return ""
	case hasAnyPrefix(key, "overload.", "envoy.resource_limits."):
		return "docs/reference/overload.md describes the limits that apply"
	case hasAnyPrefix(key, "circuit_breakers.", "outlier_detection.", "health_check.", "upstream."):
		return "set the matching field of the cluster or route"
	case hasAnyPrefix(key, "envoy.", "re2.", "router.", "http.", "http2.", "http_connection_manager.", "listener.", "ssl.",
		"fault.", "ratelimit.", "ip_tagging."):
		return "docs/compatibility.md describes the behaviour that applies"
	}
	return ""
}

// actsHere reports whether the proxy too reads key without being told to, of the families that get a warning.
func actsHere(key string) bool {
	switch key {
	case "overload.global_downstream_max_connections", RejectFragmentKey,
		"ratelimit.http_filter_enforcing", "ratelimit.tcp_filter_enabled", "ratelimit.tcp_filter_enforcing",
		"fault.http.max_active_faults", "fault.http.delay.fixed_delay_percent", "fault.http.delay.fixed_duration_ms",
		"fault.http.abort.abort_percent", "fault.http.abort.http_status", "fault.http.abort.grpc_status",
		"fault.http.rate_limit.response_percent":
		return true
	}
	return strings.HasPrefix(key, "ratelimit.") && strings.HasSuffix(key, ".http_filter_enabled") ||
		strings.HasPrefix(key, "envoy.resource_limits.listener.") && strings.HasSuffix(key, ".connection_limit")
}

func hasAnyPrefix(key string, prefixes ...string) bool {
	for _, prefix := range prefixes {
		if strings.HasPrefix(key, prefix) {
			return true
		}
	}
	return false
}
