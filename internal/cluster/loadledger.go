package cluster

import (
	"maps"
	"slices"
	"strings"
	"sync"

	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"

	"github.com/sendling/sendling/internal/cluster/orca"
	"github.com/sendling/sendling/internal/compile"
)

// maxMetrics bounds the names that one endpoint's reports can bring between two of ours.
const maxMetrics = 128

// ledger is what a cluster has yet to tell the load reporting service.
type ledger struct {
	// metrics are the figures of ORCA reports that are passed on. wildcards are the maps that are passed on whole.
	metrics   map[string]orca.Metric
	wildcards []string

	mu      sync.Mutex
	refused uint64
	shed    map[string]uint64
}

// account is one endpoint's part of the ledger, under its lock.
type account struct {
	// told are the totals at the last report.
	told    requestCounts
	metrics metricSums
}

type requestCounts struct{ issued, succeeded, failed uint64 }

type metricSums map[string]*endpointv3.EndpointLoadMetricStats

// compileLedger is given lrs_report_endpoint_metrics. It returns nil if load is not reported.
func (m *Manager) compileLedger(s compile.Scope, names []string) *ledger {
	if !m.reportsLoad {
		return nil
	}
	l := &ledger{metrics: make(map[string]orca.Metric), shed: make(map[string]uint64)}
	for i, name := range names {
		field, whole := strings.CutSuffix(name, ".*")
		switch metric := orca.MetricNamed(name); {
		case metric == nil:
			s.Index(i).Warn("no report has such a metric; write one such as cpu_utilization or named_metrics.NAME")
		case whole:
			l.wildcards = append(l.wildcards, field)
		default:
			l.metrics[name] = metric
		}
	}
	return l
}

// wantsReports may be called on nil, as countDrop may.
func (l *ledger) wantsReports() bool { return l != nil && len(l.metrics)+len(l.wildcards) > 0 }

// countDrop takes an empty category for a request that a circuit breaker refused.
func (l *ledger) countDrop(category string) {
	if l == nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.refused++; category != "" {
		l.shed[category]++
	}
}

func (l *ledger) enter(a *account, report *orca.Report) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for name, metric := range l.metrics {
		a.metrics.add(name, 1, metric(report))
	}
	for _, field := range l.wildcards {
		for key, value := range orca.MapNamed(report, field) {
			if name := field + "." + key; l.metrics[name] == nil && (len(a.metrics) < maxMetrics || a.metrics[name] != nil) {
				a.metrics.add(strings.ToValidUTF8(name, "?"), 1, value)
			}
		}
	}
}

func (sums *metricSums) add(name string, requests uint64, total float64) {
	if *sums == nil {
		*sums = make(metricSums)
	}
	if (*sums)[name] == nil {
		(*sums)[name] = &endpointv3.EndpointLoadMetricStats{MetricName: name}
	}
	(*sums)[name].NumRequestsFinishedWithMetric += requests
	(*sums)[name].TotalMetricValue += total
}

func (sums metricSums) sorted() (list []*endpointv3.EndpointLoadMetricStats) {
	for _, name := range slices.Sorted(maps.Keys(sums)) {
		list = append(list, sums[name])
	}
	return list
}

// settle returns what has happened at e since it was last called.
func (l *ledger) settle(e *endpoint) *endpointv3.UpstreamEndpointStats {
	usage := e.pool.Usage()
	now := requestCounts{usage.Requests, e.outcomes.succeeded.Load(), e.outcomes.failed.Load()}
	l.mu.Lock()
	defer l.mu.Unlock()
	since := e.account
	e.account = account{told: now}
	return &endpointv3.UpstreamEndpointStats{
		Address:                 addressOf(e.location.Load().addresses[0]),
		TotalIssuedRequests:     now.issued - since.told.issued,
		TotalSuccessfulRequests: now.succeeded - since.told.succeeded,
		TotalErrorRequests:      now.failed - since.told.failed,
		TotalRequestsInProgress: usage.OpenRequests,
		LoadMetricStats:         since.metrics.sorted(),
	}
}

// takeLoad returns what has happened since it was last called, and leaves out the localities where nothing has.
func (c *Cluster) takeLoad(byEndpoint bool) *endpointv3.ClusterStats {
	l, load := c.ledger, &endpointv3.ClusterStats{ClusterName: c.name, ClusterServiceName: c.serviceName}
	groups, metrics := make(map[place]*endpointv3.UpstreamLocalityStats), make(map[place]metricSums)
	c.forEach(func(e *endpoint) {
		own := l.settle(e)
		if own.TotalIssuedRequests+own.TotalSuccessfulRequests+own.TotalErrorRequests+own.TotalRequestsInProgress == 0 && own.LoadMetricStats == nil {
			return
		}
		group, sums := groups[e.place], metrics[e.place]
		if group == nil {
			group = &endpointv3.UpstreamLocalityStats{Locality: localityOf(e.locality), Priority: e.priority}
			load.UpstreamLocalityStats = append(load.UpstreamLocalityStats, group)
		}
		group.TotalIssuedRequests += own.TotalIssuedRequests
		group.TotalSuccessfulRequests += own.TotalSuccessfulRequests
		group.TotalErrorRequests += own.TotalErrorRequests
		group.TotalRequestsInProgress += own.TotalRequestsInProgress
		for _, metric := range own.LoadMetricStats {
			sums.add(metric.MetricName, metric.NumRequestsFinishedWithMetric, metric.TotalMetricValue)
		}
		if byEndpoint {
			group.UpstreamEndpointStats = append(group.UpstreamEndpointStats, own)
		}
		groups[e.place], metrics[e.place] = group, sums
	})
	for where, group := range groups {
		group.LoadMetricStats = metrics[where].sorted()
	}

	l.mu.Lock()
	defer l.mu.Unlock()
	for _, category := range slices.Sorted(maps.Keys(l.shed)) {
		load.DroppedRequests = append(load.DroppedRequests, &endpointv3.ClusterStats_DroppedRequests{Category: category, DroppedCount: l.shed[category]})
	}
	load.TotalDroppedRequests, l.refused = l.refused, 0
	clear(l.shed)
	return load
}
