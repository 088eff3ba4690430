// Package orca weighs endpoints by the load that they report, with each response or on a
// stream of its own, for the client_side_weighted_round_robin policy.
package orca

import (
	"math"
	"slices"
	"strings"
	"time"

	orcav3 "github.com/cncf/xds/go/xds/data/orca/v3"
	weightedv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/client_side_weighted_round_robin/v3"
	commonv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/common/v3"
	"golang.org/x/net/http/httpguts"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/support"
)

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return []support.Table{
		support.Honour(&weightedv3.ClientSideWeightedRoundRobin{}, "enable_oob_load_report", "oob_reporting_period", "oob_reporting_config",
			"blackout_period", "weight_expiration_period", "weight_update_period", "error_utilization_penalty",
			"metric_names_for_computing_utilization", "slow_start_config"),
		support.Honour(&commonv3.OrcaOobReportingConfig{}, "port_value", "authority", "transport_socket_match_criteria"),
	}
}

// Policy says how reports become weights.
type Policy struct {
	// UpdateEvery is how often weights are worked out.
	UpdateEvery time.Duration
	// Stream is nil if reports come with responses.
	Stream *StreamSettings

	blackout, expiry time.Duration
	errorPenalty     float64
	metrics          []Metric
}

// StreamSettings say how reports are asked for out of band.
type StreamSettings struct {
	// Port is zero for the endpoint's own, Authority empty, and SocketLabels nil.
	Port         uint16
	Authority    string
	SocketLabels *structpb.Struct

	period time.Duration
}

// Compile returns the policy at s.
func Compile(s compile.Scope, cfg *weightedv3.ClientSideWeightedRoundRobin) *Policy {
	p := &Policy{
		UpdateEvery:  max(compile.Duration(cfg.GetWeightUpdatePeriod(), time.Second), 100*time.Millisecond),
		blackout:     compile.Duration(cfg.GetBlackoutPeriod(), 10*time.Second),
		expiry:       compile.Duration(cfg.GetWeightExpirationPeriod(), 3*time.Minute),
		errorPenalty: 1,
	}
	if penalty := cfg.GetErrorUtilizationPenalty(); penalty != nil {
		p.errorPenalty = float64(penalty.GetValue())
	}
	for i, name := range cfg.GetMetricNamesForComputingUtilization() {
		if metric := MetricNamed(name); metric != nil {
			p.metrics = append(p.metrics, metric)
		} else {
			s.Field("metric_names_for_computing_utilization").Index(i).Warn("no report has such a metric; write one such as mem_utilization or named_metrics.NAME")
		}
	}
	at, own := s.Field("oob_reporting_config"), cfg.GetOobReportingConfig()
	if !cfg.GetEnableOobLoadReport().GetValue() {
		if own != nil {
			at.Warn("it applies only with enable_oob_load_report")
		}
		return p
	}
	p.Stream = &StreamSettings{
		Port: uint16(own.GetPortValue()), Authority: own.GetAuthority(), SocketLabels: own.GetTransportSocketMatchCriteria(),
		period: compile.Duration(cfg.GetOobReportingPeriod(), 10*time.Second),
	}
	if !httpguts.ValidHostHeader(own.GetAuthority()) {
		at.Field("authority").Failf("write a host name here", "%q cannot be the host of a request", own.GetAuthority())
	}
	return p
}

// Report is what an endpoint says of its load.
type Report = orcav3.OrcaLoadReport

// Metric reads one figure of a report.
type Metric func(*Report) float64

// MetricNamed takes a field's name, or a map's and a key as in named_metrics.queue. It returns nil for any other.
func MetricNamed(name string) Metric {
	if field, key, _ := strings.Cut(name, "."); slices.Contains([]string{"named_metrics", "utilization", "request_cost"}, field) {
		return func(r *Report) float64 { return MapNamed(r, field)[key] }
	}
	return map[string]Metric{
		"cpu_utilization":         (*Report).GetCpuUtilization,
		"mem_utilization":         (*Report).GetMemUtilization,
		"application_utilization": (*Report).GetApplicationUtilization,
		"eps":                     (*Report).GetEps,
		"rps_fractional":          (*Report).GetRpsFractional,
	}[name]
}

// MapNamed returns one of a report's maps, or nil.
func MapNamed(r *Report, field string) map[string]float64 {
	switch field {
	case "named_metrics":
		return r.GetNamedMetrics()
	case "utilization":
		return r.GetUtilization()
	case "request_cost":
		return r.GetRequestCost()
	}
	return nil
}

// weigh returns requests a second for each unit of utilization, or 0 if the report does not tell.
func (p *Policy) weigh(r *Report) uint32 {
	var utilization float64
	for _, metric := range p.metrics {
		utilization = max(utilization, metric(r))
	}
	for _, fallback := range [...]float64{r.GetApplicationUtilization(), r.GetCpuUtilization()} {
		if utilization <= 0 {
			utilization = fallback
		}
	}
	rate := r.GetRpsFractional()
	utilization += p.errorPenalty * r.GetEps() / rate
	// Written so that NaN fails too.
	if weight := rate / utilization; rate > 0 && utilization > 0 && weight > 0 {
		return uint32(min(max(weight, 1), math.MaxUint32))
	}
	return 0
}
