package outlier

import (
	"time"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/support"
)

// rule is a ground for ejection.
type rule uint8

const (
	consecutive5xx rule = iota
	consecutiveGatewayFailure
	consecutiveLocalFailure
	successRate
	localSuccessRate
	failurePercentage
	localFailurePercentage
	rules

	// streakRules is how many of the rules, from the first, count failures in a row.
	streakRules = successRate
)

// String returns the rule's name in Envoy's statistics.
func (r rule) String() string {
	return [rules]string{
		consecutive5xx:            "consecutive_5xx",
		consecutiveGatewayFailure: "consecutive_gateway_failure",
		consecutiveLocalFailure:   "consecutive_local_origin_failure",
		successRate:               "success_rate",
		localSuccessRate:          "local_origin_success_rate",
		failurePercentage:         "failure_percentage",
		localFailurePercentage:    "local_origin_failure_percentage",
	}[r]
}

type config struct {
	interval                     time.Duration
	baseTime, maxTime, maxJitter time.Duration
	maxPercent                   int
	alwaysEjectOne               bool
	splitOrigins                 bool
	checkRestores                bool
	detectDegraded               bool

	// enforcing is the chance, in percent, that breaking a rule leads to ejection.
	enforcing [rules]uint32
	// A limit of zero turns its rule off.
	streakLimits                   [streakRules]uint32
	successRate, failurePercentage quorum
	deviations                     float64
	failureThreshold               uint32
}

func compileConfig(s compile.Scope, cfg *clusterv3.OutlierDetection) config {
	base := compile.Duration(cfg.GetBaseEjectionTime(), 30*time.Second)
	c := config{
		interval:       max(compile.Duration(cfg.GetInterval(), 10*time.Second), time.Millisecond),
		baseTime:       base,
		maxTime:        compile.Duration(cfg.GetMaxEjectionTime(), max(300*time.Second, base)),
		maxJitter:      compile.Duration(cfg.GetMaxEjectionTimeJitter(), 0),
		maxPercent:     int(compile.Uint32(cfg.GetMaxEjectionPercent(), 10)),
		alwaysEjectOne: cfg.GetAlwaysEjectOneHost().GetValue(),
		splitOrigins:   cfg.GetSplitExternalLocalOriginErrors(),
		checkRestores:  compile.Bool(cfg.GetSuccessfulActiveHealthCheckUnejectHost(), true),
		detectDegraded: cfg.GetDetectDegradedHosts().GetValue(),
		enforcing: [rules]uint32{
			consecutive5xx:            compile.Uint32(cfg.GetEnforcingConsecutive_5Xx(), 100),
			consecutiveGatewayFailure: compile.Uint32(cfg.GetEnforcingConsecutiveGatewayFailure(), 0),
			consecutiveLocalFailure:   compile.Uint32(cfg.GetEnforcingConsecutiveLocalOriginFailure(), 100),
			successRate:               compile.Uint32(cfg.GetEnforcingSuccessRate(), 100),
			localSuccessRate:          compile.Uint32(cfg.GetEnforcingLocalOriginSuccessRate(), 100),
			failurePercentage:         compile.Uint32(cfg.GetEnforcingFailurePercentage(), 0),
			localFailurePercentage:    compile.Uint32(cfg.GetEnforcingFailurePercentageLocalOrigin(), 0),
		},
		streakLimits: [streakRules]uint32{
			consecutive5xx:            compile.Uint32(cfg.GetConsecutive_5Xx(), 5),
			consecutiveGatewayFailure: compile.Uint32(cfg.GetConsecutiveGatewayFailure(), 5),
			consecutiveLocalFailure:   compile.Uint32(cfg.GetConsecutiveLocalOriginFailure(), 5),
		},
		successRate: quorum{
			hosts:    compile.Uint32(cfg.GetSuccessRateMinimumHosts(), 5),
			attempts: compile.Uint32(cfg.GetSuccessRateRequestVolume(), 100),
		},
		failurePercentage: quorum{
			hosts:    compile.Uint32(cfg.GetFailurePercentageMinimumHosts(), 5),
			attempts: compile.Uint32(cfg.GetFailurePercentageRequestVolume(), 50),
		},
		deviations:       float64(compile.Uint32(cfg.GetSuccessRateStdevFactor(), 1900)) / 1000,
		failureThreshold: compile.Uint32(cfg.GetFailurePercentageThreshold(), 85),
	}
	if c.maxTime < c.baseTime {
		s.Field("max_ejection_time").Failf("raise it, or lower base_ejection_time", "%v is less than base_ejection_time, which is %v", c.maxTime, c.baseTime)
	}
	return c
}

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return []support.Table{
		support.Honour(&clusterv3.OutlierDetection{},
			"interval", "base_ejection_time", "max_ejection_time", "max_ejection_time_jitter",
			"max_ejection_percent", "always_eject_one_host", "split_external_local_origin_errors",
			"successful_active_health_check_uneject_host", "detect_degraded_hosts",
			"consecutive_5xx", "enforcing_consecutive_5xx",
			"consecutive_gateway_failure", "enforcing_consecutive_gateway_failure",
			"consecutive_local_origin_failure", "enforcing_consecutive_local_origin_failure",
			"success_rate_minimum_hosts", "success_rate_request_volume", "success_rate_stdev_factor",
			"enforcing_success_rate", "enforcing_local_origin_success_rate",
			"failure_percentage_minimum_hosts", "failure_percentage_request_volume", "failure_percentage_threshold",
			"enforcing_failure_percentage", "enforcing_failure_percentage_local_origin"),
	}
}
