package proxy

import (
	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"

	bootstrapv1 "github.com/sendling/sendling/api/bootstrap/v1"
	"github.com/sendling/sendling/internal/cel"
	"github.com/sendling/sendling/internal/cluster"
	"github.com/sendling/sendling/internal/codec/protocol"
	"github.com/sendling/sendling/internal/controlplane"
	"github.com/sendling/sendling/internal/discovered"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/listener"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/matcher/unified"
	"github.com/sendling/sendling/internal/mesh/agentpb"
	"github.com/sendling/sendling/internal/mutation"
	"github.com/sendling/sendling/internal/overload"
	"github.com/sendling/sendling/internal/proxyproto"
	"github.com/sendling/sendling/internal/ratelimit"
	"github.com/sendling/sendling/internal/route"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/accesslog"
	"github.com/sendling/sendling/internal/telemetry/statsconfig"
	"github.com/sendling/sendling/internal/telemetry/statsink"
	"github.com/sendling/sendling/internal/telemetry/tracing"
	"github.com/sendling/sendling/internal/transport"
)

// newChecker gathers the tables of every compiler.
func newChecker(registry *extension.Registry) (*support.Checker, error) {
	return support.NewLazyChecker(
		mutation.Tables(),
		bootstrapTables(), support.CoreTables(), registry.Tables(),
		listener.Tables(), overload.Tables(), proxyproto.Tables(), cluster.Tables(), route.Tables(),
		ratelimit.Tables(), discovered.Tables(), controlplane.Tables(), transport.Tables(), secret.Tables(),
		protocol.Tables(), matcher.Tables(), unified.Tables(), cel.Tables(), accesslog.Tables(), runtimekeys.Tables(), source.Tables(),
		tracing.Tables(),
		statsconfig.Tables(), statsink.Tables(),
	)
}

func bootstrapTables() []support.Table {
	return []support.Table{
		support.Honour(&bootstrapv3.Bootstrap{}, "node", "static_resources", "admin", "bootstrap_extensions",
			"dynamic_resources", "layered_runtime", "overload_manager", "cluster_manager",
			"stats_config", "stats_flush_interval", "stats_flush_on_admin", "stats_eviction_interval", "application_log_config").
			BestEffort("tracing", "stats_sinks").
			Harmless("a statistic lives as long as what it counts", "deferred_stat_options").
			Harmless("there are no such statistics", "stats_server_version_override", "enable_dispatcher_stats").
			Harmless("it is for profiling Envoy itself", "perf_tracing_file_path").
			Harmless("it tunes Envoy's threads or memory",
				"watchdog", "watchdogs", "memory_allocator_manager", "enable_worker_cpu_affinity", "grpc_async_client_manager_config"),
		support.Honour(&bootstrapv3.Bootstrap_DynamicResources{}, "lds_config", "cds_config", "ads_config"),
		support.Honour(&bootstrapv3.Bootstrap_StaticResources{}, "listeners", "clusters", "secrets"),
		support.Honour(&bootstrapv3.Bootstrap_ApplicationLogConfig{}, "log_format"),
		support.Honour(&bootstrapv3.Bootstrap_ApplicationLogConfig_LogFormat{}, "text_format", "json_format"),
		support.Honour(&bootstrapv3.Admin{}, "address", "allow_paths").
			Harmless("admin requests are not logged", "access_log", "access_log_path").
			Harmless("profiles are served at /debug/pprof, not written", "profile_path").
			Harmless("the admin port is always exempt", "ignore_global_conn_limit"),
		support.Honour(&bootstrapv1.Credentials{}, "key_staleness_limit", "require_all_before_ready"),
		support.Honour(&bootstrapv1.StatusPorts{}, "readiness", "metrics"),
		support.Honour(&agentpb.Agent{}, "sds_cluster", "certificate", "ca_bundle", "crl_file", "prometheus", "shutdown_notice"),

		// The node is sent to control planes as it stands.
		support.Honour(&corev3.Node{},
			"id", "cluster", "metadata", "locality", "user_agent_name", "user_agent_version", "user_agent_build_version",
			"client_features"),
		support.Honour(&corev3.BuildVersion{}, "version", "metadata"),
		support.Honour(&typev3.SemanticVersion{}, "major_number", "minor_number", "patch"),
	}
}
