package ratelimit

import (
	commonv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	networkv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/ratelimit/v3"
	rlsv3 "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"

	"github.com/sendling/sendling/internal/callout"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/headeredit"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/format"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Network registers the ratelimit network filter.
func Network() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&networkv3.RateLimit{}, "stat_prefix", "domain", "descriptors", "timeout", "failure_mode_deny", "rate_limit_service"),
			support.Honour(&commonv3.RateLimitDescriptor{}, "entries"),
		},
		NetworkFilter: extension.NewFactory(compileNetwork),
	}
}

type networkFilter struct {
	cfg               *networkv3.RateLimit
	service           service
	enabled, enforced runtimekeys.FractionValue
	// values has the index of the descriptors, and then of their entries.
	values [][]*format.Template

	total, allowed, over, failed, failedOpen, closed *stats.Counter
	active                                           *stats.Gauge
}

func compileNetwork(ctx extension.Context, cfg *networkv3.RateLimit) message.NetworkFilter {
	scope := ctx.HoldStats(ctx.RootStats.Sub("ratelimit").Labelled("envoy_ratelimit_prefix", cfg.GetStatPrefix()))
	f := &networkFilter{
		cfg:      cfg,
		service:  compileService(ctx, cfg),
		enabled:  runtimekeys.FractionOr(ctx.Scope, nil, "ratelimit.tcp_filter_enabled", 100),
		enforced: runtimekeys.FractionOr(ctx.Scope, nil, "ratelimit.tcp_filter_enforcing", 100),
		values:   make([][]*format.Template, len(cfg.GetDescriptors())),
		total:    scope.Counter("total"), allowed: scope.Counter("ok"), over: scope.Counter("over_limit"), failed: scope.Counter("error"),
		failedOpen: scope.Counter("failure_mode_allowed"), closed: scope.Counter("cx_closed"), active: scope.Gauge("active"),
	}
	for i, descriptor := range cfg.GetDescriptors() {
		for j, entry := range descriptor.GetEntries() {
			at := ctx.Scope.Field("descriptors").Index(i).Field("entries").Index(j).Field("value")
			headeredit.RefuseEnvironment(at, entry.GetValue(), "descriptors go to the rate limit service")
			f.values[i] = append(f.values[i], format.Compile(at, entry.GetValue()))
		}
	}
	return f
}

// Serve closes a connection that the service refuses.
func (f *networkFilter) Serve(conn *message.Conn, next message.ConnHandler) {
	if f.enabled.Draw() && !f.admits(conn) {
		f.closed.Inc()
		return
	}
	next.Serve(conn)
}

func (f *networkFilter) admits(conn *message.Conn) bool {
	subject := callout.OfConn(conn)
	f.total.Inc()
	f.active.Add(1)
	answer, err := f.service.ask(f.service.server.Context(conn.Closing, subject, nil), f.question(subject.Info))
	f.active.Add(-1)
	if fields := answer.GetDynamicMetadata(); len(fields.GetFields()) > 0 {
		callout.SetConnMetadata(conn, "envoy.filters.network.ratelimit", fields)
	}
	switch {
	case err != nil:
		f.failed.Inc()
		if f.cfg.GetFailureModeDeny() {
			return false
		}
		f.failedOpen.Inc()
	case isOver(answer):
		f.over.Inc()
		return !f.enforced.Draw()
	default:
		f.allowed.Inc()
	}
	return true
}

func (f *networkFilter) question(info *message.Info) *rlsv3.RateLimitRequest {
	q := &rlsv3.RateLimitRequest{Domain: f.cfg.GetDomain()}
	for i, configured := range f.cfg.GetDescriptors() {
		descriptor := &commonv3.RateLimitDescriptor{}
		for j, entry := range configured.GetEntries() {
			value := f.values[i][j].Text(format.Input{Info: info})
			descriptor.Entries = append(descriptor.Entries, &commonv3.RateLimitDescriptor_Entry{Key: entry.GetKey(), Value: value})
		}
		q.Descriptors = append(q.Descriptors, descriptor)
	}
	return q
}
