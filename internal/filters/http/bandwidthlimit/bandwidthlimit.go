// Package bandwidthlimit is the filter that has bodies share a number of bytes a second.
package bandwidthlimit

import (
	"strconv"
	"sync/atomic"
	"time"

	bandwidthv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/bandwidth_limit/v3"
	"golang.org/x/time/rate"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Extension registers the filter.
func Extension() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&bandwidthv3.BandwidthLimit{},
				"stat_prefix", "enable_mode", "limit_kbps", "fill_interval", "runtime_enabled", "enable_response_trailers", "response_trailer_prefix"),
		},
		HTTPFilter: extension.NewFactory(func(ctx extension.Context, cfg *bandwidthv3.BandwidthLimit) message.Filter {
			return filter{ctx.FilterName, compileLimit(ctx, cfg)}
		}),
		RouteConfig: extension.NewFactory(func(ctx extension.Context, cfg *bandwidthv3.BandwidthLimit) message.FilterConfig {
			if cfg.GetLimitKbps() == nil {
				ctx.Fail("a route's limit has no size", "set limit_kbps")
			}
			return compileLimit(ctx, cfg)
		}),
	}
}

type limit struct {
	cfg     *bandwidthv3.BandwidthLimit
	enabled runtimekeys.BoolValue
	// pace is nil where only routes have limits.
	pace              *rate.Limiter
	trailerPrefix     string
	request, response meter
}

func (*limit) IsFilterConfig() {}

type meter struct {
	enabled, enforced, allowed *stats.Counter
	took                       *stats.Histogram
}

func compileLimit(ctx extension.Context, cfg *bandwidthv3.BandwidthLimit) *limit {
	scope := ctx.HoldStats(ctx.RootStats.Sub(cfg.GetStatPrefix()).Sub("http_bandwidth_limit"))
	newMeter := func(side string) meter {
		return meter{
			scope.Counter(side + "_enabled"), scope.Counter(side + "_enforced"), scope.Counter(side + "_allowed_total_size"),
			scope.Histogram(side + "_transfer_duration"),
		}
	}
	l := &limit{
		cfg: cfg, enabled: runtimekeys.Flag(ctx.Scope, cfg.GetRuntimeEnabled()), trailerPrefix: "bandwidth-",
		request: newMeter("request"), response: newMeter("response"),
	}
	if prefix := cfg.GetResponseTrailerPrefix(); prefix != "" {
		l.trailerPrefix = compile.HeaderName(ctx.Scope.Field("response_trailer_prefix"), prefix+"-"+l.trailerPrefix)
	}
	if cfg.GetLimitKbps() != nil {
		l.pace = bodyedit.NewPace(cfg.GetLimitKbps().GetValue(), compile.Duration(cfg.GetFillInterval(), bodyedit.DefaultInterval))
	}
	return l
}

type filter struct {
	name string
	own  *limit
}

// transfer is how long one body took, and how much of that it waited. A request's is set by another goroutine.
type transfer struct{ took, waited atomic.Int64 }

// RoundTrip slows the bodies that the mode names.
func (f filter) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	l := extension.PerRoute(req, f.name, f.own)
	if l.pace == nil || !l.enabled.Load() {
		return next.RoundTrip(req)
	}
	var sent, received transfer
	if l.cfg.GetEnableMode()&bandwidthv3.BandwidthLimit_REQUEST != 0 && req.Body != nil {
		req.Body = l.slow(req, req.Body, l.request, &sent)
	}
	resp, err := next.RoundTrip(req)
	if err != nil || resp.Body == nil || l.cfg.GetEnableMode()&bandwidthv3.BandwidthLimit_RESPONSE == 0 {
		return resp, err
	}
	resp.Body = l.slow(req, resp.Body, l.response, &received)
	if l.cfg.GetEnableResponseTrailers() && !req.IsTunnel() {
		resp.Body = bodyedit.EditTrailer(resp.Body, func(trailer *message.Header) {
			sent.report(trailer, l.trailerPrefix+"request")
			received.report(trailer, l.trailerPrefix+"response")
		})
	}
	return resp, nil
}

func (l *limit) slow(req *message.Request, body message.Body, m meter, t *transfer) message.Body {
	m.enabled.Inc()
	start, slowed := time.Now(), bodyedit.Throttle(req.Context(), body, l.pace)
	return message.OnEnd(bodyedit.Watch(slowed, func(chunk []byte) { m.allowed.Add(uint64(len(chunk))) }), func() {
		if slowed.Waited > 0 {
			m.enforced.Inc()
		}
		took := time.Since(start)
		m.took.Observe(took)
		t.took.Store(took.Milliseconds())
		t.waited.Store(slowed.Waited.Milliseconds())
	})
}

func (t *transfer) report(trailer *message.Header, prefix string) {
	if took := t.took.Load(); took > 0 {
		trailer.Set(prefix+"-delay-ms", strconv.FormatInt(took, 10))
	}
	if waited := t.waited.Load(); waited > 0 {
		trailer.Set(prefix+"-filter-delay-ms", strconv.FormatInt(waited, 10))
	}
}
