package health

import (
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	datav3 "github.com/envoyproxy/go-control-plane/envoy/data/core/v3"
	filesinkv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/health_check/event_sinks/file/v3"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/telemetry/accesslog"
)

func compileEventLogs(s compile.Scope, cfg *corev3.HealthCheck, sinks *accesslog.Sinks) (logs []*accesslog.EventLog) {
	if path := cfg.GetEventLogPath(); path != "" {
		logs = append(logs, sinks.CompileEventLog(s.Field("event_log_path"), path))
	}
	for i, logger := range cfg.GetEventLogger() {
		at, file := s.Field("event_logger").Index(i).Field("typed_config"), new(filesinkv3.HealthCheckEventFileSink)
		if logger.GetTypedConfig().UnmarshalTo(file) != nil {
			at.Warn("only a HealthCheckEventFileSink is supported, so this logger gets no events")
			continue
		}
		logs = append(logs, sinks.CompileEventLog(at.Field("event_log_path"), file.GetEventLogPath()))
	}
	return logs
}

// writeEvents tells the event logs what a result came to.
func (m *Monitor) writeEvents(before, after State, r result) {
	c := m.checker
	if c.eventLogs == nil {
		return
	}
	write := func(event *datav3.HealthCheckEvent) {
		event.ClusterName, event.HealthCheckerType, event.Timestamp = c.cluster.Name, c.kind(), timestamppb.Now()
		m.target.Describe(event)
		for _, log := range c.eventLogs {
			log.Write(event)
		}
	}
	if r.verdict != passed {
		if after.Failed && !before.Failed {
			write(&datav3.HealthCheckEvent{Event: &datav3.HealthCheckEvent_EjectUnhealthyEvent{
				EjectUnhealthyEvent: &datav3.HealthCheckEjectUnhealthy{FailureType: r.verdict.failureType(), HttpStatusCode: r.status},
			}})
		}
		if before.Pending || c.source.GetAlwaysLogHealthCheckFailures() {
			write(&datav3.HealthCheckEvent{Event: &datav3.HealthCheckEvent_HealthCheckFailureEvent{
				HealthCheckFailureEvent: &datav3.HealthCheckFailure{FailureType: r.verdict.failureType(), HttpStatusCode: r.status, FirstCheck: before.Pending},
			}})
		}
		return
	}
	if before.Failed && !after.Failed {
		write(&datav3.HealthCheckEvent{Event: &datav3.HealthCheckEvent_AddHealthyEvent{AddHealthyEvent: &datav3.HealthCheckAddHealthy{FirstCheck: before.Pending}}})
	} else if c.source.GetAlwaysLogHealthCheckSuccess() {
		write(&datav3.HealthCheckEvent{Event: &datav3.HealthCheckEvent_SuccessfulHealthCheckEvent{SuccessfulHealthCheckEvent: new(datav3.HealthCheckSuccessful)}})
	}
	if after.Degraded && !before.Degraded {
		write(&datav3.HealthCheckEvent{Event: &datav3.HealthCheckEvent_DegradedHealthyHost{DegradedHealthyHost: new(datav3.DegradedHealthyHost)}})
	} else if before.Degraded && !after.Degraded {
		write(&datav3.HealthCheckEvent{Event: &datav3.HealthCheckEvent_NoLongerDegradedHost{NoLongerDegradedHost: new(datav3.NoLongerDegradedHost)}})
	}
}

func (c *Checker) kind() datav3.HealthCheckerType {
	switch {
	case c.source.GetHttpHealthCheck() != nil:
		return datav3.HealthCheckerType_HTTP
	case c.source.GetGrpcHealthCheck() != nil:
		return datav3.HealthCheckerType_GRPC
	}
	return datav3.HealthCheckerType_TCP
}

func (v verdict) failureType() datav3.HealthCheckFailureType {
	switch v {
	case unreachable:
		return datav3.HealthCheckFailureType_NETWORK
	case timedOut:
		return datav3.HealthCheckFailureType_NETWORK_TIMEOUT
	case withdrawn:
		return datav3.HealthCheckFailureType_PASSIVE
	}
	return datav3.HealthCheckFailureType_ACTIVE
}
