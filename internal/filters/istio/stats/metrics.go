package stats

import (
	"time"

	statspb "istio.io/api/envoy/extensions/stats"

	"github.com/sendling/sendling/internal/cel"
)

// occasion is when a metric is recorded.
type occasion uint8

const (
	perRequest occasion = iota
	perMessage
	perConnection
	// perEnd is for defined metrics, which count requests and connections alike.
	perEnd
)

// quantity is what a standard metric measures.
type quantity uint8

const (
	begun quantity = iota
	ended
	elapsed
	received
	sent
	quantities
)

// amounts are counts, bytes, or nanoseconds for elapsed.
type amounts [quantities]uint64

// metric is a family with the labels that its overrides leave it.
type metric struct {
	// name lacks the prefix istio_.
	name     string
	kind     statspb.MetricType
	occasion occasion
	quantity quantity
	// value takes the place of quantity in a defined metric.
	value *cel.Expression

	dropped bool
	kept    labelSet
	// dimensions are the labels that expressions give, by name. A nil one did not compile.
	dimensions map[string]*cel.Expression
}

func standardMetrics() []metric {
	const histogram = statspb.MetricType_HISTOGRAM
	return []metric{
		{name: "requests_total", occasion: perRequest, quantity: ended, kept: allLabels},
		{name: "request_duration_milliseconds", kind: histogram, occasion: perRequest, quantity: elapsed, kept: allLabels},
		{name: "request_bytes", kind: histogram, occasion: perRequest, quantity: received, kept: allLabels},
		{name: "response_bytes", kind: histogram, occasion: perRequest, quantity: sent, kept: allLabels},
		{name: "request_messages_total", occasion: perMessage, quantity: received, kept: peerLabels},
		{name: "response_messages_total", occasion: perMessage, quantity: sent, kept: peerLabels},
		{name: "tcp_connections_opened_total", occasion: perConnection, quantity: begun, kept: connectionLabels},
		{name: "tcp_connections_closed_total", occasion: perConnection, quantity: ended, kept: connectionLabels},
		{name: "tcp_received_bytes_total", occasion: perConnection, quantity: received, kept: connectionLabels},
		{name: "tcp_sent_bytes_total", occasion: perConnection, quantity: sent, kept: connectionLabels},
	}
}

// inHistogram returns an amount as a histogram takes it, whose unit is the millisecond.
func (m *metric) inHistogram(amount uint64) time.Duration {
	if m.quantity == elapsed {
		return time.Duration(amount)
	}
	const most = 1 << 43 // A Duration holds no higher power of two.
	return time.Duration(min(amount, most)) * time.Millisecond
}

// canHave reports whether an override may give the metric this label. It gives none that is for another kind of traffic.
func (m *metric) canHave(name string) bool {
	switch standard := labelNamed(name); m.occasion {
	case perMessage:
		return standard&^peerLabels == 0
	case perConnection:
		return standard&^connectionLabels == 0
	}
	return true
}
