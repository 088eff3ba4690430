package proxy

import (
	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/telemetry/statsconfig"
	"github.com/sendling/sendling/internal/telemetry/statsink"
)

// checkedSettings returns what the walk is to see of a bootstrap: not its resources, which
// have their turn, nor the insides of other projects' telemetry, which is left out with a warning.
func checkedSettings(cfg *bootstrapv3.Bootstrap) *bootstrapv3.Bootstrap {
	settings := compile.Without(cfg, "static_resources", "bootstrap_extensions")
	for _, extension := range cfg.GetBootstrapExtensions() {
		if isIstioWorkloadLabels(extension) {
			extension = &corev3.TypedExtensionConfig{Name: extension.GetName(), TypedConfig: compile.Pack(new(emptypb.Empty))}
		}
		settings.BootstrapExtensions = append(settings.BootstrapExtensions, extension)
	}
	return settings
}

// isIstioWorkloadLabels reports whether an extension is the one that fetches the names by
// which Istio's own filters label their metrics.
func isIstioWorkloadLabels(cfg *corev3.TypedExtensionConfig) bool {
	return compile.TypeName(cfg.GetTypedConfig()) == "istio.workload.BootstrapExtension"
}

// readTelemetrySettings takes the bootstrap at s, before any statistic is made.
func (p *Proxy) readTelemetrySettings(s compile.Scope, cfg *bootstrapv3.Bootstrap) {
	rules := statsconfig.Compile(s.Field("stats_config"), cfg.GetStatsConfig(), p.commandLine.GetStatsTag())
	rules.KeepSamples = statsink.NeedSamples(cfg.GetStatsSinks())
	p.stats.Follow(rules)

	if cfg.GetApplicationLogConfig() != nil && p.commandLine == nil {
		s.Field("application_log_config").Harmless("the program that embeds the proxy chooses how it logs")
	}

	var allowed matcher.Strings
	for i, path := range cfg.GetAdmin().GetAllowPaths() {
		allowed = append(allowed, matcher.CompileString(s.Field("admin").Field("allow_paths").Index(i), path))
	}
	if allowed != nil {
		p.adminAllows = allowed.Match
	}
}
