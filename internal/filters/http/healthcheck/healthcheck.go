// Package healthcheck answers the health checks that load balancers send to the proxy, or
// passes them on to the service behind it.
package healthcheck

import (
	"maps"
	"slices"
	"sync/atomic"
	"time"

	healthcheckv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/health_check/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const degradedHeader = "x-envoy-degraded"

// Extension registers envoy.filters.http.health_check.
func Extension() extension.Extension {
	return extension.Extension{
		Tables: []support.Table{
			support.Honour(&healthcheckv3.HealthCheck{}, "pass_through_mode", "cache_time", "cluster_min_healthy_percentages", "headers"),
		},
		HTTPFilter: extension.NewFactory(newFilter),
	}
}

type filter struct {
	checks      matcher.Headers
	passThrough bool
	cacheTime   time.Duration
	cached      atomic.Pointer[verdict]
	minimums    []minimum
	clusters    extension.Clusters
	// failing is true after /healthcheck/fail.
	failing     func() bool
	nodeCluster string

	total, ok, failed, fromCache, degraded    *stats.Counter
	noCluster, emptyCluster, unhealthyCluster *stats.Counter
}

// verdict is the upstream's last answer to a health check.
type verdict struct {
	status   int
	degraded bool
	expires  time.Time
}

// minimum is how much of a cluster must be able to serve.
type minimum struct {
	cluster string
	percent int
}

func newFilter(ctx extension.Context, cfg *healthcheckv3.HealthCheck) message.Filter {
	scope := ctx.Stats.Sub("health_check")
	f := &filter{
		checks:           matcher.CompileHeaders(ctx.Scope.Field("headers"), cfg.GetHeaders()),
		passThrough:      cfg.GetPassThroughMode().GetValue(),
		cacheTime:        compile.Duration(cfg.GetCacheTime(), 0),
		clusters:         ctx.Clusters,
		failing:          ctx.HealthCheckFailed,
		nodeCluster:      ctx.Node.GetCluster(),
		total:            scope.Counter("request_total"),
		ok:               scope.Counter("ok"),
		failed:           scope.Counter("failed"),
		fromCache:        scope.Counter("cached_response"),
		degraded:         scope.Counter("degraded"),
		noCluster:        scope.Counter("failed_cluster_not_found"),
		emptyCluster:     scope.Counter("failed_cluster_empty"),
		unhealthyCluster: scope.Counter("failed_cluster_unhealthy"),
	}
	if f.cacheTime > 0 && !f.passThrough {
		ctx.Field("cache_time").Fail("only an upstream's answers are cached", "remove it, or set pass_through_mode: true")
	}
	percentages := cfg.GetClusterMinHealthyPercentages()
	if len(percentages) > 0 && f.passThrough {
		ctx.Field("cluster_min_healthy_percentages").Warn("with pass_through_mode the upstream answers, so this has no effect")
	}
	for _, name := range slices.Sorted(maps.Keys(percentages)) {
		f.minimums = append(f.minimums, minimum{name, int(percentages[name].GetValue())})
	}
	return f
}

// RoundTrip marks every response while the proxy is failing its checks, so that an Envoy in
// front need not wait for its next one.
func (f *filter) RoundTrip(req *message.Request, next message.Handler) (resp *message.Response, err error) {
	isCheck := f.checks.MatchAll(req)
	if isCheck {
		req.Info.HealthCheck = true
		resp, err = f.check(req, next)
	} else {
		resp, err = next.RoundTrip(req)
	}
	if err != nil {
		return nil, err
	}
	if isCheck {
		resp.Header.Set("x-envoy-upstream-healthchecked-cluster", f.nodeCluster)
	}
	if f.failing() {
		resp.Header.Set("x-envoy-immediate-health-check-fail", "true")
	}
	return resp, nil
}

func (f *filter) check(req *message.Request, next message.Handler) (*message.Response, error) {
	switch last := f.cached.Load(); {
	case f.failing():
		return f.answer(req, 503, "health_check_failed"), nil
	case !f.passThrough:
		status, details := f.judgeClusters()
		return f.answer(req, status, details), nil
	case last != nil && time.Now().Before(last.expires):
		f.fromCache.Inc()
		resp := f.answer(req, last.status, "health_check_cached")
		if last.degraded {
			f.degraded.Inc()
			resp.Header.Set(degradedHeader, "")
		}
		return resp, nil
	}
	resp, err := next.RoundTrip(req)
	if err == nil && f.cacheTime > 0 {
		f.cached.Store(&verdict{resp.Status, resp.Header.Has(degradedHeader), time.Now().Add(f.cacheTime)})
	}
	return resp, err
}

func (f *filter) judgeClusters() (status int, details string) {
	if len(f.minimums) == 0 {
		return 200, "health_check_ok"
	}
	for _, least := range f.minimums {
		cluster, found := f.clusters.Get(least.cluster)
		if !found {
			f.noCluster.Inc()
			return 503, "health_check_failed_no_cluster_found"
		}
		switch census := cluster.Census(); {
		case census.Total == 0 && least.percent > 0:
			f.emptyCluster.Inc()
			return 503, "health_check_failed_cluster_empty"
		case 100*(census.Healthy+census.Degraded) < census.Total*least.percent:
			f.unhealthyCluster.Inc()
			return 503, "health_check_failed_cluster_unhealthy"
		}
	}
	return 200, "health_check_ok_cluster_healthy"
}

func (f *filter) answer(req *message.Request, status int, details string) *message.Response {
	f.total.Inc()
	if status/100 == 2 {
		f.ok.Inc()
	} else {
		f.failed.Inc()
		req.Info.Flags |= message.FailedLocalHealthCheck
	}
	return message.LocalReply(req, status, "", details)
}
