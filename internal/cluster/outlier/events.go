package outlier

import (
	"time"

	datav3 "github.com/envoyproxy/go-control-plane/envoy/data/cluster/v3"
	"google.golang.org/protobuf/types/known/timestamppb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sendling/sendling/internal/telemetry/accesslog"
)

// LogEvents has the named cluster's ejections and returns written to log, which may be nil.
// Call it before any endpoint is watched.
func (d *Detector) LogEvents(log *accesslog.EventLog, cluster string) {
	if d != nil {
		d.events, d.clusterName = log, cluster
	}
}

// writeEjection needs d.mu, as writeEvent does.
func (d *Detector) writeEjection(h *Host, broken rule, enforced bool) {
	event := &datav3.OutlierDetectionEvent{Action: datav3.Action_EJECT, Enforced: enforced, Type: [rules]datav3.OutlierEjectionType{
		consecutive5xx:            datav3.OutlierEjectionType_CONSECUTIVE_5XX,
		consecutiveGatewayFailure: datav3.OutlierEjectionType_CONSECUTIVE_GATEWAY_FAILURE,
		consecutiveLocalFailure:   datav3.OutlierEjectionType_CONSECUTIVE_LOCAL_ORIGIN_FAILURE,
		successRate:               datav3.OutlierEjectionType_SUCCESS_RATE,
		localSuccessRate:          datav3.OutlierEjectionType_SUCCESS_RATE_LOCAL_ORIGIN,
		failurePercentage:         datav3.OutlierEjectionType_FAILURE_PERCENTAGE,
		localFailurePercentage:    datav3.OutlierEjectionType_FAILURE_PERCENTAGE_LOCAL_ORIGIN,
	}[broken]}
	from := fromUpstream
	if broken == localSuccessRate || broken == localFailurePercentage {
		from = fromProxy
	}
	switch own := uint32(h.rates[from].Percent); broken {
	case successRate, localSuccessRate:
		event.Event = &datav3.OutlierDetectionEvent_EjectSuccessRateEvent{EjectSuccessRateEvent: &datav3.OutlierEjectSuccessRate{
			HostSuccessRate: own, ClusterAverageSuccessRate: uint32(d.means[from]), ClusterSuccessRateEjectionThreshold: uint32(d.thresholds[from].Percent),
		}}
	case failurePercentage, localFailurePercentage:
		event.Event = &datav3.OutlierDetectionEvent_EjectFailurePercentageEvent{EjectFailurePercentageEvent: &datav3.OutlierEjectFailurePercentage{HostSuccessRate: own}}
	default:
		event.Event = &datav3.OutlierDetectionEvent_EjectConsecutiveEvent{EjectConsecutiveEvent: new(datav3.OutlierEjectConsecutive)}
	}
	d.writeEvent(h, event)
}

func (d *Detector) writeEvent(h *Host, event *datav3.OutlierDetectionEvent) {
	if d.events == nil {
		return
	}
	now := time.Now()
	if !h.lastAction.IsZero() {
		event.SecsSinceLastAction = wrapperspb.UInt64(uint64(now.Sub(h.lastAction).Seconds()))
	}
	if event.GetEnforced() || event.GetAction() == datav3.Action_UNEJECT {
		h.lastAction = now
	}
	event.ClusterName, event.UpstreamUrl, event.NumEjections, event.Timestamp = d.clusterName, h.address, h.ejections, timestamppb.New(now)
	d.events.Write(event)
}
