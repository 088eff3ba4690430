package proxy

import (
	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/telemetry/statsconfig"
	"github.com/sendling/sendling/internal/telemetry/statsink"
)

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
