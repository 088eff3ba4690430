package cluster

import (
	"context"
	"slices"
	"sync"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	lrsv3 "github.com/envoyproxy/go-control-plane/envoy/service/load_stats/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/controlplane"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// minReportInterval keeps a server that names no interval from causing a flood.
const minReportInterval = 100 * time.Millisecond

// loadReporter tells the load reporting service of the clusters that it asks about.
type loadReporter struct {
	manager *Manager
	service *controlplane.Service
	node    *corev3.Node
	// since is when each of those clusters was last reported.
	since map[string]time.Time
	// unsent is a report that its stream broke before taking. Its counts are nowhere else.
	unsent []*endpointv3.ClusterStats

	asked, sent, failed *stats.Counter
}

// compileLoadReports starts a reporter with ctx, and stops it at the release. What is wrong
// with cfg is a warning, and costs only the reports.
func (m *Manager) compileLoadReports(ctx extension.Context, cfg *corev3.ApiConfigSource) {
	if len(cfg.GetGrpcServices())+len(cfg.GetClusterNames()) == 0 {
		ctx.Harmless("it names no server, so load is not reported")
		return
	}
	part, within := ctx.Open(ctx.Path(), cfg)
	ctx.OnRelease(part.Release)
	service := compileLoadService(within, cfg)
	if problems := part.Problems(); len(problems) > 0 {
		for _, problem := range problems {
			ctx.Warn("load is not reported, because of " + problem.Error())
		}
		return
	}
	ctx.Include(part)
	ctx.OnStart(part.Start)

	scope := m.root.Sub("load_reporter")
	r := &loadReporter{
		manager: m, service: service, node: new(corev3.Node),
		asked: scope.Counter("requests"), sent: scope.Counter("responses"), failed: scope.Counter("errors"),
	}
	proto.Merge(r.node, ctx.Node)
	r.node.ClientFeatures = append(r.node.ClientFeatures, "envoy.lrs.supports_send_all_clusters")
	m.reportsLoad = true

	life, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	ctx.OnStart(func() error {
		running.Go(func() { r.run(life) })
		return nil
	})
	ctx.OnRelease(func() {
		stop()
		running.Wait()
	})
}

func compileLoadService(ctx extension.Context, cfg *corev3.ApiConfigSource) *controlplane.Service {
	if cfg.GetApiType() == corev3.ApiConfigSource_REST || len(cfg.GetGrpcServices()) != 1 {
		ctx.Fail("it must name one gRPC service", "set api_type: GRPC, with one entry in grpc_services")
		return nil
	}
	// The stream lasts, so no timeout applies.
	return ctx.Callouts.GRPC(ctx.Scope.Field("grpc_services").Index(0), compile.Without(cfg.GetGrpcServices()[0], "timeout"))
}

func (r *loadReporter) run(ctx context.Context) {
	session := r.service.Session()
	defer session.Close()
	for {
		session.Begin()
		err := r.converse(ctx, lrsv3.NewLoadReportingServiceClient(r.service.Conn()), session.Answered)
		if ctx.Err() != nil {
			return
		}
		r.failed.Inc()
		r.manager.log.Debug("stream of load reports ended", "server", r.service.String(), "error", err)
		if session.Retry(ctx, err) != nil {
			return
		}
	}
}

// converse returns why the stream ended.
func (r *loadReporter) converse(ctx context.Context, client lrsv3.LoadReportingServiceClient, answered func()) error {
	var receiving sync.WaitGroup
	defer receiving.Wait()
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	stream, err := client.StreamLoadStats(ctx)
	if err != nil {
		return err
	}
	orders := make(chan *lrsv3.LoadStatsResponse)
	receiving.Go(func() {
		for {
			order, err := stream.Recv()
			if err != nil {
				end(err)
				return
			}
			select {
			case orders <- order:
			case <-ctx.Done():
			}
		}
	})
	send := func(loads []*endpointv3.ClusterStats) (taken bool) {
		// A failure ends the stream, and Recv tells why.
		if stream.Send(&lrsv3.LoadStatsRequest{Node: r.node, ClusterStats: loads}) != nil {
			return false
		}
		r.sent.Inc()
		return true
	}

	send(nil)
	var order *lrsv3.LoadStatsResponse
	var due <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case order = <-orders:
			answered()
			r.asked.Inc()
		case <-due:
			if len(r.unsent) > 0 && !send(r.unsent) {
				break
			}
			if r.unsent = r.report(order); send(r.unsent) {
				r.unsent = nil
			}
		}
		r.follow(order)
		due = time.After(max(order.GetLoadReportingInterval().AsDuration(), minReportInterval))
	}
}

// follow starts from nothing for a cluster that is newly asked about, and keeps the counts of the others.
func (r *loadReporter) follow(order *lrsv3.LoadStatsResponse) {
	since := make(map[string]time.Time)
	for _, c := range r.manager.all() {
		if !order.GetSendAllClusters() && !slices.Contains(order.GetClusters(), c.name) {
			continue
		}
		if since[c.name] = r.since[c.name]; since[c.name].IsZero() {
			c.takeLoad(false)
			since[c.name] = time.Now()
		}
	}
	r.since = since
	r.unsent = slices.DeleteFunc(r.unsent, func(load *endpointv3.ClusterStats) bool { return since[load.GetClusterName()].IsZero() })
}

func (r *loadReporter) report(order *lrsv3.LoadStatsResponse) (loads []*endpointv3.ClusterStats) {
	now := time.Now()
	for _, c := range r.manager.all() {
		if since, followed := r.since[c.name]; followed {
			load := c.takeLoad(order.GetReportEndpointGranularity())
			load.LoadReportInterval, r.since[c.name] = durationpb.New(now.Sub(since)), now
			loads = append(loads, load)
		}
	}
	return loads
}
